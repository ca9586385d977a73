"""FusedMoe's results as a table, JSON and a plot."""

import json
import math

from matplotlib.figure import Figure

PEERS = ("triton", "deepgemm", "torch")
HEADING = (
    f"{'case':20}{'routing':9}{'tokens':>6}{'expertd':>9}{'floor':>9}{'over':>6}"
    + "".join(f"{name:>9}" for name in PEERS)
    + f"{'gain':>6}{'scratch':>8}  kernel"
)


def line(row):
    ours, peers = row["expertd"], [row["peers"].get(name) for name in PEERS]
    same_format = row["case"].endswith(("bf16", "fp8"))

    def time(micros):
        return f"{micros:9.1f}" if micros else " " * 9

    def gain(micros):
        return f"{micros / ours:6.2f}" if micros else " " * 6

    return (
        f"{row['case']:20}{row['routing']:9}{row['tokens']:6}{time(ours)}{time(row['floor'])}"
        + f"{ours / row['floor']:6.2f}"
        + "".join(map(time, peers))
        + gain(min(row["peers"].values(), default=None) if same_format else None)
        + f"{row['scratch_bytes'] / 2**20:8.0f}  {row['kernel']}"
    )


def gains(rows):
    """Over the fastest peer, in the cells in which one has run on the same format."""
    return [
        min(row["peers"].values()) / row["expertd"]
        for row in rows
        if row["peers"] and row["case"].endswith(("bf16", "fp8"))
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
        times = [{"expertd": cell["expertd"], **cell["peers"]} for cell in cells]
        for colour, who in enumerate(("expertd", *PEERS)):
            points = [
                (cell["tokens"], time[who] / cell["floor"])
                for cell, time in zip(cells, times, strict=True)
                if who in time
            ]
            if points:
                label = "torch, bf16" if who == "torch" else who
                axes.plot(*zip(*points, strict=True), "o-", color=f"C{colour}", label=label)
        axes.legend()
    return figure


def save(folder, title, rows):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "fused_moe.json").write_text(json.dumps({"title": title, "rows": rows}, indent=1))
    _plot(title, rows).savefig(folder / "fused_moe.png")
