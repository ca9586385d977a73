"""MoE layers whose experts do not fit the GPU: expertd's expert cache beside FreeToken's.

Contenders that fit in host memory together set up together, and are timed one by one. Each result
is printed as soon as it is known. The exit status is 1 if a process or a check failed.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from cpu.ceilings import Bandwidth
from engines.processes import ROOT, Clock, host_free_bytes, save_logs
from offloading.contenders import STREAM_TOKENS, Contender, Expertd, FreeToken, Run
from offloading.model import Model
from offloading.routing import WORKLOADS, generated_trace, read_trace
from offloading.table import Table
from random_model import QWEN3_30B

from expertd.serve._children import Guarded

PROCESS_BYTES = 2 << 30  # Of host memory, besides the experts.
PEER_MODES = ("fetch", "hybrid", "reuse")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--routings", nargs="+", choices=("generated", "trace"), help="by default all there are")
    add("--trace", type=Path, help='a line for each of 300 tokens: {"layers": [[ID, ...], ...]}')
    add("--trace-experts", type=int, default=256, help="E of the traced model")
    add("--formats", nargs="+", choices=("bf16", "int4", "nvfp4"), default=["bf16", "int4"])
    add("--shares", type=float, nargs="+", default=[25], help="percent of the experts on the GPU")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--modes", nargs="+", choices=STREAM_TOKENS, default=["auto"], help="who takes the misses")
    add("--peer-modes", nargs="+", choices=PEER_MODES, default=PEER_MODES, help="FreeToken's")
    add("--no-peer", action="store_true", help="leave FreeToken out")
    add("--no-expertd", action="store_true")
    add("--frontends", type=int, default=1, help="processes on expertd's cache; their summed rate")
    add("--busy", type=int, default=0, help="processes that spin while the contenders are timed")
    add("--layers", type=int, default=16)
    add("--shape", type=int, nargs=4, default=QWEN3_30B, help="H I E K")
    add("--device", default="cuda:0", help="on any but CUDA, calls are served and there is no peer")
    add("--daemon-flags", type=shlex.split, default=[], metavar="'FLAGS'")
    add("--seconds", type=float, default=1200, help="after which nothing more is measured")
    add("--out", type=Path, default=ROOT / "build/bench")
    options = parser.parse_args()
    options.workloads = [name for name in WORKLOADS if name in options.workloads]
    options.routings = options.routings or ["generated", "trace"][: 1 + bool(options.trace)]
    options.no_peer |= not options.device.startswith("cuda")
    if not all(0 < share < 100 for share in options.shares):
        parser.error("each of --shares must be above 0 and below 100")
    if min(options.layers, options.frontends) < 1:
        parser.error("--layers and --frontends must be at least 1")
    _, _, experts, top_k = options.shape
    options.traces = {}  # By routing, each with its number of experts.
    if "generated" in options.routings:
        options.traces["generated"] = generated_trace(options.layers, experts, top_k), experts
    if "trace" in options.routings:
        if not options.trace:
            parser.error("the routing `trace` needs --trace")
        try:
            trace = read_trace(options.trace, options.layers, options.trace_experts, top_k)
        except (OSError, KeyError, TypeError, ValueError) as error:
            parser.error(f"--trace {options.trace}: {error!r}")
        options.traces["trace"] = trace, options.trace_experts
    return options


def plan_turns(contenders: list[Contender], run: Run) -> list[list[Contender]]:
    """Lists of contenders that fit together. A checkpoint takes memory too, while it exists."""
    options, memory, disk = run.options, host_free_bytes(), shutil.disk_usage(run.folder).free
    kept = len(options.shares) * len(options.modes) > 1  # Or else there is one at a time.

    def fit(turn: list[Contender]) -> bool:
        checkpoints = (sum if kept else max)(each.checkpoint_bytes() for each in turn)
        experts = sum(each.model.bytes() for each in turn)
        host = experts + checkpoints + PROCESS_BYTES * len(turn)
        gpu = experts * max(options.shares) / 100 + PROCESS_BYTES * len(turn)
        return host < 0.92 * memory and checkpoints < 0.9 * disk and gpu < 0.9 * card

    on_gpu = options.device.startswith("cuda")
    card = torch.cuda.get_device_properties(0).total_memory if on_gpu else float("inf")
    turns: list[list[Contender]] = []
    for contender in contenders:
        if turns and fit([*turns[-1], contender]):
            turns[-1].append(contender)
        else:
            turns.append([contender])
    return turns


def take_turn(turn: list[Contender], run: Run, bandwidth: Bandwidth | None) -> Bandwidth | None:
    table, ready = run.table, []

    def set_up(contender: Contender) -> None:
        with table.attempt(f"setting {contender.name} up"):
            contender.set_up()
            table.note(f"{contender.name} is ready")
            ready.append(contender)
        if contender not in ready:
            contender.stop()

    with ThreadPoolExecutor(len(turn)) as threads:
        list(threads.map(set_up, turn))
    with table.attempt("measuring the host's bandwidth"):
        bandwidth = bandwidth or Bandwidth(len(os.sched_getaffinity(0)))
        table.bandwidth = max(bandwidth.measure() for _ in range(5))
        table.note(f"the host reads {table.bandwidth / 1e9:.0f} GB/s")
    # expertd first: its results are of use even if the time runs out.
    for contender in sorted(filter(ready.__contains__, turn), key=lambda c: c.who != "expertd"):
        with table.attempt(f"calibrating {contender.name}"):
            contender.calibrate()
        with table.attempt(contender.name), contextlib.ExitStack() as spinners:
            for _ in range(run.options.busy):
                spinners.callback(Guarded(["sh", "-c", "while :; do :; done"], {}, grace=1).stop)
            contender.measure()
    return bandwidth


def stop(contenders: list[Contender]) -> None:
    with ThreadPoolExecutor(max(1, len(contenders))) as threads:
        list(threads.map(lambda contender: contender.stop(), contenders))


def measure(run: Run) -> None:
    options, contenders = run.options, []
    hidden, intermediate, _, top_k = options.shape
    kinds = [Expertd] * (not options.no_expertd) + [FreeToken] * (not options.no_peer)
    cases = []
    for routing, (trace, experts) in options.traces.items():
        np.save(run.folder / f"{routing}.npy", trace)
        for format in options.formats:
            model = Model(format, options.layers, experts, hidden, intermediate, top_k)
            cases.append((routing, format, model))
    try:
        for case in sorted(cases, key=lambda case: case[2].bytes()):
            contenders += [kind(run, *case) for kind in kinds]
        bandwidth = None
        for turn in plan_turns(contenders, run):
            run.table.note(f"setting up {', '.join(contender.name for contender in turn)}")
            bandwidth = take_turn(turn, run, bandwidth)
            stop(turn)
    finally:
        stop(contenders)


def main() -> int:
    options = parse_options()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        print("Offload: skipped, as there is no GPU.")
        return 0
    os.environ.pop("CUDA_MPS_PIPE_DIRECTORY", None)
    options.out.mkdir(parents=True, exist_ok=True)
    clock = Clock(options.seconds)
    signal.signal(signal.SIGTERM, lambda *_: clock.expire())  # The results so far are compared.
    names = "layers", "busy", "frontends", "daemon_flags"
    table = Table(options.out / "offload.jsonl", clock, {n: getattr(options, n) for n in names})
    with tempfile.TemporaryDirectory(prefix="offload-") as folder:
        try:
            measure(Run(options, Path(folder), clock, table))
        except TimeoutError:
            table.fail("measuring everything", "the time is up")
        finally:
            save_logs(Path(folder), options.out / "offload.log")
            table.finish()
    return 1 if table.failures else 0


if __name__ == "__main__":
    sys.exit(main())
