"""Threads, forks, and the ends of clients, daemons and processes."""

import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import reference
from reference import assert_routing, randn

import expertd

LOGITS = np.array([[0, 3, 1, 2]], np.float32)

PROLOGUE = """
import os, signal, threading, time
import numpy as np, expertd
client = expertd.launch(devices="cpu")
logits = np.array([[0, 3, 1, 2]], np.float32)
"""


def wait_for_state(pid, states):
    """`states` are letters of /proc/PID/stat; a process that is gone counts as X."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
        except OSError:
            state = "X"
        if state in states:
            return
        time.sleep(0.01)
    pytest.fail(f"process {pid} is in state {state}")


def test_threads_share_a_client(any_client):
    def work(seed):
        for tokens in range(1, 25):
            logits = randn(tokens, 16, seed=100 * seed)
            assert_routing(any_client.topk_softmax(logits, 2), reference.topk_softmax(logits, 2))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_closed_client_raises():
    with expertd.launch(devices="cpu") as client:
        client.check_health()
    client.close()
    wait_for_state(client.pid, "X")
    for call in (
        client.devices,
        lambda: client.topk_softmax(LOGITS, 1),
        lambda: client.empty(1, "f"),
    ):
        with pytest.raises(expertd.Error, match="closed") as caught:
            call()
    assert pickle.loads(pickle.dumps(caught.value)).code == "FAILED_PRECONDITION"


def test_a_dead_daemon_raises():
    with expertd.launch(devices="cpu") as client:
        client.topk_softmax(LOGITS, 1)
        os.kill(client.pid, signal.SIGKILL)
        wait_for_state(client.pid, "Z")
        with pytest.raises(expertd.Error, match="UNAVAILABLE"):
            client.topk_softmax(LOGITS, 1)
    with pytest.raises(expertd.Error, match="UNAVAILABLE"):
        expertd.connect(client.address)


def test_a_waiting_call_holds_no_gil_and_ends_with_its_client():
    with expertd.launch(devices="cpu") as owner, ThreadPoolExecutor(1) as pool:
        client = expertd.connect(owner.address)
        client.topk_softmax(LOGITS, 1)
        os.kill(owner.pid, signal.SIGSTOP)
        wait_for_state(owner.pid, "T")
        waiting = pool.submit(client.topk_softmax, LOGITS, 1)
        try:
            with pytest.raises(expertd.Error, match="DEADLINE_EXCEEDED"):
                expertd.connect(owner.address, timeout=0.1)
            assert not waiting.done()
            client.close()
            assert "closed" in str(waiting.exception(timeout=60))
        finally:
            os.kill(owner.pid, signal.SIGCONT)


def test_a_timeout_does_not_wait_for_a_stuck_daemon_to_free_or_make_staging():
    with expertd.launch(devices="cpu", timeout=None) as client, ThreadPoolExecutor(1) as pool:
        client.topk_softmax(LOGITS, 1)
        os.kill(client.pid, signal.SIGSTOP)
        wait_for_state(client.pid, "T")
        try:
            for _ in range(3):
                call = pool.submit(client.topk_softmax, LOGITS, 1, timeout=0.05)
                assert call.exception(timeout=60).code == "DEADLINE_EXCEEDED"
        finally:
            os.kill(client.pid, signal.SIGCONT)
        assert client.topk_softmax(-LOGITS, 2)[1].tolist() == [[0, 2]]


def test_launch_says_why_it_failed(tmp_path):
    with pytest.raises(expertd.Error, match=r"config\.json"):
        expertd.launch(devices="cpu", model=tmp_path)
    with pytest.raises(expertd.Error, match="cuda:99"):
        expertd.launch(devices="cuda:99")


def test_a_private_daemon_ends_with_its_killed_parent_whatever_children_remain(python, tmp_path):
    script = """
if (child := os.fork()) == 0:
    os.close(1), os.close(2)
    time.sleep(300)
    os._exit(0)
print(client.pid, child, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    output = python("-c", PROLOGUE + script, status=-signal.SIGKILL, TMPDIR=str(tmp_path))
    daemon, child = map(int, output.split())
    try:
        wait_for_state(daemon, "ZX")
        wait_for_state(child, "SR")
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_forked_child_is_refused_and_its_exit_harms_nothing(python):
    script = """
shared = client.empty((1, 4), np.float32)
shared[:] = logits
client.topk_softmax(logits, 2)
if os.fork() == 0:
    for call in lambda: client.topk_softmax(logits, 2), lambda: expertd.connect(client.address):
        try:
            call()
        except expertd.Error as error:
            print("spawn" in error.message)
    raise SystemExit
print(os.wait()[1], client.topk_softmax(shared, 2)[1])
"""
    assert python("-c", PROLOGUE + script) == "True\nTrue\n0 [[1 3]]\n"


def test_a_process_exits_cleanly_with_a_thread_in_a_call(python):
    script = """
started = threading.Event()
def work():
    while True:
        try:
            client.topk_softmax(logits, 2)
        except expertd.Error:
            pass
        started.set()
kept = client.empty(4, np.float32)
threading.Thread(target=work, daemon=True).start()
started.wait()
print(client.address.removeprefix("unix:"))
"""
    assert not Path(python("-c", PROLOGUE + script).strip()).parent.exists()


@pytest.mark.parametrize("order", ["torch, grpc, expertd", "expertd, grpc, torch"])
def test_it_imports_beside_torch_and_grpcio(python, client, order):
    script = f"""
import {order}, google.protobuf.empty_pb2
with grpc.insecure_channel("{client.address}") as channel, expertd.connect() as client:
    print(channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60).hex())
    print(client.topk_softmax(torch.tensor([[0.0, 1.0]]), 1)[1].item())
"""
    assert python("-c", script, EXPERTD_ADDRESS=client.address) == "0801\n1\n"


@pytest.mark.parametrize(
    ("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: sys.exit(3)", 3)]
)
def test_adapters_wait_for_the_gpu_on_sigterm(python, client, handler, status):
    """With a stand-in for CUDA."""
    program = f"""
import signal, sys, types, expertd, torch
from expertd.integrations import _drain
from expertd.integrations import _remote
torch.cuda.is_available = lambda: True
torch.cuda.synchronize = lambda gpu: print("waited for", gpu, flush=True)
signal.signal(signal.SIGTERM, {handler})
client = expertd.connect({client.address!r})
_remote.Remote(client, expertd.LayerRef(0), client.models()[0].layers[0].experts)
_drain.note(types.SimpleNamespace(is_cuda=True, get_device=lambda: 2))
signal.raise_signal(signal.SIGTERM)
"""
    assert python("-c", program, status=status) == "waited for 2\n"


def test_a_forked_worker_waits_for_the_gpu_on_sigterm(python):
    """As vLLM's engine is made, with a handler of its own."""
    program = """
import multiprocessing, signal, sys, types, torch
from expertd.integrations import _drain
torch.cuda.synchronize = lambda gpu: print("waited for", gpu, flush=True)
def work():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    _drain.install()
    _drain.note(types.SimpleNamespace(is_cuda=True, get_device=lambda: 2))
    signal.raise_signal(signal.SIGTERM)
_drain.install()
worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
print(worker.exitcode)
"""
    assert python("-c", program) == "waited for 2\n3\n"
