"""Lets a vLLM worker's calls be stream-ordered, and checks them before their tokens leave it."""

from __future__ import annotations

import dataclasses
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from expertd._core._types import Error
from expertd.integrations import _steps
from expertd.integrations.vllm._connection import Daemon

_logger = logging.getLogger("vllm.plugins.expertd")

# The daemon has died, hangs, or is back without the model.
_OUTAGES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "NOT_FOUND")


@dataclasses.dataclass
class DiscardedStep(ModelRunnerOutput):
    """Takes the place of the output of a step that needed the daemon and did not get it."""

    cause: str = ""


def _vetted(output: Any, daemon: Daemon, config: Any) -> Any:
    try:
        daemon.check()
    except Error as error:
        # A connector may have sent the step's keys and values elsewhere already, and other engines
        # would not wait for this one.
        alone = config.kv_transfer_config is None and config.parallel_config.data_parallel_size == 1
        if error.code not in _OUTAGES or not alone:
            raise
        return DiscardedStep([], {}, cause=error.message)
    return output


class _CheckedOutput(AsyncModelRunnerOutput):
    """With asynchronous scheduling, the tokens reach the host only in `get_output`."""

    def __init__(self, unchecked: Any, vet: Callable[[Any], Any]) -> None:
        self._unchecked = unchecked
        self._vet = vet

    def get_output(self) -> Any:
        return self._vet(self._unchecked.get_output())

    def get_kv_connector_output(self) -> Any:
        return self._unchecked.get_kv_connector_output()


def _vllm_ignores_errors_of(worker: Any) -> bool:
    """Its engine hears only from the first rank of the last stage."""
    parallel = worker.vllm_config.parallel_config
    width = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    first_of_last_stage = (parallel.pipeline_parallel_size - 1) * width
    return bool(
        parallel.distributed_executor_backend == "mp" and worker.rank != first_of_last_stage
    )


def _exiting_on_failure(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a batch in which a failed call raises from the middle of the model.

    vLLM would have the worker go on to its next batch, whose tensors the other ranks would take for
    those that they still await. It does stop an engine that has lost a worker.
    """

    @functools.wraps(method)
    def run(worker: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(worker, *args, **kwargs)
        except Error as error:
            if not _vllm_ignores_errors_of(worker):
                raise
            _logger.error("This rank exits, since it cannot finish its batch: %s", error)
            raise SystemExit(1) from error

    return run


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    unchecked = _exiting_on_failure(method)

    @functools.wraps(method)
    def run(worker: Any, *args: Any, **kwargs: Any) -> Any:
        daemon = Daemon.of(worker.vllm_config)
        # A stage hands its activations on before any check, so there each call waits.
        if daemon is None or worker.vllm_config.parallel_config.pipeline_parallel_size > 1:
            return unchecked(worker, *args, **kwargs)
        _steps.begin(sys._getframe())
        try:
            output = method(worker, *args, **kwargs)
        finally:
            _steps.end()
        vet = functools.partial(_vetted, daemon=daemon, config=worker.vllm_config)
        if isinstance(output, AsyncModelRunnerOutput):
            return _CheckedOutput(output, vet)
        return None if output is None else vet(output)

    return run


@functools.cache
def install() -> None:
    # The workers of the other platforms derive from it.
    from vllm.v1.worker.gpu_worker import Worker

    Worker.execute_model = _checked(Worker.execute_model)
    Worker.sample_tokens = _checked(Worker.sample_tokens)
    # An idle data-parallel engine runs these, with the other engines' tokens in its experts.
    Worker.execute_dummy_batch = _exiting_on_failure(Worker.execute_dummy_batch)
