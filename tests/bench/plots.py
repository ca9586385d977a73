"""Draws the manual's plots from the results of `./dev bench serving` and `offload`.

The measurements behind the manual are kept in results/, in those benchmarks' own formats. After a
new run, replace them with its serving.json or offload.jsonl, and run this again.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_HERE = Path(__file__).parent
_WORKLOADS = {"1": "1 stream", "8": "8 streams", "8-unrelated": "8 unrelated", "prefill": "prefill"}


class Bar(NamedTuple):
    label: str
    gain: float
    detail: str


def _draw(axes: Axes, title: str, peer: str, bars: Sequence[Bar], limit: float) -> None:
    drawn = axes.barh(range(len(bars)), [bar.gain for bar in bars], 0.7, color="#2a6fb0")
    axes.bar_label(drawn, [f"{bar.gain:.2f}x  {bar.detail}" for bar in bars], padding=4, size=9)
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
    axes.axvline(1, color="#e08a1e")
    axes.set(xlim=(0, limit), xlabel=f"Speed over {peer}, which is the line at 1")
    axes.set_title(title, loc="left", size=11, weight="bold")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def _serving_bar(value: dict[str, Any], ours: str, theirs: str) -> Bar:
    mine, peer, size = value[ours], value[theirs], value["size"]
    if value["measure"].endswith("decode"):
        label, gain, unit = f"decode, batch {size}", mine / peer, "tokens/s"
    else:
        label, gain, unit = f"prefill, {size} tokens", peer / mine, "ms"
    format = value["format"].replace("fp8", "FP8")
    return Bar(f"{format} {label}", gain, f"({mine:,.0f} against {peer:,.0f} {unit})")


def _serving(results: Path) -> Figure:
    runs = [json.loads(path.read_text()) for path in sorted(results.glob("serving*.json"))]
    values = [value for run in runs for value in run["values"]]
    cached = [_serving_bar(v, "cached", "offloaded") for v in values if "offloaded" in v]
    whole = [
        _serving_bar(value, "plugin", "stock")
        for value in values
        if (value["measure"], value["size"]) in (("decode", 1), ("decode", 128), ("prefill", 8192))
    ]
    figure = Figure(figsize=(9, 5), layout="constrained")
    top, bottom = figure.subplots(2, height_ratios=(len(cached), len(whole)))
    limit = 1.7 * max(bar.gain for bar in cached + whole)
    _draw(top, "A quarter of the experts on the GPU", "vLLM's --cpu-offload-gb", cached, limit)
    _draw(bottom, "All the experts on the GPU", "stock vLLM", whole, limit)
    setups = " or ".join(sorted({f"vLLM {run['vLLM']} on an {run['device']}" for run in runs}))
    figure.suptitle(f"{setups}, with expertd. Qwen3-30B's shape, random weights", size=10)
    return figure


def _offload(results: Path) -> Figure:
    # Microseconds a layer with a quarter cached: expertd's default, and FreeToken's best mode.
    ours: dict[tuple[str, str, str], float] = {}
    theirs: dict[tuple[str, str, str], float] = {}
    for line in (results / "offload.jsonl").read_text().splitlines():
        row = json.loads(line)
        if "mean_us" not in row or row["share"] != 25:
            continue
        cell = row["routing"], row["format"], row["workload"]
        if row["who"] == "FreeToken":
            theirs[cell] = min(row["mean_us"], theirs.get(cell, row["mean_us"]))
        elif row["mode"] == "auto":
            ours[cell] = row["mean_us"]
    figure = Figure(figsize=(9, 6), layout="constrained")
    titles = {"generated": "Generated routing", "trace": "Kimi-Linear's routing"}
    limit = 1.7 * max(theirs[cell] / ours[cell] for cell in theirs)
    for axes, (routing, title) in zip(figure.subplots(2), titles.items(), strict=True):
        bars = [
            Bar(
                f"{cell[1].replace('nvfp4', 'NVFP4')}, {_WORKLOADS[cell[2]]}",
                theirs[cell] / ours[cell],
                f"({ours[cell]:,.0f} against {theirs[cell]:,.0f} µs a layer)",
            )
            for cell in ours
            if cell[0] == routing and cell in theirs
        ]
        _draw(axes, title, "FreeToken's best mode", bars, limit)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_HERE / "results")
    parser.add_argument("--out", type=Path, default=_HERE.parents[1] / "docs/plots")
    options = parser.parse_args()
    # With these, the same results give the same file, and its text stays text.
    matplotlib.rcParams.update({"svg.hashsalt": "expertd", "svg.fonttype": "none"})
    for name, plot in ("serving", _serving), ("offload", _offload):
        plot(options.results).savefig(options.out / f"{name}.svg", metadata={"Date": None})
    print(f"The plots are in {options.out}")


if __name__ == "__main__":
    main()
