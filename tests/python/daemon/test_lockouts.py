"""Whatever one connection takes, another can still work."""

import re
from collections.abc import Callable
from pathlib import Path

import grpc
import numpy as np
import pytest
from daemons import eventually
from raw_rpc import SERVICE, SERVING, Connection, field, resources

import expertd

MIB = 1 << 20
REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
LIST_SERVICES = field(7, b"*")


def until_refused(take: Callable[[], object], most: int) -> tuple[int, str]:
    """How often `take` succeeds, and the refusal's message."""
    for taken in range(most + 1):
        try:
            take()
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED, error
            return taken, error.details()
    pytest.fail(f"{most + 1} were granted")


def ring(message_bytes: int = 1024, entries: int = 1) -> bytes:
    return field(1, 1) + field(2, entries) + field(3, message_bytes)


def moe_sum(x: bytes, out: bytes = b"") -> bytes:
    """An OpRequest, given the places of one float and of its sum."""
    request = field(2, field(1, 1) + field(2, b"\1\1\1") + x)
    return field(6, request + (field(6, out) if out else b""))


def create_plan(connection: Connection, lease: str) -> None:
    region = connection.call("CreateRegion", field(1, 8), lease)
    place = region[: region.rindex(b"\x18")]  # The handle is field 1 of both messages.
    op = moe_sum(field(4, place), field(4, place + field(2, 4)))
    connection.call("CreatePlan", field(1, op) + field(2, 1), lease)


def test_a_connection_gets_a_quarter_of_the_leases() -> None:
    with expertd.launch(devices="cpu") as daemon, Connection(daemon.address) as greedy:
        taken, refusal = until_refused(greedy.open_lease, 4096)
        with expertd.connect(daemon.address) as other:
            other.empty(1, np.float32)
        assert taken == 1024 and "a quarter of --max_total_leases" in refusal


TAKERS: dict[str, Callable[[Connection, str], object]] = {
    "regions": lambda to, lease: to.call("CreateRegion", field(1, 1), lease),
    "mib": lambda to, lease: to.call("CreateRegion", field(1, MIB), lease),
    "rings": lambda to, lease: to.call("CreateRing", ring(), lease),
    "plans": create_plan,
    "calls": lambda to, lease: to.open_stream("Execute", lease=lease),
}


@pytest.mark.parametrize("transport", ["unix", "tcp"])
@pytest.mark.parametrize("limit", TAKERS)
def test_more_leases_get_a_connection_only_a_quarter(limit: str, transport: str) -> None:
    flags = [f"--max_lease_{limit}=2", f"--max_total_{limit}=12"]
    with expertd.launch(devices="cpu", listen="127.0.0.1:0", flags=flags) as daemon:
        address, take = daemon.addresses[transport == "tcp"], TAKERS[limit]
        with Connection(address) as greedy, Connection(address) as other:
            taken, refusal = until_refused(lambda: take(greedy, greedy.open_lease()), 12)
            take(other, other.open_lease())
            assert taken == 3 and refusal.startswith("the connection has")


def test_calls_in_flight_are_shared_out_by_connection(mock_modules: str, tmp_path: Path) -> None:
    (tmp_path / "events").touch()
    flags = [mock_modules, "--max_lease_calls=2", "--max_total_calls=12"]
    request = moe_sum(field(5, b"abcd"))[2:]
    with (
        expertd.launch(devices="mock:0", flags=flags) as daemon,
        Connection(daemon.address) as greedy,
    ):
        leases = [greedy.open_lease() for _ in range(12)]
        (tmp_path / "hold_wait").touch()
        try:
            start = greedy.channel.unary_unary(SERVICE + "MoeSum").future
            calls = [start(request, 60, [("expertd-lease", lease)]) for lease in leases]
            eventually(
                lambda: (
                    sum(call.done() for call in calls) + resources(daemon.address)["calls"] == 12
                )
            )
            daemon.devices()
        finally:
            (tmp_path / "hold_wait").unlink()
        assert [call.code() for call in calls].count(grpc.StatusCode.OK) == 3


def test_callers_without_a_lease_share_limits_only_with_their_own_connection() -> None:
    with (
        expertd.launch(devices="cpu", flags=["--max_lease_calls=4"]) as daemon,
        Connection(daemon.address) as greedy,
        Connection(daemon.address) as other,
    ):
        assert until_refused(lambda: greedy.open_stream("Execute"), 4)[0] == 4
        other.open_stream("Execute")


