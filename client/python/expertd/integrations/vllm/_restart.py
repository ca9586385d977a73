"""Carries an engine's requests through a restart of the daemon, which its layers need.

The worker turns the output of each step that missed the daemon into a `DiscardedStep`. The
scheduler then preempts every request and empties the prefix cache. The engine schedules nothing
until the worker has found the daemon again, and the requests are recomputed from their tokens.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus
from vllm.v1.worker.worker_base import WorkerBase

from expertd._core._types import Error
from expertd.integrations import _steps
from expertd.integrations._daemon import why_absent
from expertd.integrations.vllm._check import DiscardedStep
from expertd.integrations.vllm._connection import Daemon
from expertd.integrations.vllm._graphs import recapture

_logger = init_logger("vllm.plugins.expertd")

_PATIENCE_SECONDS = 1800  # Enough to load the largest models from a slow disk.
_RETRY_SECONDS = 0.2
_MOST_FRUITLESS_RESTARTS = 8  # A request that brings the daemon down is not retried for ever.


@dataclasses.dataclass
class _Outage:
    since: float | None = None
    """By the wall clock, like a request's arrival. None while the engine has its daemon."""
    fruitless: int = 0
    """The outages since a step last gave a result."""


def _outage_of(scheduler: Any) -> _Outage:
    if not hasattr(scheduler, "_expertd_outage"):
        scheduler._expertd_outage = _Outage()
    outage: _Outage = scheduler._expertd_outage
    return outage


def _discarding(update_from_output: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(update_from_output)
    def run(scheduler: Any, scheduled: Any, output: Any) -> Any:
        outage = _outage_of(scheduler)
        if isinstance(output, DiscardedStep):
            if outage.since is None:
                _begin(outage, output.cause)
            _preempt_all(scheduler, output.cause)
        elif outage.fruitless and (any(output.sampled_token_ids or ()) or output.pooler_output):
            outage.fruitless = 0
        return update_from_output(scheduler, scheduled, output)

    return run


def _begin(outage: _Outage, cause: str) -> None:
    if outage.fruitless == _MOST_FRUITLESS_RESTARTS:
        raise Error("UNAVAILABLE", f"no step has ended in {outage.fruitless} restarts: {cause}")
    outage.since = time.time()
    outage.fruitless += 1
    _logger.warning("Requests wait for expertd, and will be recomputed: %s", cause)


def _preempt_all(scheduler: Any, cause: str) -> None:
    """The scheduler then drops the outputs of all steps in flight."""
    if scheduler.kv_holding_waiting:
        raise Error(
            "UNAVAILABLE",
            f"{cause}; vLLM cannot recompute a request that streams its input and awaits more",
        )
    scheduler.reset_prefix_cache(reset_running_requests=True)
    for request in scheduler.requests.values():
        if not request.num_in_flight_tokens or request.status != RequestStatus.PREEMPTED:
            continue
        # One that was preempted earlier, for want of blocks, would still be given its tokens.
        request.drop_stale_output = True
        # A worker gives a prompt's log-probabilities only once, so it must meet this request anew.
        if not request.num_output_tokens:
            scheduler.finished_req_ids.add(request.request_id)
            request.status = RequestStatus.WAITING


def _waiting(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """It returns between tries, so that the engine still takes new requests, aborts and signals."""

    @functools.wraps(step)
    def run(core: Any) -> Any:
        scheduler = core.scheduler
        outage = _outage_of(scheduler)
        if outage.since is None or not scheduler.has_unfinished_requests():
            return step(core)
        if core.batch_queue:  # Collect the steps in flight, and start no other.
            state = scheduler.pause_state
            scheduler.set_pause_state(PauseState.PAUSED_ALL)
            try:
                return step(core)
            finally:
                scheduler.set_pause_state(state)
        # Ranks capture their graphs together, so none resumes before all can.
        absent = next(filter(None, core.model_executor.collective_rpc("expertd_absent")), None)
        if absent is None:
            core.model_executor.collective_rpc("expertd_resume")
            _logger.info("expertd is back after %.1f s", time.time() - outage.since)
            outage.since = None
            return step(core)
        # The requests that met the outage may have been aborted long ago, and nothing tried since.
        oldest = min(request.arrival_time for request in scheduler.requests.values())
        if (waited := time.time() - max(outage.since, oldest)) > _PATIENCE_SECONDS:
            raise Error("UNAVAILABLE", f"requests have waited {waited:.0f} s for expertd: {absent}")
        time.sleep(_RETRY_SECONDS)
        return {}, False

    return run


def _absent(worker: Any) -> str | None:
    """Why the worker's daemon cannot serve steps yet."""
    daemon = Daemon.of(worker.vllm_config)
    assert daemon is not None
    return why_absent(daemon.client.address, daemon.needed_for)


@torch.inference_mode()
def _resume(worker: Any) -> None:
    """Makes the worker fit to run steps again."""
    daemon = Daemon.of(worker.vllm_config)
    assert daemon is not None
    if worker.device.type != "cpu":
        torch.accelerator.synchronize()
    daemon.forget_failure()
    # As a step, so that if the daemon goes again, the next check says so and all this is repeated.
    _steps.begin(sys._getframe())
    try:
        with set_current_vllm_config(worker.vllm_config):
            recapture(worker.model_runner, piecewise=daemon.in_piecewise_graphs)
    finally:
        _steps.end()
    _clear_kv_cache(worker.model_runner)


def _clear_kv_cache(runner: Any) -> None:
    """A failed call leaves NaN, which spreads even from a slot that attention weighs by zero."""
    if extensible := getattr(runner, "extensible_kv_cache", None):
        # Its tensors reach past the pages that back them. New pages are zero.
        torch.accelerator.synchronize()
        extensible.release_physical()
        extensible.recommit()
    else:
        for cache in runner.kv_caches:
            cache.zero_()


def install() -> None:
    Scheduler.update_from_output = _discarding(Scheduler.update_from_output)
    EngineCore.step = _waiting(EngineCore.step)
    EngineCore.step_with_batch_queue = _waiting(EngineCore.step_with_batch_queue)
    WorkerBase.expertd_absent = _absent
    WorkerBase.expertd_resume = _resume
