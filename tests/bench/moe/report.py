"""FusedMoe's results as a table, JSON and a plot."""

import json
import math

from harness import summary
from matplotlib.figure import Figure

OURS = "expertd"
PEERS = ("triton", "deepgemm", "humming", "torch")
HEADING = (
    f"{'case':28}{'routing':9}{'tokens':>6}{OURS:>9}{'floor':>9}{'read':>5}{'gain':>6}"
    f"{'scratch':>8}  kernel; the others' times, and errors of over 1%"
)


def short_name(kernel):
    return kernel.removeprefix("cuda.fused_moe.")


def gain(row):
    """Over the fastest peer, all of which have the same precision."""
    return min(row["peers"].values()) / row["own"][OURS]


def line(row):
    ours, errors = row["own"][OURS], row["errors"]

    def error(who):
        return f" ({errors[who]:.1%})" if errors[who] > 0.01 else ""

    others = {**row["peers"], **row["own"]}
    return (
        f"{row['case']:28}{row['routing']:9}{row['tokens']:6}{ours:9.1f}{row['floor']:9.1f}"
        + f"{row['reading'] / ours:5.0%}"
        + (f"{gain(row):6.2f}" if row["peers"] else " " * 6)
        + f"{row['scratch_bytes'] / 2**20:8.0f}  {short_name(row['kernel'])}{error(OURS)}"
        + "".join(f"; {who} {time:.1f}{error(who)}" for who, time in others.items() if who != OURS)
    )


def summaries(rows):
    """A line for each precision in which a peer has run."""
    by_precision = {}
    for row in filter(lambda row: row["peers"], rows):
        by_precision.setdefault(row["case"].partition(":")[2], []).append(row)
    return [
        summary(f"FusedMoe in {precision} over the fastest peer", list(map(gain, cells)))
        + ", the least in {case} at {tokens} tokens".format(**min(cells, key=gain))
        for precision, cells in by_precision.items()
    ]


def _plot(title, rows):
    panels = {}
    for row in rows:
        panels.setdefault(f"{row['case']}, {row['routing']}", []).append(row)
    figure = Figure(figsize=(16, 3.2 * math.ceil(len(panels) / 4)), layout="constrained")
    figure.suptitle(title)
    for index, (name, cells) in enumerate(panels.items()):
        axes = figure.add_subplot(math.ceil(len(panels) / 4), 4, index + 1)
        axes.set(title=name, xscale="log", xlabel="tokens", ylabel="time over floor")
        axes.axhline(1, color="grey", linewidth=0.8)
        times = [{OURS: cell["own"][OURS], **cell["peers"]} for cell in cells]
        for colour, who in enumerate((OURS, *PEERS)):
            points = [
                (cell["tokens"], time[who] / cell["floor"])
                for cell, time in zip(cells, times, strict=True)
                if who in time
            ]
            if points:
                axes.plot(*zip(*points, strict=True), "o-", color=f"C{colour}", label=who)
        axes.legend()
    return figure


def save(folder, title, rows):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "fused_moe.json").write_text(json.dumps({"title": title, "rows": rows}, indent=1))
    _plot(title, rows).savefig(folder / "fused_moe.png")
