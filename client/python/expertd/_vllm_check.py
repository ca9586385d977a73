"""Lets a vLLM worker's calls be stream-ordered, and checks them before their tokens leave it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput

from expertd import _steps
from expertd._client import Client

_clients: weakref.WeakSet[Client] = weakref.WeakSet()


def _check() -> None:
    for client in list(_clients):
        client.check()


class _CheckedOutput(AsyncModelRunnerOutput):
    """With asynchronous scheduling, the tokens reach the host only in `get_output`."""

    def __init__(self, unchecked: Any) -> None:
        self._unchecked = unchecked

    def get_output(self) -> Any:
        output = self._unchecked.get_output()
        _check()
        return output


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _steps.step():
            output = method(*args, **kwargs)
        if isinstance(output, AsyncModelRunnerOutput):
            return _CheckedOutput(output)
        if output is not None:
            _check()
        return output

    return run


@functools.cache
def _hook_workers() -> None:
    # The workers of the other platforms derive from it.
    from vllm.v1.worker.gpu_worker import Worker

    Worker.execute_model = _checked(Worker.execute_model)
    Worker.sample_tokens = _checked(Worker.sample_tokens)


def add_checks(client: Client) -> None:
    _hook_workers()
    _clients.add(client)
