"""Daemons that restart, and connections that are lost."""

import json
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import reference
import torch
from daemons import Relay, eventually

import expertd
from expertd import _programs

X = reference.randn(3, reference.HIDDEN, dtype=torch.bfloat16)
ROUTING = torch.ones(3, 1), torch.zeros(3, 1, dtype=torch.int32)


def leases(daemon):
    command = [_programs.path("expertctl"), f"--address={daemon.address}", "top", "--json"]
    load = json.loads(subprocess.check_output([*command, "--count=1", "--interval=10ms"]))
    return load["resources"]["leases"] - 1


@pytest.mark.parametrize("door", ["unary", "stream", "ring"])
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM])
def test_client_outlives_a_restart(tmp_path, checkpoint, door, end):
    address = f"unix:{tmp_path}/s"
    with expertd.launch(devices="cpu", model=checkpoint, listen=address) as first:
        client = expertd.connect(address)
        expected = client.moe_layer(X, 0, door=door)
        shared = client.empty(X.shape, X.dtype).copy_(X)
        experts = client.load_experts(*reference.weights())
        os.kill(first.pid, end)
    with pytest.raises(expertd.Error, match="UNAVAILABLE"):
        client.moe_layer(X, 0, door=door)

    with expertd.launch(devices="cpu", model=checkpoint, listen=address) as second, client:
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda _: client.moe_layer(X, 0, door=door, merge=False), range(8))
            assert all(torch.equal(result, expected) for result in results)
        assert leases(second) == 1
        # New handles are never taken for the old ones.
        fresh = client.load_experts(*reference.weights())
        with pytest.raises(expertd.Error, match=r"NOT_FOUND.*no weights handle.*restart"):
            client.fused_moe(X, experts, *ROUTING, door=door)
        with pytest.raises(expertd.Error, match=r"NOT_FOUND.*no region.*restart"):
            client.moe_layer(shared, 0, door=door)
        assert torch.equal(shared, X)
        assert client.fused_moe(X, fresh, *ROUTING, door=door).any()


def test_restart_with_another_model_is_refused(tmp_path, checkpoint):
    other = shutil.copytree(checkpoint, tmp_path / "tiny")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"norm_topk_prob": False}))
    address = f"unix:{tmp_path}/s"
    with expertd.launch(devices="cpu", model=checkpoint, listen=address):
        client = expertd.connect(address)
        expected = client.moe_layer(X, 0)
    with client:
        with expertd.launch(devices="cpu", model=other, listen=address):
            for door in ("ring", "stream", "unary", "auto"):
                with pytest.raises(expertd.Error, match="restarted with another model"):
                    client.moe_layer(X, 0, door=door)
        with expertd.launch(devices="cpu", model=checkpoint, listen=address):
            assert torch.equal(client.moe_layer(X, 0), expected)


@pytest.fixture
def remote():
    flags = ["--keepalive_seconds=3", "--max_grace_seconds=100"]
    with (
        expertd.launch(devices="cpu", listen="127.0.0.1:0", flags=flags) as daemon,
        Relay(daemon.addresses[1]) as relay,
    ):
        yield daemon, relay


def test_lease_is_resumed_within_its_grace(remote):
    daemon, relay = remote
    with expertd.connect(relay.address, grace=100) as client:
        experts = client.load_experts(*reference.weights())
        expected = client.fused_moe(X, experts, *ROUTING)
        for _ in range(3):
            relay.cut()
            assert leases(daemon) == 1
            assert torch.equal(client.fused_moe(X, experts, *ROUTING), expected)
    assert leases(daemon) == 0
    with pytest.raises(expertd.Error, match="--max_grace_seconds"):
        expertd.connect(relay.address, grace=100.5)


@pytest.mark.parametrize("door", ["unary", "stream"])
def test_client_that_keeps_calling_keeps_its_lease(remote, door):
    _, relay = remote
    with expertd.connect(relay.address, grace=3) as client:
        experts = client.load_experts(*reference.weights())
        client.fused_moe(X, experts, *ROUTING, door=door)
        relay.cut()
        # gRPC itself reconnects for these, and would leave the lease without its stream.
        for _ in range(25):
            time.sleep(0.2)
            assert client.fused_moe(X, experts, *ROUTING, door=door).any()


@pytest.mark.parametrize("grace", [0, 1])
def test_lease_ends_after_its_grace(remote, grace):
    daemon, relay = remote
    with expertd.connect(relay.address, grace=grace) as client:
        experts = client.load_experts(*reference.weights())
        relay.cut()
        eventually(lambda: leases(daemon) == 0)
        with pytest.raises(expertd.Error, match="lost connection"):
            client.fused_moe(X, experts, *ROUTING)


def test_keepalive_ends_only_the_lease_of_a_client_that_vanished(remote):
    """Several idle ones, as gRPC by itself answers one ping of a process every 5 s."""
    daemon, relay = remote
    with ExitStack() as stack:
        idle = [stack.enter_context(expertd.connect(daemon.addresses[1])) for _ in range(8)]
        experts = [client.load_experts(*reference.weights()) for client in idle]
        stack.enter_context(expertd.connect(relay.address))
        assert leases(daemon) == 9
        relay.silent = True
        eventually(lambda: leases(daemon) < 9)
        for client, own in zip(idle, experts, strict=True):
            assert client.fused_moe(X, own, *ROUTING).any()
        assert leases(daemon) == 8
