"""A call that would run for hours neither holds other calls up nor outlives its caller."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from daemons import eventually
from reference import randn

import expertd
from expertd import _programs


def select(client, tokens, keys, heads=64, **options):
    """Each token scores nearly all the keys, whose few blocks repeat."""
    cache = client.indexer_cache(64)
    client.indexer_k_quant_and_cache(randn(4096, 128).bfloat16(), cache, torch.arange(4096))
    q = randn(1, heads, 128).bfloat16().expand(tokens, -1, -1)
    table = (torch.arange(keys // 64, dtype=torch.int32) % 64)[None]
    starts, lengths = torch.tensor([0, tokens]).int(), torch.tensor([keys]).int()
    weights = randn(tokens, heads).bfloat16()
    return client.indexer_select(q, weights, cache, table, starts, lengths, 16, **options)


def longest(client, device, **options):
    """It takes a CPU hours, and a GPU seconds."""
    tokens, heads = (16384, 8) if device == "cpu" else (1 << 19, 1)
    return select(client, tokens, 1 << 21, heads, **options)


@contextlib.contextmanager
def long_frontend(address, device, grace=0):
    connect = f"expertd.connect({address!r}, grace={grace})"
    code = f"from test_long_calls import *; longest({connect}, {device!r})"
    path = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}) as frontend:
        try:
            yield frontend
        finally:
            frontend.kill()


def paused(log):
    return log.read_text().count("a long call pauses")


@pytest.fixture
def daemon(device, tmp_path):
    log = tmp_path / "log"
    flags = ["--log_level=debug", "--stuck_seconds=2", "--max_call_scores=0"]
    with expertd.launch(devices=device, flags=flags, log_file=log) as client:
        yield client, log


def test_others_run_meanwhile_and_a_killed_clients_call_stops(daemon, device):
    client, log = daemon
    x = randn(1, 2, 64)
    with long_frontend(client.address, device) as frontend:
        eventually(lambda: paused(log))
        # For longer than the watchdog allows without progress.
        until = time.monotonic() + 3
        while time.monotonic() < until:
            assert torch.equal(client.moe_sum(x, timeout=20), x.sum(1))
        assert frontend.poll() is None and "a long call ends" not in log.read_text()
    eventually(lambda: "a long call ends" in log.read_text())


def test_a_deadline_stops_it(daemon, device):
    client, log = daemon
    with pytest.raises(expertd.Error, match="DEADLINE_EXCEEDED"):
        longest(client, device, timeout=2)
    eventually(lambda: "a long call ends" in log.read_text())


def test_one_connection_cannot_take_every_turn(tmp_path):
    log = tmp_path / "log"
    with (
        ThreadPoolExecutor(9) as pool,
        expertd.launch(devices="cpu", flags=["--log_level=debug"], log_file=log) as client,
        expertd.connect(client.address) as other,
    ):
        greedy = [pool.submit(select, client, 1024, 1 << 21, 8) for _ in range(9)]
        eventually(lambda: paused(log) >= 2)
        assert select(other, 4, 1 << 20, timeout=60).shape == (4, 16)
        assert not any(call.done() for call in greedy) and paused(log) <= 3


def test_a_short_call_does_not_wait_with_one_that_has_no_turn(tmp_path):
    log, flags = tmp_path / "log", ["--log_level=debug", "--cpu_threads=1"]
    with (
        ThreadPoolExecutor(3) as pool,
        expertd.launch(devices="cpu", flags=flags, log_file=log) as client,
    ):
        experts = client.load_experts(*(randn(4, rows, 1024).half() for rows in (2048, 1024)))
        x, (weights, ids) = randn(256, 1024).half(), randn(256, 4).topk(4)
        for _ in range(2):
            pool.submit(select, client, 1024, 1 << 21, 8)
        eventually(lambda: paused(log) == 2)
        waiting = pool.submit(client.fused_moe, x, experts, weights, ids)
        for _ in range(5):
            client.fused_moe(x[:1], experts, weights[:1], ids[:1], timeout=20)
        assert not waiting.done()


def test_calls_that_take_turns_keep_their_bits(daemon, device):
    client, log = daemon
    sizes = (
        [(32, 1 << 17), (25, 1 << 17)] if device == "cpu" else [(8192, 1 << 21), (7000, 1 << 21)]
    )
    alone = [select(client, *size) for size in sizes]
    assert paused(log) == 2
    with ThreadPoolExecutor() as pool:
        together = list(pool.map(lambda size: select(client, *size), sizes))
    assert all(map(torch.equal, together, alone))


def test_experts_in_pieces_have_the_bits_of_short_calls(tmp_path):
    log = tmp_path / "log"
    with expertd.launch(
        devices="cpu", flags=["--log_level=debug", "--cpu_threads=2"], log_file=log
    ) as client:
        w13, w2 = (randn(4, rows, 1024, dtype=torch.float16, scale=0.03) for rows in (2048, 1024))
        experts = client.load_experts(w13, w2)
        x = randn(16, 1024, dtype=torch.float16)
        weights, ids = randn(16, 4).topk(2)
        short = client.fused_moe(x, experts, weights, ids)
        assert not paused(log)
        long = client.fused_moe(
            x.repeat(512, 1), experts, weights.repeat(512, 1), ids.repeat(512, 1)
        )
        assert paused(log) and torch.equal(long, short.repeat(512, 1))


def test_sigterm_during_it_exits_cleanly(device, tmp_path):
    log, address = tmp_path / "log", f"unix:{tmp_path}/s"
    command = [_programs.path("expertd"), f"--devices={device}", f"--listen={address}"]
    command += ["--log_level=debug", "--stop_seconds=1", "--max_call_scores=0"]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            eventually(lambda: "serving on" in log.read_text())
            with long_frontend(address, device, grace=60):  # Its lease outlasts its connection.
                eventually(lambda: paused(log))
                process.send_signal(signal.SIGTERM)
                assert process.wait(60) == 0, log.read_text()
        finally:
            process.kill()
