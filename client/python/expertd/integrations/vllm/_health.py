"""Has vLLM's /health fail while the daemon cannot serve a layer that the engine needs it for."""

import asyncio
import functools
from typing import Any

from vllm.logger import init_logger
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.worker.worker_base import WorkerBase

from expertd.integrations._daemon import why_absent
from expertd.integrations.vllm._connection import Daemon

_logger = init_logger("vllm.plugins.expertd")


def _needed_models(worker: Any) -> list[str]:
    daemon = Daemon.of(worker.vllm_config)
    return sorted(daemon.needed_for) if daemon else []


def install() -> None:
    check_engine = AsyncLLM.check_health

    @functools.wraps(check_engine)
    async def check_health(engine: Any) -> None:
        await check_engine(engine)
        # Workers answer only between steps. So they are asked once, and the daemon each time.
        if not hasattr(engine, "_expertd_needed"):
            engine._expertd_needed = set().union(*await engine.collective_rpc("expertd_needed"))
        needed = engine._expertd_needed
        if needed and (absent := await asyncio.to_thread(why_absent, None, needed)):
            _logger.warning("Not ready: %s", absent)
            raise EngineDeadError()  # The one error that /health turns into a 503.

    AsyncLLM.check_health = check_health
    WorkerBase.expertd_needed = _needed_models
