"""FreeToken's process: its offloading layers, put together as its engine does it."""

import functools
import gc
import os
import traceback
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from freetoken.core import set_global_ctx
from freetoken.distributed import set_tp_info
from freetoken.layers import OffloadMoELayer
from freetoken.layers.quantization.moe.base import MoEConfig
from freetoken.layers.quantization.moe.nvfp4 import Nvfp4MoEMethod
from freetoken.layers.quantization.moe.unquantized import UnquantizedMoEMethod
from freetoken.layers.quantization.scheme import nvfp4_scheme
from freetoken.moe import benchbw
from freetoken.moe.cpu_executor import CpuMoeExecutor
from freetoken.moe.expert_banks import build_expert_banks
from freetoken.moe.offload_cache import OffloadMoeCache
from offloading.model import NVFP4_GLOBAL_SCALE
from offloading.replay import Replayer, resident_bytes, serve
from offloading.routing import PREFILL, WARM_STEPS

_SPARE_CORES = 2  # With a thread on every core, hybrid decoding takes about twice as long.


class FreeToken(Replayer):
    """Its modes are "fetch" and "hybrid" for decoding, and "fetch" and "reuse" for a prefill.

    "reuse" is its --moe-prefill-hit-d2d, which does not fetch the experts that are cached.
    """

    _cache: Any = None

    def load(self, *arguments: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.set_stream(torch.cuda.Stream())  # Graphs are captured on it.
        super().load(*arguments)

    def fill_banks(self) -> int:
        """Returns the host memory that this took."""
        model, self._batch = self.model, SimpleNamespace(is_prefill=False)
        set_tp_info(0, 1)
        set_global_ctx(SimpleNamespace(batch=self._batch))
        sizes = model.experts, model.top_k, model.hidden, model.intermediate
        self._layers = [
            OffloadMoELayer(layer, *sizes, decode_target="hybrid") for layer in range(model.layers)
        ]
        if model.format == "bf16":
            self._method = UnquantizedMoEMethod(MoEConfig.from_layer(self._layers[0], None))
        else:
            scheme = nvfp4_scheme(input_scale=False)
            self._method = Nvfp4MoEMethod(MoEConfig.from_layer(self._layers[0], scheme))
        for layer in self._layers:
            layer.quant_method = self._method
        model.stored(0, "down")  # Makes the pools, which are not FreeToken's memory.
        before = resident_bytes(os.getpid())
        self._banks = build_expert_banks(
            self._method, model.layers, self._pieces(), device=torch.device(self.device)
        )
        return resident_bytes(os.getpid()) - before

    def _pieces(self) -> Iterator[tuple[int, int, int, dict[str, torch.Tensor]]]:
        experts = self.model.experts
        for layer in range(self.model.layers):
            piece = {}
            for name in ("gate_up", "down"):
                piece[name], scales = self.model.stored(layer, name)
                if scales is not None:
                    piece[f"{name}_scale"] = scales
                    piece[f"{name}_global"] = torch.full((experts, 1), NVFP4_GLOBAL_SCALE)
            yield layer, 0, experts, piece

    def make_cache(self, slots: int) -> int:
        """Returns its slots: a prefill needs those of two layers."""
        model = self.model
        for layer in self._layers:
            layer.offload_cache = None
        self.release()
        self._cache = None
        slots = max(slots, 2 * model.experts)
        self._cache = OffloadMoeCache(
            model.layers,
            model.experts,
            slots,
            torch.device(self.device),
            prefill_overlap=True,
            prefill_hit_d2d=True,
            quant_format=self._banks.quant_format,
            decode_target="hybrid",
            layout=self._method.layout(),
        )
        self._cache.set_bank_sources(self._banks.sources)
        for layer in self._layers:
            layer.offload_cache = self._cache
        return slots

    def release(self) -> None:
        """Ends the CPU's threads, and first the graphs that use them."""
        self.steps.clear()
        if self._cache:
            self._cache.cpu_executor = None
        gc.collect()

    def compile(self) -> None:
        """Runs the GPU kernels of every mode, without the CPU's threads."""
        self.set_mode("fetch")
        cache = self._cache
        for name in self.inputs:
            for cache.collect_stats in (False,) if name == PREFILL else (True, False):
                cache.reset()
                self.set_inputs(name, 0)
                self._forward(name)
            if name != PREFILL:
                cache.hybrid_max_fetch = self.model.experts
                for cache.hybrid_fetch_fraction in (0.3, 0.5):
                    for layer, ids in enumerate(self.picks[name][0]):
                        cache.ensure_experts_hybrid(layer, ids.clone())
            else:
                try:
                    cache.prefill_hit_d2d = True
                    self._forward(name)
                except Exception:  # That mode will fail again, alone.
                    traceback.print_exc()
        self.synchronize()

    def calibrate(self) -> float:
        """The share of the misses that hybrid mode fetches, as `ft bench bw` finds it."""
        model = self.model
        shape = benchbw.Workload(
            "offload", model.hidden, model.intermediate, 128, model.top_k, (model.format,)
        )
        rates = benchbw.measure_overlap_bw(
            model.format, shape, torch.device(self.device), seconds=0.7
        )
        gc.collect()
        return float(rates["pcie_gbs"] / (rates["pcie_gbs"] + rates["cpu_gbs"]))

    def set_mode(self, mode: str, fetched_share: float = 0.0) -> None:
        self.release()
        cache, hybrid = self._cache, mode == "hybrid"
        cache.decode_target = "hybrid" if hybrid else "gpu"
        cache.prefill_hit_d2d = mode == "reuse"
        cache.hybrid_max_fetch = self.model.experts if hybrid else 1
        cache.hybrid_fetch_fraction = fetched_share if hybrid else 0.0
        if hybrid:
            executor = CpuMoeExecutor(
                cache,
                top_k=self.model.top_k,
                activation="silu",
                apply_router_weight_on_input=False,
                num_threads=max(1, len(os.sched_getaffinity(0)) - _SPARE_CORES),
                max_tokens=8,
                device=torch.device(self.device),
                swiglu_alpha=1.0,
                fmt=self._method.cpu_format,
            )
            cache.set_cpu_executor(executor)

    def count_misses(self) -> dict[str, dict[str, float]]:
        """Experts a layer, in a pass that moves no weights: counting would slow hybrid mode."""
        cache, counts = self._cache, {}
        hybrid = cache.decode_target == "hybrid"
        cache.reset()
        cache.collect_stats = True
        for name, steps in self.picks.items():
            if name == PREFILL:
                continue
            for step, layers in enumerate(steps.clone()):
                if step == WARM_STEPS[name]:
                    cache.reset_stats()
                for layer in range(self.model.layers):
                    if not hybrid:
                        cache.ensure_experts(layer, layers[layer])
                        continue
                    cache.ensure_experts_hybrid(layer, layers[layer])
                    if step >= WARM_STEPS[name]:
                        cache.record_decode_stats_hybrid(layer)
            stats = cache.decode_miss_stats()
            missed = stats["missing_per_layer"]
            fetched = stats["fetched_per_layer"] if hybrid else missed
            hit = stats["active_per_layer"] - missed
            counts[name] = {"hit": hit, "fetched": fetched, "cpu": missed - fetched}
        cache.collect_stats = False
        return counts

    def count_prefill_misses(self) -> dict[str, float]:
        """Experts a layer, in the prefills since `prepare`."""
        stats, experts = self._cache.decode_miss_stats(), self.model.experts
        hit = experts * stats["prefill_hit_rows"] / max(1, stats["prefill_rows"])
        return {"hit": hit, "fetched": experts - hit, "cpu": 0}

    def _forward(self, name: str) -> list[torch.Tensor]:
        self._batch.is_prefill = name == PREFILL
        x, weights, ids = self.inputs[name]
        return [
            layer.routed_forward(x[n], weights[n], ids[n]) for n, layer in enumerate(self._layers)
        ]

    def prepare(self, name: str) -> None:
        step = functools.partial(self._forward, name)
        if name == PREFILL:
            self._cache.reset_stats()
            self.steps[name] = step
        else:
            self.steps[name] = self.in_graph(name, step, stream=torch.cuda.current_stream())

    def empty_cache(self) -> None:
        self._cache.reset()

    def check(self) -> None:
        if self._cache.cpu_executor:
            self._cache.cpu_executor.raise_if_unhealthy()


if __name__ == "__main__":
    serve(FreeToken())
