"""Lets a vLLM worker's calls be stream-ordered, and checks them before their tokens leave it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput

from expertd.integrations import _steps
from expertd.integrations.vllm._daemon import Daemon


class _CheckedOutput(AsyncModelRunnerOutput):
    """With asynchronous scheduling, the tokens reach the host only in `get_output`."""

    def __init__(self, unchecked: Any, daemon: Daemon) -> None:
        self._unchecked = unchecked
        self._daemon = daemon

    def get_output(self) -> Any:
        output = self._unchecked.get_output()
        self._daemon.check()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._unchecked.get_kv_connector_output()


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(worker: Any, *args: Any, **kwargs: Any) -> Any:
        daemon = Daemon.of(worker.vllm_config)
        # A stage hands its activations on before any check, so there each served call waits.
        if daemon is None or worker.vllm_config.parallel_config.pipeline_parallel_size > 1:
            return method(worker, *args, **kwargs)
        _steps.begin(sys._getframe())
        try:
            output = method(worker, *args, **kwargs)
        finally:
            _steps.end()
        if isinstance(output, AsyncModelRunnerOutput):
            return _CheckedOutput(output, daemon)
        if output is not None:
            daemon.check()
        return output

    return run


@functools.cache
def install() -> None:
    # The workers of the other platforms derive from it.
    from vllm.v1.worker.gpu_worker import Worker

    Worker.execute_model = _checked(Worker.execute_model)
    Worker.sample_tokens = _checked(Worker.sample_tokens)
