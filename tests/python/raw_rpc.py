"""Calls as a stock gRPC client makes them, for what expertd's own client cannot express."""

import json
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from expertd import _programs

SERVICE = "/expertd.v1.Expertd/"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def field(number: int, value: int | bytes) -> bytes:
    """One field of a Protobuf message."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def resources(address: str) -> dict[str, float]:
    """What `expertctl top` shows."""
    command = [str(_programs.path("expertctl")), f"--address={address}", "top", "--json"]
    load = json.loads(subprocess.check_output([*command, "--count=1", "--interval=10ms"]))
    return load["resources"]


class Connection:
    """One socket to a daemon. Its streams stay open until it is closed."""

    def __init__(self, address: str, compression: grpc.Compression | None = None) -> None:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(address, options, compression)
        self._streams: list[Any] = []
        self._closed = threading.Event()

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.channel.close()
        self._closed.set()

    def call(self, method: str, request: bytes = b"", lease: str = "") -> bytes:
        path = method if method.startswith("/") else SERVICE + method
        return self.channel.unary_unary(path)(request, 60, [("expertd-lease", lease)])

    def health(self, service: str) -> bytes:
        return self.call("/grpc.health.v1.Health/Check", field(1, service.encode()))

    def open_lease(self, request: bytes = b"") -> str:
        self._streams.append(self.channel.unary_stream(SERVICE + "OpenLease")(request))
        return next(self._streams[-1])[2:34].decode()

    def open_stream(self, method: str, request: bytes = b"", lease: str = "") -> bytes:
        """Returns the reply to its first request."""

        def requests() -> Iterator[bytes]:
            yield request
            self._closed.wait()

        path = method if method.startswith("/") else SERVICE + method
        start = self.channel.stream_stream(path)
        self._streams.append(start(requests(), metadata=[("expertd-lease", lease)]))
        return next(self._streams[-1])
