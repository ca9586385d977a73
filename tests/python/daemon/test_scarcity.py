"""A daemon that is short of descriptors or threads, and one whose heap must shrink again."""

import os
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from confined import confined, limited_kernel
from daemons import eventually
from raw_rpc import NOT_SERVING, SERVING, Connection, field

import expertd

LOGITS = np.array([[0, 3, 1, 2]], np.float32)
PROCESSORS = os.sysconf("SC_NPROCESSORS_CONF")


def descriptor_limit(count: int) -> list[str]:
    return ["prlimit", f"--nofile={count}:{count}"]


def assert_serves(address: str) -> None:
    with expertd.connect(address) as client:
        assert client.topk_softmax(LOGITS, 2)[1].tolist() == [[1, 3]]


def serves(address: str) -> bool:
    try:
        assert_serves(address)
    except expertd.Error:
        return False
    return True


def fill_with_tiny_regions(client: expertd.Client) -> tuple[list[np.ndarray], str]:
    regions = []
    with pytest.raises(expertd.Error) as refusal:
        for _ in range(2000):
            regions.append(client.empty(1, np.float32))
    return regions, str(refusal.value)


def test_tiny_regions_leave_descriptors_for_other_clients(tmp_path: Path) -> None:
    with confined(tmp_path, descriptor_limit(1024)) as daemon, ExitStack() as stack:
        kept, refusals = [], []
        for room_for_others in (daemon.addresses, daemon.addresses[1:]):
            greedy = stack.enter_context(expertd.connect(daemon.addresses[0]))
            regions, refusal = fill_with_tiny_regions(greedy)
            kept.append(regions)
            refusals.append(refusal)
            for address in room_for_others:
                assert_serves(address)
        assert len(kept[0]) > 250
        assert all(re.search("RESOURCE_EXHAUSTED.*ulimit -n", each) for each in refusals)


def test_regions_that_are_not_mapped_take_no_descriptors(tmp_path: Path) -> None:
    with confined(tmp_path, descriptor_limit(128)) as daemon, Connection(daemon.addresses[1]) as to:
        lease = to.open_lease()
        for _ in range(200):
            to.call("CreateRegion", field(1, 1), lease)


@pytest.mark.parametrize("flooded", ["unix", "tcp", "health", "tickets"])
def test_too_many_connections_end_no_listener(tmp_path: Path, flooded: str) -> None:
    def connect() -> socket.socket:
        if flooded in ("tcp", "health"):
            address = daemon.addresses[1] if flooded == "tcp" else daemon.health_address
            return socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
        tickets = flooded == "tickets"
        idle = socket.socket(
            socket.AF_UNIX, socket.SOCK_SEQPACKET if tickets else socket.SOCK_STREAM
        )
        idle.connect(f"{tmp_path}/s" + ".fd" * tickets)
        return idle

    with (
        confined(tmp_path, descriptor_limit(128)) as daemon,
        expertd.connect(daemon.addresses[0]) as earlier,
    ):
        x, out = earlier.empty((1, 1, 1), np.float32), earlier.empty((1, 1), np.float32)
        with ExitStack() as stack:
            for _ in range(200):
                stack.enter_context(connect())
            with Connection(daemon.health_address) as probe:
                assert probe.health("liveness") == SERVING
            x[:] = 5
            assert earlier.moe_sum(x, out=out) == 5
            if flooded in ("health", "tickets"):
                assert_serves(daemon.addresses[0])
            else:
                eventually(lambda: "are refused: the daemon has used" in daemon.log.read_text())
        for address in daemon.addresses:
            eventually(lambda address=address: serves(address))


def test_liveness_fails_while_accepts_do_and_the_listener_outlives_that(tmp_path: Path) -> None:
    with confined(tmp_path, []) as daemon, Connection(daemon.health_address) as probe:
        watch = probe.channel.unary_stream("/grpc.health.v1.Health/Watch")
        liveness = watch(field(1, b"liveness"), timeout=60)
        assert next(liveness) == SERVING
        limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        with socket.socket(socket.AF_UNIX) as waiting:
            waiting.connect(f"{tmp_path}/s")
            assert next(liveness) == NOT_SERVING
            resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)
            assert next(liveness) == SERVING
        assert_serves(daemon.addresses[0])


@pytest.mark.parametrize("name", ["s", "s.fd"])
def test_liveness_fails_once_a_socket_is_removed(tmp_path: Path, name: str) -> None:
    with confined(tmp_path, []) as daemon, Connection(daemon.health_address) as probe:
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            probe.health("no such service")
        (tmp_path / name).unlink()
        eventually(lambda: probe.health("liveness") == NOT_SERVING)
        assert probe.health("readiness") == NOT_SERVING
        assert f"{tmp_path / name} has been removed" in daemon.log.read_text()


def test_a_start_with_too_few_threads_says_so(tmp_path: Path) -> None:
    limit = tmp_path / "pids.max"
    for threads in range(1, 200 + 2 * PROCESSORS):
        limit.write_text(str(threads))
        prefix = limited_kernel(threads_file=limit)
        with confined(tmp_path, prefix, "--cpu_threads=2", "--metrics_port=0") as daemon:
            if daemon.addresses:
                for address in daemon.addresses:
                    assert_serves(address)
                return
            assert daemon.process.wait() == 1, (threads, daemon.log.read_text())
            assert "thread" in daemon.log.read_text().splitlines()[-1], threads
    pytest.fail("the daemon never started")


def test_a_daemon_that_can_start_no_more_threads_serves_on(tmp_path: Path) -> None:
    def work(address: str) -> None:
        x = np.ones((1024, 1, 1024), np.float32)
        with expertd.connect(address) as client:
            weights = np.ones((2, 16, 16), np.float32), np.ones((2, 16, 8), np.float32)
            client.load_experts(*weights).release()
            assert client.moe_sum(x).all()

    limit = tmp_path / "pids.max"
    with confined(tmp_path, limited_kernel(threads_file=limit)) as daemon:
        limit.write_text("1")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, daemon.addresses * 4))
        daemon.process.terminate()
        assert daemon.process.wait(60) == 0


def executor_threads(pid: int) -> int:
    count = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # It may have ended.
            count += (thread / "comm").read_text().startswith("default-exec")
    return count


def test_grpcs_executor_has_all_its_threads_from_the_start() -> None:
    """It would hand work to one that had failed to start, which the test above meets by chance."""
    with expertd.launch(devices="cpu") as daemon:
        eventually(lambda: executor_threads(daemon.pid) == 2 * PROCESSORS)


def test_the_heap_falls_back_once_tcp_clients_have_left() -> None:
    def heap_mib() -> int:
        status = Path(f"/proc/{daemon.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) >> 10

    def work(mib: int) -> None:
        with expertd.connect(daemon.addresses[1]) as client:
            for _ in range(2):
                client.moe_sum(np.ones((256 * mib, 1, 1024), np.float32))

    with expertd.launch(devices="cpu", listen="127.0.0.1:0") as daemon:
        before = heap_mib()
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, (4, 8, 12, 16, 20, 24)))
        eventually(lambda: heap_mib() < before + 16)
