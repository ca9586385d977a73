"""Which of vLLM's ranks run on this machine, and the daemon's flags that load their experts."""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from expertd._core._types import Error

ARGUMENTS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_rank": "-dpn",
    "nnodes": "-n",
    "node_rank": "-r",
    "data_parallel_backend": "-dpb",
    "distributed_executor_backend": None,
}
"""Those of vLLM that `Ranks.of` reads, with their short names."""


def _whole(vllm: argparse.Namespace, name: str, default: int, least: int = 1) -> int:
    text = getattr(vllm, name)
    if text is None:
        return default
    if not text.isdecimal() or int(text) < least:
        flag = name.replace("_", "-")
        raise Error("INVALID_ARGUMENT", f"--{flag} is {text!r}, but must be {least} or more")
    return int(text)


def _stage_starts(layers: int, stages: int) -> list[int]:
    """Each stage's first layer, as vLLM has it."""
    if given := os.environ.get("VLLM_PP_LAYER_PARTITION"):
        sizes = [int(size) if size.strip().isdecimal() else 0 for size in given.split(",")]
    else:  # The spare layers go to the stages just before the last.
        longer = range(stages - 1 - layers % stages, stages - 1)
        sizes = [layers // stages + (stage in longer) for stage in range(stages)]
    if len(sizes) != stages or sum(sizes) != layers or min(sizes) < 1:
        raise Error("INVALID_ARGUMENT", f"{layers} layers do not make {stages} stages of {sizes}")
    return [0, *itertools.accumulate(sizes[:-1])]


@dataclass(frozen=True)
class Ranks:
    """vLLM numbers its ranks by engine, then by pipeline stage, and then within the stage."""

    tensor: int = 1
    width: int = 1
    """The ranks of one stage of one engine."""
    stages: int = 1
    engines: int = 1
    local: range = range(1)
    """Those on this machine, in the order of its GPUs."""

    @staticmethod
    def of(vllm: argparse.Namespace) -> Ranks:
        """`vllm` has ARGUMENTS."""
        if "ray" in (vllm.distributed_executor_backend, vllm.data_parallel_backend):
            raise Error(
                "UNIMPLEMENTED",
                "Ray chooses the ranks' GPUs only later; run this on each machine with --nnodes",
            )
        tensor = _whole(vllm, "tensor_parallel_size", 1)
        width = tensor * _whole(vllm, "prefill_context_parallel_size", 1)
        stages = _whole(vllm, "pipeline_parallel_size", 1)
        engines, nodes = _whole(vllm, "data_parallel_size", 1), _whole(vllm, "nnodes", 1)
        each, world = width * stages, width * stages * engines
        if nodes > 1:
            count = world // nodes
            first = count * _whole(vllm, "node_rank", 0, least=0)
        elif vllm.data_parallel_rank is not None:
            count, first = each, each * _whole(vllm, "data_parallel_rank", 0, least=0)
        else:
            count = each * _whole(vllm, "data_parallel_size_local", engines)
            first = each * _whole(vllm, "data_parallel_start_rank", 0, least=0)
        if world % nodes or first + count > world:
            raise Error(
                "INVALID_ARGUMENT",
                f"vLLM has {world} ranks, which do not make {nodes} machine(s) of which this one "
                f"has {count}, from rank {first} on",
            )
        return Ranks(tensor, width, stages, engines, range(first, first + count))

    @property
    def shares(self) -> int:
        """Into how many a layer's experts are split."""
        return self.width * self.engines

    def stage_of(self, rank: int) -> int:
        return rank // self.width % self.stages

    def _share_of(self, rank: int) -> int:
        return rank // (self.width * self.stages) * self.width + rank % self.width

    def layers_of(self, stage: int, layers: int) -> range:
        starts = [*_stage_starts(layers, self.stages), layers]
        return range(starts[stage], starts[stage + 1])

    def daemon_flags(self, gpus: Sequence[str], layers: int) -> list[str]:
        """`gpus` has one for each local rank, or none for a daemon on the CPU."""
        stages: dict[int, list[int]] = {}
        for rank in self.local:
            stages.setdefault(self.stage_of(rank), []).append(rank)
        held = {tuple(map(self._share_of, ranks)) for ranks in stages.values()}
        first, count = min(held)[0], len(min(held))
        if len(held) > 1 or first % count or self.shares % count:
            raise Error(
                "UNIMPLEMENTED",
                f"ranks {self.local[0]} to {self.local[-1]} are no even part of the {self.shares} "
                "that share each layer; give every machine as many of those",
            )
        flags = [f"--shard={first // count}/{self.shares // count}"] if count < self.shares else []

        def span(first_stage: int, last_stage: int) -> str:
            if self.stages == 1:
                return ""
            # The last stage also has any layers of multi-token prediction.
            end = "" if last_stage == self.stages - 1 else self.layers_of(last_stage, layers)[-1]
            return f"={self.layers_of(first_stage, layers)[0]}-{end}"

        if not gpus:
            some = len(stages) < self.stages
            return [*flags, f"--ranks=cpu{span(min(stages), max(stages))}"] if some else flags
        groups = [
            "+".join(gpus[rank - self.local[0]] for rank in ranks) + span(stage, stage)
            for stage, ranks in stages.items()
        ]
        return [*flags, f"--ranks={','.join(groups)}"] if self.shares * self.stages > 1 else []