def test_a_new_connection_inherits_nothing_from_one_whose_leases_are_in_their_grace() -> None:
    with expertd.launch(devices="cpu", flags=["--max_total_leases=16"]) as daemon:
        descriptors = Path(f"/proc/{daemon.pid}/fd")
        before = len(list(descriptors.iterdir()))
        with Connection(daemon.address) as greedy:
            until_refused(lambda: greedy.open_lease(field(2, 100)), 16)
        # So the next connection has the same descriptor.
        eventually(lambda: len(list(descriptors.iterdir())) <= before)
        with Connection(daemon.address) as other:
            other.open_lease()


def test_a_connection_leaves_some_of_a_memory_to_others(mock_modules: str) -> None:
    """The mock GPU has 256 MiB."""
    region = field(1, 4 * MIB) + field(2, b"mock:0")
    with (
        expertd.launch(devices="mock:0", flags=[mock_modules]) as daemon,
        Connection(daemon.address) as greedy,
        Connection(daemon.address) as other,
    ):
        taken, refusal = until_refused(
            lambda: greedy.call("CreateRegion", region, greedy.open_lease()), 64
        )
        other.call("CreateRegion", region, other.open_lease())
        assert taken >= 50 and "free for other clients" in refusal


def test_a_connection_leaves_some_of_a_total_of_bytes_to_others() -> None:
    with (
        expertd.launch(devices="cpu", flags=["--max_total_mib=32"]) as daemon,
        Connection(daemon.address) as greedy,
    ):
        lease = greedy.open_lease()
        assert until_refused(lambda: TAKERS["mib"](greedy, lease), 32)[0] == 30
        daemon.empty(1, np.float32)


def test_a_connection_cannot_take_threads_without_end_for_reflection() -> None:
    with (
        expertd.launch(devices="cpu") as daemon,
        Connection(daemon.address) as greedy,
        Connection(daemon.address) as other,
    ):
        assert until_refused(lambda: greedy.open_stream(REFLECT, LIST_SERVICES), 100)[0] == 16
        assert b"grpc.health.v1.Health" in other.open_stream(REFLECT, LIST_SERVICES)


def test_rings_count_in_a_leases_bytes() -> None:
    with (
        expertd.launch(devices="cpu", flags=["--max_lease_mib=8"]) as daemon,
        Connection(daemon.address) as connection,
    ):
        lease, before = connection.open_lease(), resources(daemon.address)["bytes"]
        taken, refusal = until_refused(
            lambda: connection.call("CreateRing", ring(MIB, entries=2), lease), 8
        )
        assert taken == 2 and "--max_lease_mib" in refusal
        assert 5.5 * MIB < resources(daemon.address)["bytes"] - before < 6.5 * MIB


def test_the_requests_that_a_ring_remembers_count_in_its_leases_bytes() -> None:
    with expertd.launch(devices="cpu") as client:
        x, out = client.empty((1, 1, 1), np.float32), client.empty((1, 1), np.float32)
        before = resources(client.address)["bytes"]
        for scale in range(1, 600):
            client.moe_sum(x, scale=float(scale), out=out, door="ring")
        assert 2 * MIB < resources(client.address)["bytes"] - before < 3 * MIB


def peak_mib(pid: int) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_compressed_requests_are_served(client: expertd.Client, compression: int) -> None:
    padding = field(15, bytes(2000))  # gRPC compresses only what that makes smaller.
    data = np.arange(100_000, dtype=np.float32).tobytes()
    x = field(2, field(1, 1) + field(2, 100_000) + field(2, 1) + field(2, 1) + field(5, data))
    for address in client.addresses:
        with Connection(address, compression) as connection:
            assert len(connection.open_lease(padding)) == 32
            assert data in connection.call("MoeSum", x)
            assert data in connection.open_stream("Execute", field(1, field(6, x)))
            assert connection.call("/grpc.health.v1.Health/Check", padding) == SERVING
            assert b"expertd.v1.Expertd" in connection.open_stream(REFLECT, LIST_SERVICES + padding)


def test_a_compressed_request_is_inflated_only_up_to_the_limit() -> None:
    request = field(15, bytes(48 * MIB))
    with (
        expertd.launch(devices="cpu", flags=["--max_request_mib=4"]) as daemon,
        Connection(daemon.address, grpc.Compression.Gzip) as connection,
    ):
        before = peak_mib(daemon.pid)
        for send in (
            lambda: connection.call("ListDevices", request),
            lambda: connection.open_lease(request),
            lambda: connection.open_stream("Execute", request),
            lambda: connection.open_stream(REFLECT, request),
            lambda: connection.call("/grpc.health.v1.Health/Check", request),
        ):
            assert until_refused(send, 0)[0] == 0
            assert peak_mib(daemon.pid) - before < 24
