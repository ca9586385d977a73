"""A call has the same bits merged as alone, on each real device."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
import torch
from reference import HIDDEN, randn

import expertd

CLIENTS, EXPERTS, WIDTH, K = 8, 8, 512, 2


def load(client, form):
    shapes = {"w13": (EXPERTS, 2 * WIDTH, WIDTH), "w2": (EXPERTS, WIDTH, WIDTH)}
    tensors = {}
    for name, (experts, rows, columns) in shapes.items():
        values = randn(experts, rows, columns)
        if form == "bf16":
            tensors[name] = (values / 16).bfloat16()
        elif form == "fp8":
            tensors[name] = values.to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.rand(experts, rows // 128, columns // 128) / 16
        else:
            tensors[name] = torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8)
            tensors[f"{name}_scale"] = torch.full((experts, rows, columns // 32), 121).byte()
    return client.load_experts(**tensors)


def check_merged(client, calls, least):
    """Each of `calls` takes a call's options. Some batch must have `least` of them.

    A GPU is done with one call before Python has made the next, so they queue for a stopped daemon.
    """
    alone = [call(merge=False) for call in calls]
    reports, rounds = [expertd.Report() for _ in calls], 0
    with ThreadPoolExecutor(len(calls)) as pool:
        for _ in range(200):
            os.kill(client.pid, signal.SIGSTOP)
            try:
                outs = [pool.submit(c, report=r) for c, r in zip(calls, reports, strict=True)]
                wait(outs, timeout=0.02)
            finally:
                os.kill(client.pid, signal.SIGCONT)
            for out, wanted, report in zip(outs, alone, reports, strict=True):
                assert torch.equal(out.result(), wanted), (report.batch_calls, report.kernels)
            rounds += max(report.batch_calls for report in reports) >= least
            if rounds == 5:
                return
    pytest.fail(f"only {rounds} rounds had a batch of {least} calls")


# Alone and together, these sizes lie on either side of where a device changes kernels.
@pytest.mark.parametrize("tokens", [8, 48, 130])
@pytest.mark.parametrize("form", ["bf16", "fp8", "mxfp4"])
def test_merged_calls_have_the_bits_that_they_have_alone(device, form, tokens):
    with expertd.launch(devices=device) as client:
        experts = load(client, form)
        calls = []
        for _ in range(CLIENTS):
            x = randn(tokens, WIDTH, dtype=torch.bfloat16)
            weights, ids = torch.rand(tokens, EXPERTS).topk(K)
            calls.append(partial(client.fused_moe, x, experts, weights, ids))
        check_merged(client, calls, least=3)


def test_merged_layers_route_as_they_do_alone(cuda, checkpoint):
    """More calls than one launch of a GPU's router takes, and of different sizes."""
    with expertd.launch(devices=cuda, model=checkpoint) as client:
        inputs = [randn(count, HIDDEN, dtype=torch.bfloat16) for count in range(3, 17)]
        check_merged(client, [partial(client.moe_layer, x, 0) for x in inputs], least=8)
