"""What the processes of both contenders share: inputs, the clock, the check and requests."""

import json
import os
import socket
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from offloading.model import Model
from offloading.routing import PREFILL, WARM_STEPS, workloads

Step = Callable[[], Sequence[torch.Tensor] | torch.Tensor]
"""Enqueues all the layers, and returns each one's output."""

_MOST_SECONDS, _LEAST_STEPS = 8, 3  # Of a run of steps, which a slow contender cuts short.
_CHECKED_TOKENS = 8


def resident_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmRSS"))


class Inputs(NamedTuple):
    """Of a step: [layers, tokens, ...]."""

    x: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor


class Replayer:
    """A subclass fills `steps`, by workload. A step may overwrite its x and its ids."""

    def load(self, model: list[Any], trace: str, names: list[str], device: str, index: int) -> None:
        """`index` tells the frontends on one cache apart."""
        self.model, self.device = Model(*model), device
        picks = workloads(np.load(trace), self.model.experts, index)
        self.picks = {name: torch.from_numpy(picks[name]).to(device) for name in names}
        self.steps: dict[str, Step] = {}
        self.inputs: dict[str, Inputs] = {}
        self._x: dict[str, torch.Tensor] = {}
        torch.manual_seed(index)
        for name, ids in self.picks.items():
            x = torch.randn(*ids.shape[1:3], self.model.hidden, device=device).bfloat16()
            weights = torch.randn(ids.shape[1:], device=device).softmax(-1)
            self._x[name], self.inputs[name] = x, Inputs(x.clone(), weights, ids[0].clone())

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def check(self) -> None:
        """Raises if a step has failed."""

    def set_inputs(self, name: str, step: int) -> None:
        self.inputs[name].x.copy_(self._x[name])
        self.inputs[name].ids.copy_(self.picks[name][step])

    def in_graph(self, name: str, step: Step, **options: Any) -> Step:
        """Runs the step once, and captures it if it decodes on a GPU."""
        self.set_inputs(name, 0)
        step()
        self.synchronize()
        self.check()
        if self.device != "cuda" or name == PREFILL:
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, **options):
            outputs = step()

        def replay() -> Sequence[torch.Tensor] | torch.Tensor:
            graph.replay()
            return outputs

        return replay

    def _run(self, name: str, steps: range) -> list[tuple[float, float]]:
        """Each step's start and end. Setting its inputs lies outside them."""
        spans: list[tuple[float, float]] = []
        for step in steps:
            self.set_inputs(name, step)
            self.synchronize()
            start = time.monotonic()
            outputs = self.steps[name]()
            self.synchronize()
            spans.append((start, time.monotonic()))
            self.check()
            self._last = step, outputs
            if len(spans) >= _LEAST_STEPS and start > spans[0][0] + _MOST_SECONDS:
                break
        return spans

    def warm(self, name: str) -> None:
        self._run(name, range(WARM_STEPS[name]))
        for output in self._last[1]:
            output.fill_(torch.nan)

    def time(self, name: str) -> dict[str, float]:
        spans = self._run(name, range(WARM_STEPS[name], len(self.picks[name])))
        micros = [(end - start) * 1e6 / self.model.layers for start, end in spans]
        return {
            "mean_us": statistics.fmean(micros),
            "median_us": statistics.median(micros),
            "steps": len(spans),
            "start": spans[0][0],
            "end": spans[-1][1],
        }

    def error(self, name: str) -> float:
        """The last step's worst relative error of a token, in some layers and tokens."""
        (step, outputs), layers = self._last, self.model.layers
        x, weights, ids = self._x[name], self.inputs[name].weights, self.picks[name][step]
        some = slice(None, None, max(1, x.shape[1] // _CHECKED_TOKENS))
        errors = []
        for n in {0, layers // 2, layers - 1}:
            right = self.model.reference(n, x[n, some], weights[n, some], ids[n, some])
            errors.append((outputs[n][some].float() - right).norm(dim=1) / right.norm(dim=1))
        return torch.cat(errors).nan_to_num(torch.inf, torch.inf).max().item()


def serve(replayer: Replayer) -> None:
    """Each line of JSON on standard input, which is a socket, calls a method."""
    with socket.socket(fileno=os.dup(0)) as channel:
        for line in channel.makefile():
            method, *arguments = json.loads(line)
            try:
                answer = {"result": getattr(replayer, method)(*arguments)}
            except Exception as error:
                traceback.print_exc()
                where = traceback.extract_tb(error.__traceback__)[-1]
                answer = {"failure": f"{method}: {error!r:.400} at {where.filename}:{where.lineno}"}
            channel.sendall(json.dumps(answer).encode() + b"\n")
    os._exit(0)  # FreeToken's threads could hold the interpreter up.
