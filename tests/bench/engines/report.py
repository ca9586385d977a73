"""Prints each comparison as soon as both of its sides are known, and saves and plots them all."""

import contextlib
import json
import math
from dataclasses import dataclass, field

from engines.processes import Failure

import expertd


@dataclass(frozen=True)
class Comparison:
    measure: str
    unit: str
    ours: str
    theirs: str
    targets: dict = field(default_factory=dict)
    """The least gain that is wanted, by size; None stands for every size."""

    def gain(self, ours, theirs):
        """Above 1 is better."""
        if self.unit != "tokens/s":
            ours, theirs = theirs, ours
        return ours / theirs if theirs else math.inf


COMPARISONS = (
    Comparison("decode", "tokens/s", "plugin", "stock", {1: 1.10, 16: 1.05, 128: 1.02}),
    Comparison("prefill", "ms", "plugin", "stock", {128: 1, 512: 1, 2048: 1.12, 8192: 1.12}),
    Comparison("decode, GPU", "ms", "plugin", "stock"),
    Comparison("prefill, GPU", "ms", "plugin", "stock"),
    Comparison("offload decode", "tokens/s", "cached", "offloaded", {None: 3}),
    Comparison("offload prefill", "ms", "cached", "offloaded"),
    Comparison("distance", "from stock", "plugin", "eager", {None: 1 / 1.25}),
    Comparison("replicas", "tokens/s", "merged", "stock", {"2x16": 0.85, "3x16": 0.85}),
    Comparison("replicas", "tokens/s", "merged", "unmerged", {None: 0.98}),
)
_BAR_LABEL = {"textcoords": "offset points", "ha": "center", "color": "white", "fontsize": 8}


class Report:
    def __init__(self, folder, clock, facts):
        self._folder, self._clock, self.facts = folder, clock, facts
        self._values, self._rows, self._checks = {}, [], []
        self.kernels, self.timelines, self.failures = {}, {}, []
        self.in_turns = False
        folder.mkdir(parents=True, exist_ok=True)

    def note(self, text, keep=False):
        print(f"{self._clock.elapsed():5.0f} s  {text}", flush=True)
        if keep:
            self._checks.append(text)
            self._save()

    def check(self, passed, text):
        self.note(f"{text}: {'ok' if passed else 'FAILED'}", keep=True)
        if not passed:
            self.failures.append(text)

    @contextlib.contextmanager
    def attempt(self, what):
        """Goes on after a failure, unless the time is up."""
        if not self._clock.left():
            raise TimeoutError
        try:
            yield
        except (Failure, expertd.Error) as failure:
            self.failures.append(f"{what}: {failure}")
            self.note(f"FAILED {what}: {failure}")

    def add(self, measure, format, size, who, value):
        values = self._values.setdefault((measure, format, size), {})
        values[who] = value
        label = f"{format:5}{measure:15}{size:>13}"
        complete = [
            comparison
            for comparison in COMPARISONS
            if comparison.measure == measure
            and who in (comparison.ours, comparison.theirs)
            and {comparison.ours, comparison.theirs} <= values.keys()
        ]
        if self.in_turns and not complete:
            self.note(f"{label}  {who} {value:.5g}")
        for comparison in complete:
            ours, theirs = values[comparison.ours], values[comparison.theirs]
            gain = comparison.gain(ours, theirs)
            target = comparison.targets.get(size, comparison.targets.get(None))
            verdict = f", {'meets' if gain >= target else 'MISSES'} {target:.2f}" if target else ""
            self.note(
                f"{label}  {comparison.ours} {ours:.5g}, {comparison.theirs} {theirs:.5g} "
                f"{comparison.unit}: gain {gain:.3f}{verdict}"
            )
            self._rows.append((comparison, format, size, gain, target))
        self._save()

    def _save(self):
        values = [
            {"measure": measure, "format": format, "size": size, **values}
            for (measure, format, size), values in self._values.items()
        ]
        results = {"values": values, "checks": self._checks, "failures": self.failures}
        profiles = {"kernels_us": self.kernels, "layer_timeline_us": self.timelines}
        document = self.facts | results | profiles
        (self._folder / "serving.json").write_text(json.dumps(document, indent=1))

    def finish(self):
        self._save()
        if self._rows:
            self._plot().savefig(self._folder / "serving.png")
        self.note(f"{len(self.failures)} failures. The results and logs are in {self._folder}")

    def _plot(self):
        from matplotlib.figure import Figure

        panels = [each for each in COMPARISONS if any(row[0] is each for row in self._rows)]
        formats = list(dict.fromkeys(row[1] for row in self._rows))
        columns = min(2, len(panels))
        lines = math.ceil(len(panels) / columns)
        figure = Figure(figsize=(14, 3.2 * lines), layout="constrained")
        figure.suptitle(", ".join(f"{name}: {fact}" for name, fact in self.facts.items()))
        bars = {}
        for index, comparison in enumerate(panels):
            axes = figure.add_subplot(lines, columns, index + 1)
            title = f"{comparison.measure}: {comparison.ours} against {comparison.theirs}"
            axes.set(title=title, ylabel="gain; a dash is the target")
            axes.axhline(1, color="grey", linewidth=0.8)
            rows = [row[1:] for row in self._rows if row[0] is comparison]
            sizes = list(dict.fromkeys(size for _, size, _, _ in rows))
            width = 0.8 / len(formats)
            for format, size, gain, target in rows:
                colour = formats.index(format)
                x = sizes.index(size) + width * (colour + 0.5) - 0.4
                bars[format] = axes.bar(x, min(gain, 10), width, color=f"C{colour}")
                # At the bar's foot, where no target crosses it.
                axes.annotate(f"{gain:.2f}", (x, 0), (0, 4), **_BAR_LABEL)
                if target:
                    axes.hlines(target, x - width / 2, x + width / 2, color="black")
            axes.set_xticks(range(len(sizes)), [str(size).replace(" ", "\n") for size in sizes])
        figure.legend(bars.values(), bars.keys(), loc="outside lower center", ncols=len(bars))
        return figure
