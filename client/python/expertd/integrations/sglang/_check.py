"""Lets the scheduler's calls be stream-ordered, and checks them before their tokens are used."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from expertd._client import connect
from expertd.integrations import _steps
from expertd.integrations._daemon import Daemon


@functools.cache
def daemon() -> Daemon:
    """The connection of this process, which runs one scheduler."""
    return Daemon(connect())


def _run_batch(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _steps.begin(sys._getframe())
    try:
        return stock(*args, **kwargs)
    finally:
        _steps.end()


def _process_batch_result(
    stock: Callable[..., Any], scheduler: Any, batch: Any, result: Any
) -> Any:
    """A failure ends the engine: its keys and values may be NaN, and SGLang would reuse them."""
    if daemon.cache_info().currsize:
        # The stock method begins with the same wait. With an event, the next batch is not awaited.
        if (copied := getattr(result, "copy_done", None)) is not None:
            copied.synchronize()
        elif torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        daemon().check()
    return stock(scheduler, batch, result)


HOOKS: dict[str, Callable[..., Any]] = {
    "sglang.srt.managers.scheduler.Scheduler.run_batch": _run_batch,
    "sglang.srt.managers.scheduler.Scheduler.process_batch_result": _process_batch_result,
}
