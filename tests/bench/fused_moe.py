"""Times the CUDA module's FusedMoe beside vLLM's Triton kernel, DeepGEMM, torch and the floor.

docs/performance.md gives the method.
"""

import argparse
import ctypes as c
import functools
import math
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from experts import FORMATS, OAI_ALPHA, OAI_LIMIT, OP_FUSED_MOE, Args, Experts, Segment
from gpu import vllm_kernels
from gpu.ceilings import ceilings
from harness import DEFAULT_MODULE_DIR, Device, summary, time_in_graph, view
from moe import report
from moe.cases import CASES, SHAPES, Call, Cell, cells
from moe.peers import Matrices, all_peers

COPIES = 4
MOST_PEER_TOKENS = 16384  # The peers are not cut into batches here.


def arguments(device, call, handle):
    segment = Segment(
        x=view(call.x),
        topk_weights=view(call.scores),
        topk_ids=view(call.ids),
        out=view(call.out),
        status=device.status,
    )
    segments = c.pointer(c.pointer(segment))
    return Args(experts=handle, segments=segments, segment_count=1, global_experts=call.experts)


def through_fp8(values):
    groups = values.bfloat16().float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)


@functools.lru_cache(maxsize=2)
def expected(call, weights, quantised, oai):
    rounded = through_fp8 if quantised else torch.Tensor.float
    out = torch.zeros_like(call.x, dtype=torch.float32)
    for expert in call.ids.unique().tolist():
        token, pick = torch.where(call.ids == expert)
        sums = rounded(call.x[token]) @ weights.w13[expert].T
        if oai:
            gate, up = (sums + weights.b13[expert]).clamp(max=OAI_LIMIT).chunk(2, -1)
            h = gate * (OAI_ALPHA * gate).sigmoid() * (up.clamp(min=-OAI_LIMIT) + 1)
        else:
            gate, up = sums.chunk(2, -1)
            h = torch.nn.functional.silu(gate) * up
        y = rounded(h) @ weights.w2[expert].T + (weights.b2[expert] if oai else 0)
        out.index_add_(0, token, y * call.scores[token, pick, None])
    return out


def measure(name, runs, last_call, weights, quantised):
    """Microseconds a run, once the last one's result has been checked."""
    runs[-1]()
    first = last_call.out.clone()
    last_call.out.fill_(math.nan)
    torch.cuda.synchronize()
    time.sleep(0.2)  # So that no contender starts on a card that the last one heated.
    micros = time_in_graph(runs, replays=7)
    if not torch.equal(first, last_call.out):
        raise SystemExit(f"{name} gave different bits in two runs")
    ours = name.startswith("cuda.")
    right = expected(last_call, weights, quantised, weights.oai and ours)
    wrong = last_call.out - right
    worst, pooled = (wrong.norm(dim=1) / right.norm(dim=1)).max(), wrong.norm() / right.norm()
    # In FP8, one rounding of h that goes the other way moves a whole group. The peers round gate
    # and up before the activation, which turns many more of those roundings.
    if not (worst < 0.1 and pooled < (2e-2 if ours else 4e-2) if quantised else worst < 1e-2):
        raise SystemExit(f"{name} is off by {pooled:.3g}, and by {worst:.3g} in one token")
    return micros


def peer_copies(weights, format_name):
    if format_name == "fp8":
        return [Matrices(*(part.clone() for part in weights.fp8)) for _ in range(COPIES)]
    return [Matrices(weights.w13.bfloat16(), weights.w2.bfloat16()) for _ in range(COPIES)]


def cells_of(case, options):
    return list(map(Cell, options.tokens)) if options.tokens else CASES.get(case, cells())


def peers_for(device, options, cell):
    peers = all_peers(device, options.vllm) if cell.tokens <= MOST_PEER_TOKENS else ()
    return [peer for peer in peers if peer.name in options.peers]


