"""Prints and saves each result as soon as it is known, and compares the contenders at the end."""

import contextlib
import json
import statistics
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from engines.processes import OUTCOMES, Clock, Failure
from offloading.routing import PREFILL

# FreeToken's CPU kernels may quantise activations, so only a result that is far off is refused.
_ERROR_BOUNDS = {"expertd": 1e-2, "FreeToken": 1e-1}
_LEAST_GAIN, _LEAST_PREFILL_GAIN, _NEAR_FLOOR = 1.1, 1.3, 1.15

Result = dict[str, Any]


class Cell(NamedTuple):
    routing: str
    format: str
    share: float
    workload: str

    def __str__(self) -> str:
        return f"{self.routing:10}{self.format:6}{self.share:3g}% {self.workload:12}"


def _number(result: Result, key: str, spec: str, unit: float = 1) -> str:
    text = format(result[key] / unit, spec) if key in result else "-"
    return text.rjust(int(spec.partition(".")[0] or 0))


def _verdict(workload: str, ours: Result, theirs: Result) -> str:
    gain = theirs["mean_us"] / ours["mean_us"]
    least = _LEAST_PREFILL_GAIN if workload == PREFILL else _LEAST_GAIN
    if gain >= least:
        return f"meets {least}"
    if workload != PREFILL and "floor_us" in ours:
        no_more_misses = ours["fetched"] + ours["cpu"] <= theirs["fetched"] + theirs["cpu"]
        if no_more_misses and ours["mean_us"] <= _NEAR_FLOOR * ours["floor_us"]:
            return "at its floor"
    return f"MISSES {least}"


class Table:
    def __init__(self, path: Path, clock: Clock, facts: dict[str, Any]) -> None:
        self._path, self._clock, self._facts = path, clock, facts
        self._ours: dict[tuple[str, Cell], Result] = {}  # By mode too.
        self._theirs: dict[Cell, Result] = {}  # Of the fastest mode.
        self.bandwidth: float | None = None
        """The bytes a second that the host reads, as last measured."""
        self.failures = 0

    def note(self, text: str) -> None:
        print(f"{self._clock.elapsed():4.0f} s  {text}\n", end="", flush=True)

    def _save(self, record: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(record | self._facts) + "\n")

    def fail(self, what: str, why: str) -> None:
        self.failures += 1
        self.note(f"FAILED {what}: {why}")
        self._save({"failed": what, "why": why})

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Goes on after a failure, unless the time is up."""
        if not self._clock.left():
            raise TimeoutError
        try:
            yield
        except Failure as failure:
            self.fail(what, str(failure))
        except Exception as error:
            if isinstance(error, TimeoutError) and not self._clock.left():
                raise
            self.fail(what, traceback.format_exc(-3))

    def add(self, cell: Cell, who: str, mode: str, result: Result) -> None:
        if self.bandwidth and "missed_bytes" in result:
            result["floor_us"] = 1e6 * result["missed_bytes"] / self.bandwidth
        result = {"who": who, "mode": mode, "bandwidth": self.bandwidth} | result
        self._save(cell._asdict() | result)
        counts = "/".join(_number(result, outcome, ".1f") for outcome in OUTCOMES)
        self.note(
            f"{cell}{who:10}{mode:7}{result['mean_us']:6.0f} us, floor "
            f"{_number(result, 'floor_us', '.0f')}, hit/fetched/cpu {counts}, "
            f"error {result['error']:.4f}"
        )
        if not result["error"] <= _ERROR_BOUNDS[who]:
            self.fail(f"{who} {mode}", f"its error is above {_ERROR_BOUNDS[who]}")
        elif who == "expertd":
            self._ours[mode, cell] = result
        elif result["mean_us"] < self._theirs.get(cell, {}).get("mean_us", float("inf")):
            self._theirs[cell] = result

    def finish(self) -> None:
        print("\nMean us and MB missed a layer, and host memory over the experts' size.")
        print(f"{'':39}{'expertd':>30}{'FreeToken':>29}")
        ours_head, theirs_head = "     us  floor     MB    memory", "     us     MB memory   mode"
        print(f"{'':39}{ours_head}{theirs_head}   gain")
        gains: dict[tuple[str, float, str], list[float]] = {}
        for (mode, cell), ours in self._ours.items():
            theirs = self._theirs.get(cell, {})
            line = f"{cell}{mode:6}{ours['mean_us']:7.0f}{_number(ours, 'floor_us', '7.0f')}"
            line += _number(ours, "missed_bytes", "7.1f", 1e6) + f"{ours['host_memory']:10.3f}"
            line += _number(theirs, "mean_us", "7.0f") + _number(
                theirs, "missed_bytes", "7.1f", 1e6
            )
            line += _number(theirs, "host_memory", "7.3f") + theirs.get("mode", "-").rjust(7)
            if theirs:
                gain = theirs["mean_us"] / ours["mean_us"]
                kind = "prefill" if cell.workload == PREFILL else "decode"
                gains.setdefault((kind, cell.share, mode), []).append(gain)
                line += f"{gain:7.2f}  {_verdict(cell.workload, ours, theirs)}"
            print(line)
        for (kind, share, mode), each in gains.items():
            mean = statistics.geometric_mean(each)
            print(f"{kind}, {share:g}%, {mode}: geometric mean of {len(each)} gains {mean:.2f}")
            self._save({"kind": kind, "share": share, "mode": mode, "mean_gain": mean})
        self.note(f"{self.failures} failures. The results and logs are in {self._path.parent}")
