"""Ctrl-C and timeouts during a wait, and what the daemon may write afterwards."""

import contextlib
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from daemons import Relay, eventually

import expertd

DOORS = ["ring", "stream", "unary"]
ONES = np.ones((1, 2, 8), np.float32)
# A wait that ignores Ctrl-C lasts for the client's timeout.
TIMEOUT, PROMPTLY = 20, 10


@contextlib.contextmanager
def signalled(when=lambda: True, number=signal.SIGINT, then=lambda: None):
    """Sends this process a signal a little after `when` has come true, and later calls `then`."""

    def send():
        eventually(when)
        time.sleep(0.3)
        os.kill(os.getpid(), number)
        time.sleep(0.3)
        then()

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        sender.join()


@contextlib.contextmanager
def ctrl_c(when=lambda: True, then=lambda: None):
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt), signalled(when, then=then):
        yield
    assert time.monotonic() - began < PROMPTLY


@pytest.fixture(autouse=True)
def sigint_raises():
    """A shell has its background jobs ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class MockGpu:
    """A daemon whose device can be held inside a launch, or inside a load."""

    def __init__(self, client, folder):
        self.client = client
        self._folder = folder

    def count(self, event):
        return (self._folder / "events").read_text().count(f"[{event}]")

    def hold(self, event):
        """Returns the condition that the device has got there."""
        before = self.count(event)
        (self._folder / f"hold_{event}").touch()
        return lambda: self.count(event) > before

    def resume(self):
        for switch in self._folder.glob("hold_*"):
            switch.unlink(missing_ok=True)


@pytest.fixture
def mock(mock_modules, tmp_path):
    options = {"flags": [mock_modules], "listen": "127.0.0.1:0", "log_file": os.devnull}
    with expertd.launch(devices="mock:0", timeout=TIMEOUT, **options) as client:
        gpu = MockGpu(client, tmp_path)
        yield gpu
        gpu.resume()


@pytest.mark.parametrize("door", DOORS)
def test_running_call_on_ordinary_arrays_is_interrupted_and_harms_no_later_one(mock, door):
    out = np.full((1, 8), -1, np.float32)
    with ctrl_c(mock.hold("launch")):
        mock.client.moe_sum(ONES, out=out, door=door)
    with signalled(number=0, then=mock.resume):
        assert (mock.client.moe_sum(3 * ONES, door=door) == 6).all()
    assert (out == -1).all()


@pytest.mark.parametrize("door", DOORS)
def test_running_call_in_place_is_interrupted_once_it_has_stopped(mock, door):
    out = mock.client.empty((1, 8), np.float32)
    with pytest.raises(KeyboardInterrupt), signalled(mock.hold("launch"), then=mock.resume):
        try:
            mock.client.moe_sum(ONES, out=out, door=door)
        finally:
            written, out[:] = out.copy(), -1
    assert (mock.client.moe_sum(ONES, door=door) == 2).all()
    assert (written == 2).all()
    assert (out == -1).all()


@pytest.mark.parametrize("door", DOORS)
def test_queued_call_in_place_is_interrupted_and_never_runs(mock, door):
    out = mock.client.empty((1, 8), np.float32)
    with ThreadPoolExecutor(1) as pool:
        launched = mock.hold("launch")
        ahead = pool.submit(mock.client.moe_sum, ONES)
        eventually(launched)
        with ctrl_c():
            mock.client.moe_sum(ONES, out=out, door=door)
        mock.resume()
        ahead.result()
    assert (mock.client.moe_sum(ONES, door=door) == 2).all()
    assert not out.any()


@pytest.mark.parametrize("door", ["stream", "unary"])
def test_write_to_a_cache_outlasts_its_timeout_and_its_connection(mock, door):
    k, slots = np.ones((1, 128), np.float32), np.zeros(1, np.int32)
    with (
        Relay(mock.client.addresses[1]) as relay,
        expertd.connect(relay.address, grace=30) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        cache = client.indexer_cache(1)
        launched = mock.hold("launch")
        call = pool.submit(client.indexer_k_quant_and_cache, k, cache, slots, door=door, timeout=1)
        eventually(launched)
        time.sleep(1.2)
        relay.cut()
        time.sleep(0.5)
        early = call.done()
        mock.resume()
        assert call.exception().code == "DEADLINE_EXCEEDED"
        assert not early


def test_upload_is_interrupted_and_leaves_no_experts(mock):
    with ctrl_c(mock.hold("store")):
        mock.client.load_experts(*reference.weights())
    mock.client.devices()  # It follows the cancel on the connection.
    time.sleep(0.2)
    mock.resume()
    eventually(lambda: mock.count("destroy_experts"))


def test_handler_that_does_not_raise_leaves_the_call_alone(mock):
    handled = []
    before = signal.signal(signal.SIGUSR1, lambda *_: handled.append(mock.client.devices()))

    def resume_once_handled():
        eventually(lambda: handled)
        mock.resume()

    try:
        with signalled(mock.hold("launch"), signal.SIGUSR1, resume_once_handled):
            assert (mock.client.moe_sum(ONES) == 2).all()
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("door", DOORS)
def test_handler_may_close_the_client(mock, door):
    client = expertd.connect(mock.client.address, timeout=TIMEOUT)
    signal.signal(signal.SIGINT, lambda *_: client.close())
    with pytest.raises(expertd.Error, match="closed"), signalled(mock.hold("launch")):
        client.moe_sum(ONES, door=door)


def test_every_wait_for_a_frozen_daemon_is_interrupted():
    with expertd.launch(devices="cpu", listen="127.0.0.1:0", timeout=TIMEOUT) as client:
        remote = expertd.connect(client.addresses[1], timeout=TIMEOUT)
        cache = client.indexer_cache(1)
        tensors = [client.empty(1, np.uint8) for _ in range(3)]

        def drop_tensors():
            tensors.clear()
            time.sleep(0.1)

        with frozen(client.pid):
            for wait in (
                lambda: expertd.connect(client.address, timeout=TIMEOUT),
                lambda: client.empty(1, np.uint8),
                lambda: remote.moe_sum(ONES),
                lambda: remote.moe_sum(np.ones((1024, 1, 1024), np.float32)),
                client.check_health,
                client.devices,
                cache.blocks.read,
                drop_tensors,
            ):
                with ctrl_c():
                    wait()
        for each in (client, remote):
            assert (each.moe_sum(ONES) == 2).all()
        # The releases were not given up with their waits. Only the cache is left.
        maps = Path(f"/proc/{client.pid}/maps")
        eventually(lambda: maps.read_text().count("expertd-region") <= 1)
        remote.close()


def test_sharded_call_is_interrupted_and_keeps_its_shards(checkpoint):
    x = reference.randn(40, reference.HIDDEN, dtype=torch.bfloat16)
    ids = torch.arange(40).reshape(40, 1) % 8
    with contextlib.ExitStack() as stack:
        shards = [
            stack.enter_context(
                expertd.launch(devices="cpu", model=checkpoint, flags=[f"--shard={index}/2"])
            )
            for index in range(2)
        ]
        addresses = [shard.address for shard in shards]
        client = stack.enter_context(expertd.connect(addresses, timeout=TIMEOUT))

        def call(**options):
            return client.fused_moe(x, expertd.LayerRef(0), torch.ones(40, 1), ids, **options)

        expected, out = call(), torch.ones_like(x)
        for shard in shards:
            with frozen(shard.pid), ctrl_c():
                call(out=out)
        assert torch.equal(call(), expected)
        assert (out == 1).all()


def test_connecting_to_silent_addresses_is_interrupted():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        began = time.monotonic()
        with ctrl_c():
            expertd.connect([f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)])
        assert time.monotonic() - began < 4.5  # The search itself gives up after 5 s.


def test_closing_a_frozen_private_daemon_is_interrupted():
    client = expertd.launch(devices="cpu")
    os.kill(client.pid, signal.SIGSTOP)
    with ctrl_c():
        client.close()
    assert not Path(f"/proc/{client.pid}").exists()
