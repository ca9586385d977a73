"""Frontends that are paused, that fork, and that are killed."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from confined import confined, limited_kernel
from daemons import eventually
from raw_rpc import resources

import expertd

PROLOGUE = """
import contextlib, os, signal, subprocess, sys, time
import numpy as np, expertd
client = expertd.connect(sys.argv[1])
def say(*words): print(*words, flush=True)
"""
OWN_PID_NAMESPACE = ["unshare", "--map-root-user", "--pid", "--fork"]


@contextmanager
def frontend(script: str, *addresses: str) -> Iterator[subprocess.Popen[str]]:
    """Its children end with it. All share its standard input and output."""
    environment = os.environ | {"PYTHONPATH": str(Path(expertd.__file__).parents[1])}
    with subprocess.Popen(
        [sys.executable, "-c", PROLOGUE + script, *addresses],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ask(process: subprocess.Popen[str]) -> str:
    process.stdin.write("\n")
    return process.stdout.readline().strip()


def test_a_local_frontend_that_is_paused_past_the_keepalive_keeps_all_it_has() -> None:
    script = """
remote = expertd.connect(sys.argv[2])
x = client.empty((1, 1, 4096), np.float32)
x[:] = 7
say("ready")
input()
say(x.min())
say(client.moe_sum(x).min(), client.moe_sum(x, door="unary").min())
"""
    flags = ["--keepalive_seconds=3"]
    with (
        expertd.launch(devices="cpu", listen="127.0.0.1:0", flags=flags) as daemon,
        frontend(script, *daemon.addresses) as paused,
    ):
        assert paused.stdout.readline() == "ready\n"
        paused.send_signal(signal.SIGSTOP)
        # The end of its lease over TCP shows that the keepalive has passed.
        eventually(lambda: resources(daemon.address)["leases"] < 3)
        time.sleep(3)
        paused.send_signal(signal.SIGCONT)
        assert ask(paused) == "7.0"
        assert paused.stdout.readline() == "7.0 7.0\n"


@pytest.mark.parametrize("end", ["del x", "client.close()", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_forked_childs_tensor_keeps_its_contents_and_counts_until_it_exits(end: str) -> None:
    script = f"""
x = client.empty(4 << 20, np.float32)
x[:] = 7
if os.fork() == 0:
    say("ready")
    input()
    say(x.min())
    input()
    os._exit(0)
{end}
time.sleep(300)
"""
    with expertd.launch(devices="cpu") as daemon, frontend(script, daemon.address) as parent:
        assert parent.stdout.readline() == "ready\n"
        eventually(lambda: resources(daemon.address)["regions"] == 0)
        assert ask(parent) == "7.0"
        assert resources(daemon.address)["bytes"] > 16 << 20
        parent.stdin.write("\n")
        eventually(lambda: resources(daemon.address)["bytes"] < 1 << 20)


def has_peer_pidfds() -> bool:
    one, other = socket.socketpair()
    with one, other, suppress(OSError):
        os.close(one.getsockopt(socket.SOL_SOCKET, 77))
        return True
    return False


FORKS = """
if os.fork() == 0:
    say("ready")
time.sleep(300)
"""
# As a stock client's child does, whose library does not close them.
HANDS_ON_ITS_SOCKETS = """
sockets = []
for fd in range(3, 200):
    with contextlib.suppress(OSError):
        sockets += [fd] * os.readlink(f"/proc/self/fd/{fd}").startswith("socket:")
subprocess.Popen(["sleep", "300"], pass_fds=sockets)
say("ready")
time.sleep(300)
"""


@pytest.mark.parametrize(
    ("child", "transport", "pidfds", "pid_namespace"),
    [
        ("forked", "tcp", True, "shared"),
        ("forked", "unix", False, "own"),
        ("given_sockets", "unix", True, "shared"),
        ("given_sockets", "unix", False, "shared"),
        ("given_sockets", "unix", True, "own"),
    ],
)
def test_a_killed_frontends_lease_ends_though_its_child_lives(
    tmp_path: Path, child: str, transport: str, pidfds: bool, pid_namespace: str
) -> None:
    prefix = [] if pidfds else limited_kernel(no_pidfd=1)
    if pid_namespace == "own":
        if subprocess.run([*OWN_PID_NAMESPACE, "true"], capture_output=True).returncode != 0:
            pytest.skip("no pid namespaces")
        prefix = [*OWN_PID_NAMESPACE, *prefix]
        if pidfds and not has_peer_pidfds():
            pytest.skip("no SO_PEERPIDFD")
    script = FORKS if child == "forked" else HANDS_ON_ITS_SOCKETS
    with (
        confined(tmp_path, prefix, "--keepalive_seconds=3600") as daemon,
        frontend(script, daemon.addresses[transport == "tcp"]) as parent,
    ):
        assert parent.stdout.readline() == "ready\n"
        time.sleep(0.6)  # The daemon has then looked at the live process.
        assert resources(daemon.addresses[0])["leases"] == 1
        parent.kill()
        parent.wait()
        eventually(lambda: resources(daemon.addresses[0])["leases"] == 0)
