"""A call has the same bits merged as alone, on each real device."""

from concurrent.futures import ThreadPoolExecutor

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


# Alone and together, these sizes lie on either side of where a device changes kernels.
@pytest.mark.parametrize("tokens", [8, 48, 130])
@pytest.mark.parametrize("form", ["bf16", "fp8", "mxfp4"])
def test_merged_calls_have_the_bits_that_they_have_alone(device, form, tokens):
    with expertd.launch(devices=device) as client:
        experts = load(client, form)

        def repeat(seed):
            generator = torch.Generator().manual_seed(seed)
            x = torch.randn(tokens, WIDTH, generator=generator).bfloat16()
            weights, ids = torch.rand(tokens, EXPERTS, generator=generator).topk(K)
            alone = client.fused_moe(x, experts, weights, ids, merge=False)
            report = expertd.Report()
            for _ in range(2000):
                out = client.fused_moe(x, experts, weights, ids, report=report)
                assert torch.equal(out, alone), (report.batch_calls, report.kernels)
                merged.append(report.batch_calls > 2)
                if sum(merged) >= 50:
                    break

        merged = []
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(repeat, range(CLIENTS)))
        assert sum(merged) >= 50


def test_merged_layers_route_as_they_do_alone(cuda, checkpoint):
    """More calls than one launch of a GPU's router takes, and of different sizes."""
    with expertd.launch(devices=cuda, model=checkpoint) as client:

        def repeat(count):
            x = randn(count, HIDDEN, dtype=torch.bfloat16)
            alone = client.moe_layer(x, 0, merge=False)
            report = expertd.Report()
            for _ in range(2000):
                assert torch.equal(client.moe_layer(x, 0, report=report), alone), report.kernels
                merged.append(report.batch_calls > 7)
                if sum(merged) >= 50:
                    break

        merged = []
        with ThreadPoolExecutor(14) as pool:
            list(pool.map(repeat, range(3, 17)))
        assert sum(merged) >= 50
