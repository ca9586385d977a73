"""Several vLLM servers, each with an engine of its own, on one listening socket.

vLLM has its API servers share a socket in the same way: each publishes how many connections it
has, and the one with the fewest accepts the next.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import multiprocessing.connection
import signal
import socket
import sys
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier, Lock
from typing import Any

import uvloop
from vllm.entrypoints.launchers.api_server.entry import build_and_serve, build_async_engine_client
from vllm.entrypoints.launchers.launcher import setup_server
from vllm.logger import configure_logging_from_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.system_utils import decorate_logs

_NOT_ACCEPTING = 2**31 - 1  # A server's number of connections until it starts.


@dataclass(frozen=True)
class _Shared:
    args: argparse.Namespace
    address: str
    listener: socket.socket
    connections: Any
    """Each replica's number, in shared memory."""
    loading: Lock
    loaded: Barrier


def _exit_on_sigterm() -> None:
    """By an exception, so that what has been started is stopped."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


async def _serve_one(shared: _Shared, index: int) -> None:
    async with contextlib.AsyncExitStack() as stack:
        # An engine sizes its KV cache by how the free memory changes while it starts. So they start
        # one by one, and none takes a request before all have.
        with shared.loading:
            engine = await stack.enter_async_context(build_async_engine_client(shared.args))
        shared.loaded.wait()
        shutdown = await build_and_serve(
            engine, shared.address, shared.listener, shared.args, (shared.connections, index)
        )
    await shutdown


def _replica(shared: _Shared, index: int) -> None:
    _exit_on_sigterm()
    configure_logging_from_args(shared.args)
    decorate_logs(f"Replica{index}")
    # With one seed, the n-th request to each replica would draw the same random numbers.
    shared.args.seed = (shared.args.seed + index) % 2**32
    if path := shared.args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(path)
    if path := shared.args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(path)
    uvloop.run(_serve_one(shared, index))


def serve(args: argparse.Namespace, count: int) -> None:
    """Until SIGTERM, or until any replica ends."""
    _exit_on_sigterm()
    spawn = multiprocessing.get_context("spawn")
    address, listener = setup_server(args, reuse_port=False)
    connections = spawn.RawArray("i", [_NOT_ACCEPTING] * count)
    shared = _Shared(args, address, listener, connections, spawn.Lock(), spawn.Barrier(count))
    replicas = []
    try:
        for index in range(count):
            replica = spawn.Process(target=_replica, args=(shared, index))
            replica.start()
            replicas.append(replica)
        listener.close()
        sentinels = [replica.sentinel for replica in replicas]
        ended = multiprocessing.connection.wait(sentinels)
        index = next(n for n, sentinel in enumerate(sentinels) if sentinel in ended)
        sys.exit(f"expertd-serve: replica {index} has ended")
    finally:
        for replica in replicas:
            replica.terminate()
        for replica in replicas:
            replica.join()
