"""The benchmark's side of each contender: setting its processes up, and timing them."""

import argparse
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from engines.processes import (
    METRICS_FLAGS,
    OUTCOMES,
    TOOLS,
    Clock,
    Daemon,
    Engine,
    Failure,
    stop_all,
)
from offloading.daemon import Budgets, logged_cache
from offloading.model import Model
from offloading.replay import resident_bytes
from offloading.routing import PREFILL, PREFILL_TOKENS
from offloading.table import Cell, Table

import expertd

STREAM_TOKENS = {"auto": "auto", "fetch": "1", "cpu": "off"}  # By mode.
_FREETOKEN = (
    "freetoken==0.1.3",
    "flashlib==0.3.0",
    "apache-tvm-ffi==0.1.13.post3",
    "pyzmq",
    "msgpack",
)
_REQUEST_SECONDS = 45  # Once all is set up.


def freetoken_paths() -> list[str]:
    """What PYTHONPATH lacks to import it. It is installed on first use, and takes our torch."""
    if find_spec("freetoken"):
        return []
    site = TOOLS / _FREETOKEN[0].replace("==", "-")
    if not (site / "installed").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-deps"]
        subprocess.run([*pip, "--target", str(site), *_FREETOKEN], check=True)
        (site / "installed").touch()
    return [str(site)]


@dataclass(frozen=True)
class Run:
    options: argparse.Namespace
    folder: Path
    clock: Clock
    table: Table


