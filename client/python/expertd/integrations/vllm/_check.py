"""Lets a vLLM worker's calls be stream-ordered, and checks them before their tokens leave it."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput

from expertd._client import Client
from expertd._core._types import Error
from expertd.integrations import _steps

# Each client's first failure. Steps overlap, so the one whose check finds it may not be the one
# that it has spoilt, and every later check raises it too.
_failures: weakref.WeakKeyDictionary[Client, tuple[str, str] | None] = weakref.WeakKeyDictionary()
_checking = threading.Lock()  # Outputs are fetched on another thread.


def _check() -> None:
    with _checking:
        for client, failure in list(_failures.items()):
            if failure is not None:
                raise Error(*failure)
            try:
                client.check()
            except Error as error:
                _failures[client] = error.code, error.message
                raise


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
        _steps.begin(sys._getframe())
        try:
            output = method(*args, **kwargs)
        finally:
            _steps.end()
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
    with _checking:
        _failures.setdefault(client, None)
