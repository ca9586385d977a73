"""The regions that ordinary tensors pass through go once they are idle."""

import threading
import time
from pathlib import Path

import numpy as np
import pytest
from daemons import eventually

import expertd


def regions(pid):
    """The sizes of those that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "expertd-region" in line]
    return sorted(int(end, 16) - int(begin, 16) for begin, end in spans)


def call(client, tokens):
    assert (client.moe_sum(np.ones((tokens, 2, 1024), np.float32)) == 2).all()


@pytest.fixture
def own():
    with expertd.launch(devices="cpu") as client:
        yield client


def test_an_idle_client_keeps_no_staging(own):
    for _ in range(2):
        for tokens in (1, 300, 1025):
            call(own, tokens)
        assert 16 << 20 in regions(own.pid)
        eventually(lambda: not regions(own.pid))
        assert 16 << 20 not in regions("self")


def test_a_busy_client_keeps_only_what_it_uses(own):
    call(own, 1025)
    eventually(lambda: call(own, 1) or regions(own.pid) == [64 << 10] * 2)


def test_without_a_thread_the_pool_is_trimmed_as_it_grows(own):
    usual = threading.stack_size(1 << 60)
    try:
        call(own, 1025)
        time.sleep(2.1)
        call(own, 1)
    finally:
        threading.stack_size(usual)
    eventually(lambda: max(regions(own.pid), default=0) <= 64 << 10)


def test_closing_ends_the_thread():
    before = set(threading.enumerate())
    with expertd.launch(devices="cpu") as client:
        call(client, 1)
    eventually(lambda: set(threading.enumerate()) <= before)