class Contender:
    """Its processes start importing at once, and take memory only from `set_up` on."""

    who: str

    def __init__(self, run: Run, routing: str, format: str, model: Model) -> None:
        self._run, self._routing, self._format, self.model = run, routing, format, model
        self.name = f"{routing}-{format}-{self.who}"
        self._processes: list[Engine] = []
        self._timing = False

    def _spawn(self, module: str, count: int, paths: list[str]) -> None:
        paths = [str(Path(__file__).parents[1]), str(Path(expertd.__file__).parents[1]), *paths]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        variables = {"PYTHONPATH": ":".join(paths), "PYTHONUNBUFFERED": "1"}
        variables["OMP_WAIT_POLICY"] = "passive"  # Or torch's idle threads would spin.
        command, run = [sys.executable, "-m", f"offloading.{module}"], self._run
        self._processes = [
            Engine(f"{self.name}-{index}", command, variables, run.folder, run.clock)
            for index in range(count)
        ]

    def _answers(self) -> list[Any]:
        deadline, answers = self._run.clock.deadline(0.6), []
        if self._timing:
            deadline = min(deadline, time.monotonic() + _REQUEST_SECONDS)
        for process in self._processes:
            try:
                answers.append(process.answer(deadline))
            except Failure as failure:
                answers.append({"failure": str(failure)})
        if failures := [answer["failure"] for answer in answers if "failure" in answer]:
            raise Failure("\n".join(failures))
        return [answer["result"] for answer in answers]

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        """All the processes work at the same time."""
        for process in self._processes:
            process.ask(method, *arguments)
        return self._answers()

    def _load(self) -> None:
        options, trace = self._run.options, str(self._run.folder / f"{self._routing}.npy")
        device = "cuda" if options.device.startswith("cuda") else "cpu"
        for index, process in enumerate(self._processes):
            process.ask("load", self.model, trace, options.workloads, device, index)
        self._answers()

    def _time(self, workload: str) -> dict[str, Any]:
        runs = self._call("time", workload)
        steps = sum(run["steps"] for run in runs)
        if len(runs) == 1:
            return {key: runs[0][key] for key in ("mean_us", "median_us", "steps")}
        seconds = max(run["end"] for run in runs) - min(run["start"] for run in runs)
        return {"mean_us": 1e6 * seconds / steps / self.model.layers, "steps": steps}

    def _report(self, share: float, workload: str, mode: str, result: dict[str, Any]) -> None:
        result["error"] = max(self._call("error", workload))
        if all(outcome in result for outcome in OUTCOMES):
            result["missed_bytes"] = (result["fetched"] + result["cpu"]) * self.model.expert_bytes()
        cell = Cell(self._routing, self._format, share, workload)
        self._run.table.add(cell, self.who, mode, result)

    def checkpoint_bytes(self) -> int:
        return 0

    def set_up(self) -> None:
        """Runs beside other contenders' setting up."""
        raise NotImplementedError

    def calibrate(self) -> None:
        """Runs on a quiet machine, even if `measure` does not."""

    def measure(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        stop_all(self._processes)


class Expertd(Contender):
    who = "expertd"
    _writing = threading.Lock()  # Writing and loading use every core, and the disk is finite.

    def __init__(self, run: Run, routing: str, format: str, model: Model) -> None:
        super().__init__(run, routing, format, model)
        options, self._checkpoint = run.options, run.folder / self.name
        self._starts = [(share, mode) for share in options.shares for mode in options.modes]
        self._flags = [f"--reserve_tokens={PREFILL_TOKENS}", *options.daemon_flags]
        self._daemon: Daemon | None = None
        self._spawn("expertd_frontend", options.frontends, [])

    def checkpoint_bytes(self) -> int:
        return self.model.bytes()

    def set_up(self) -> None:
        run = self._run
        self._budgets = Budgets(
            f"{self.name}-probe", self.model, run.options.device, self._flags, run.folder, run.clock
        )
        self._load()
        with self._writing:
            self.model.write(self._checkpoint)
            run.table.note(f"{self.name}: the checkpoint is written")
            self._start(0)
        self._connect()

    def _start(self, index: int) -> None:
        run, (share, mode) = self._run, self._starts[index]
        flags = [f"--devices={run.options.device},cpu", f"--model={self._checkpoint}"]
        flags += [f"--stream_tokens={STREAM_TOKENS[mode]}", *METRICS_FLAGS]
        flags += [f"--budget_mib={self._budgets.mib(self.model.slots(share))}", *self._flags]
        self._daemon = Daemon(f"{self.name}-daemon{index}", flags, {}, run.folder, run.clock)
        self._daemon.start()
        try:
            self._daemon.wait_until_ready()
        finally:
            if index == len(self._starts) - 1:
                shutil.rmtree(self._checkpoint)
        if not (cache := logged_cache(self._daemon)):
            raise Failure(f"the daemon has no expert cache:\n{self._daemon.log()[-1000:]}")
        self._slots = cache.slots
        run.table.note(f"{self.name}: {cache.slots} of {cache.experts} experts have slots")
        if cache.slots > self.model.slots(share):
            run.table.fail(self.name, f"{cache.slots} slots are more than {share:g}%")

    def _connect(self) -> None:
        assert self._daemon
        self._call("connect", self._daemon.address)

    def measure(self) -> None:
        table, self._timing = self._run.table, True
        for index, (share, mode) in enumerate(self._starts):
            with table.attempt(f"{self.name} {share:g}% {mode}"):
                if index:
                    self._call("disconnect")
                    stop_all([self._daemon])
                    self._start(index)
                    self._connect()
                for workload in self._run.options.workloads:
                    with table.attempt(f"{self.name} {share:g}% {mode} {workload}"):
                        self._report(share, workload, mode, self._measure(workload))
        self._call("disconnect")  # The daemon then has no mailbox to watch.

    def _measure(self, workload: str) -> dict[str, Any]:
        assert self._daemon
        self._call("prepare", workload)
        self._call("warm", workload)
        before = self._daemon.cache_metrics()
        result = self._time(workload)
        after, calls = self._daemon.cache_metrics(), result["steps"] * self.model.layers
        if any(outcome in after for outcome in OUTCOMES):
            counters = {name: name for name in OUTCOMES} | {"copies": "copies_total"}
            for key, name in counters.items():
                result[key] = (after.get(name, 0) - before.get(name, 0)) / calls
        result |= {name: after[name] for name in ("fetch_seconds", "cpu_seconds") if name in after}
        host = resident_bytes(self._daemon.child.process.pid) / self.model.bytes()
        return result | {"slots": self._slots, "host_memory": host}

    def stop(self) -> None:
        stop_all(self._processes + [self._daemon] * bool(self._daemon))
        shutil.rmtree(self._checkpoint, ignore_errors=True)


class FreeToken(Contender):
    who = "FreeToken"
    _fetched_shares: dict[str, float] = {}  # noqa: RUF012 - By format, for all instances.

    def __init__(self, run: Run, routing: str, format: str, model: Model) -> None:
        own = model._replace(format="bf16" if format == "bf16" else "nvfp4")
        super().__init__(run, routing, format, own)
        self._spawn("freetoken_layers", 1, freetoken_paths())

    def set_up(self) -> None:
        self._load()
        self._host_memory = self._call("fill_banks")[0] / self.model.bytes()
        self._run.table.note(f"{self.name}: the experts are loaded")
        self._make_cache(self._run.options.shares[0])

    def _make_cache(self, share: float) -> None:
        (self._slots,) = self._call("make_cache", self.model.slots(share))
        self._call("compile")

    def calibrate(self) -> None:
        format = self.model.format
        if format not in self._fetched_shares and "hybrid" in self._run.options.peer_modes:
            (share,) = self._call("calibrate")
            self._fetched_shares[format] = share
            self._run.table.note(f"{self.name}: hybrid mode fetches {share:.0%} of the misses")

    def measure(self) -> None:
        options, table, self._timing = self._run.options, self._run.table, True
        for index, share in enumerate(options.shares):
            if index:
                self._make_cache(share)
            for mode, workloads in self._plans():
                with table.attempt(f"{self.name} {share:g}% {mode}"):
                    self._measure(share, mode, workloads)
        self._call("release")

    def _plans(self) -> Iterator[tuple[str, list[str]]]:
        """Prefills come last, when decoding has filled the cache."""
        options = self._run.options
        if decoding := [name for name in options.workloads if name != PREFILL]:
            yield from ((mode, decoding) for mode in options.peer_modes if mode != "reuse")
        if PREFILL in options.workloads:
            yield from (
                (mode, [PREFILL]) for mode in ("reuse", "fetch") if mode in options.peer_modes
            )

    def _measure(self, share: float, mode: str, workloads: list[str]) -> None:
        if mode == "hybrid" and self.model.format not in self._fetched_shares:
            raise Failure("it is not calibrated")
        self._call("set_mode", mode, self._fetched_shares.get(self.model.format, 0.0))
        for workload in workloads:
            self._call("prepare", workload)
        if PREFILL not in workloads:
            (counts,) = self._call("count_misses")
            self._call("empty_cache")
        for workload in workloads:
            with self._run.table.attempt(f"{self.name} {share:g}% {mode} {workload}"):
                self._call("warm", workload)
                result = self._time(workload)
                if workload == PREFILL:
                    result |= self._call("count_prefill_misses")[0]
                else:
                    result |= counts[workload]
                facts = {"slots": self._slots, "host_memory": self._host_memory}
                self._report(share, workload, mode, result | facts)
