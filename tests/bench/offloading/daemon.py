"""The budget that gives a daemon's cache a given number of slots."""

import math
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from engines.processes import Clock, Daemon, Failure, stop_all
from offloading.model import Model
from offloading.routing import PREFILL_TOKENS

MIB = 1 << 20
_LAYER_MIB = 2  # A cached layer's page on the GPU, with its router.
_PROBE_BYTES = 1 << 30
_CACHE_LINE = re.compile(r"in (\d+) MiB of host memory, and (\d+) of those (\d+) cached")


class Cache(NamedTuple):
    host_mib: int
    slots: int
    experts: int


def logged_cache(daemon: Daemon) -> Cache | None:
    lines = _CACHE_LINE.findall(daemon.log())
    return Cache(*map(int, lines[-1])) if lines else None


class Budgets:
    """Finds what --budget_mib must cover besides slots, by starting a daemon on a few layers."""

    def __init__(
        self, name: str, model: Model, device: str, flags: Sequence[str], folder: Path, clock: Clock
    ) -> None:
        layers = math.ceil(_PROBE_BYTES / model._replace(layers=1).bytes())
        probe = model._replace(layers=min(layers, model.layers))
        probe.write(folder / name)
        # With the CPU first, every layer is cached whatever the budget.
        flags = [f"--devices=cpu,{device}", f"--model={folder / name}", *flags]
        rows = PREFILL_TOKENS * model.top_k * (model.hidden + model.intermediate)
        budget, low, high = (probe.bytes() // 2 + 4 * rows) // MIB // 2 * 2, 0, 0
        try:
            for attempt in range(12):
                daemon = Daemon(f"{name}-{attempt}", flags, {}, folder, clock)
                try:
                    daemon.start(f"--budget_mib={budget}")
                    daemon.wait_until_ready()
                finally:
                    stop_all([daemon])
                cache = logged_cache(daemon)
                if cache and cache.slots < cache.experts:
                    self._slot_mib = cache.host_mib / cache.experts
                    layers_mib = _LAYER_MIB * (model.layers - probe.layers)
                    self._other_mib = budget - cache.slots * self._slot_mib + layers_mib
                    return
                low, high = (low, budget) if cache else (budget, high)
                budget = (low + high) // 4 * 2 if high else 2 * budget + 2
        finally:
            shutil.rmtree(folder / name)
        raise Failure(f"no budget makes {device} cache only some of the experts")

    def mib(self, slots: int) -> int:
        """For so many slots, or for slightly fewer, as the cache takes whole pages."""
        return int(self._other_mib + slots * self._slot_mib) // 2 * 2