def run_case(device, case, options):
    shape_name, format_name = case.split(":")
    weights = Experts(device, SHAPES[shape_name], format_name, COPIES, "oss" in shape_name)
    copies = peer_copies(weights, format_name)
    for cell in cells_of(case, options):
        count = COPIES * (8 if cell.tokens <= 16 else 1)
        calls = [Call(SHAPES[shape_name], cell) for _ in range(count)]
        peers = {}
        for peer in peers_for(device, options, cell):
            variants = [
                [functools.partial(run, call, copies[i % COPIES]) for i, call in enumerate(calls)]
                for run in peer.variants(calls[0], format_name)
            ]
            if len(variants) > 1:
                variants.sort(key=lambda runs: time_in_graph(runs[: 2 * COPIES], replays=3))
            if variants:
                fp8 = format_name == "fp8"
                peers[peer.name] = measure(peer.name, variants[0], calls[-1], weights, fp8)

        args = [
            arguments(device, call, weights.handles[i % COPIES]) for i, call in enumerate(calls)
        ]
        kernels = list(device.kernels(OP_FUSED_MOE, args[0]).items())
        for name, kernel in kernels if options.all_kernels else kernels[:1]:
            scratch = device.scratch(kernel, args[0])
            runs = [functools.partial(device.launch, kernel, each, scratch) for each in args]
            yield {
                "case": case,
                "routing": cell.routing,
                "tokens": cell.tokens,
                "kernel": name,
                "expertd": measure(name, runs, calls[-1], weights, kernel.quantises_activations),
                "floor": sum(call.floor(format_name) for call in calls) / count,
                "peers": peers,
                "scratch_bytes": len(scratch),
            }
    expected.cache_clear()
    weights.release()


@functools.cache
def open_device(module_dir):
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    return Device("cuda", module_dir)


def compile_peers(options, case, cell):
    """Fills the peers' caches on disk, by running them on weights that hold anything."""
    device = open_device(options.module_dir)
    shape_name, format_name = case.split(":")
    hidden, width, experts, _ = SHAPES[shape_name]
    shapes = [(experts, 2 * width, hidden), (experts, hidden, width)]
    dtype = torch.float8_e4m3fn if format_name == "fp8" else torch.bfloat16
    parts = [torch.empty(shape, dtype=dtype) for shape in shapes]
    if format_name == "fp8":
        parts += [torch.empty(e, rows // 128, columns // 128) for e, rows, columns in shapes]
    call = Call(SHAPES[shape_name], cell)
    for peer in peers_for(device, options, cell):
        for run in peer.variants(call, format_name) if peer.name != "torch" else ():
            run(call, Matrices(*parts))
    del parts
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def main(arguments=None):
    """Returns the lines that sum it up."""
    parser = argparse.ArgumentParser(description=__doc__)
    cases = [
        f"{shape}:{name}"
        for shape, (hidden, width, _, _) in SHAPES.items()
        for name, (_, _, group, _) in FORMATS.items()
        if not group or hidden % group == width % group == 0
    ]
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(CASES))
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=report.PEERS,
        default=report.PEERS,
        help="those that can run here; DeepGEMM needs the torch that vLLM's package was built for",
    )
    parser.add_argument("--all-kernels", action="store_true", help="not only the daemon's choice")
    parser.add_argument("--module-dir", default=DEFAULT_MODULE_DIR)
    vllm_kernels.add_option(parser)
    parser.add_argument("--out", type=Path, default=DEFAULT_MODULE_DIR.parents[1] / "bench")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        return ["FusedMoe: skipped, as torch sees no CUDA device"]
    if set(options.peers) - {"torch"}:
        options.vllm = vllm_kernels.find(options.vllm)

    work = [
        (case, cell)
        for case in options.cases
        for cell in cells_of(case, options)
        if case.endswith(("bf16", "fp8")) and cell.tokens <= MOST_PEER_TOKENS
    ]
    workers = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // (6 << 30))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(compile_peers, options, *each) for each in work]:
            job.result()

    device = open_device(options.module_dir)
    title = f"FusedMoe, {torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(f"{title}; microseconds, and scratch in MiB. torch always has bf16 weights and SiLU.")
    print(ceilings())
    print(report.HEADING)
    rows = []
    for case in options.cases:
        for row in run_case(device, case, options):
            print(report.line(row), flush=True)
            rows.append(row)
        torch.cuda.empty_cache()
    report.save(options.out, title, rows)
    print(f"The JSON and the plot are in {options.out}")
    gains = [] if options.all_kernels else report.gains(rows)
    return (
        [summary(f"FusedMoe over the fastest of {', '.join(options.peers)}", gains)]
        if gains
        else []
    )


if __name__ == "__main__":
    print(*main(), sep="\n")
