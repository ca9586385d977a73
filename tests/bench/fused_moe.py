"""Times the CUDA module's FusedMoe beside vLLM's Triton kernel, DeepGEMM, Humming and torch.

docs/performance.md gives the method.
"""

import argparse
import ctypes as c
import functools
import math
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from experts import OP_FUSED_MOE, Args, Experts, Kinds, Matrices, Segment
from gpu import vllm_kernels
from gpu.ceilings import ceilings
from harness import DEFAULT_MODULE_DIR, Device, time_in_turns, view
from moe import report
from moe.cases import CASES, PRECISIONS, SHAPES, SWEPT, Call, Case, Cell, cells
from moe.checks import Checker
from moe.peers import all_peers

# Calls take turns at copies of the weights, so that none finds them in the L2 cache.
ROTATED_BYTES, MOST_COPIES = 2 << 30, 4
MOST_PEER_TOKENS = 16384  # The peers are not cut into batches here.
OTHER_BYTES = 16 << 30  # Beside the weights: tokens, scratch and references.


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


@functools.cache
def open_device(module_dir, isa=None):
    torch.set_default_device("cuda")
    return Device("cuda", module_dir, max_isa=isa)


def cells_of(case, options):
    return list(map(Cell, options.tokens)) if options.tokens else CASES.get(str(case), cells())


def peers_of(case, options):
    peers = all_peers(open_device(options.module_dir), options.vllm)
    return [peer for peer in peers if peer.name in options.peers and peer.takes(case)]


def own_kernels(case, args, options):
    """(device, kernel) by column. The first is what the daemon would take by default."""

    def allowed(device):
        kernels = device.kernels(OP_FUSED_MOE, args).values()
        return [each for each in kernels if case.fp8_activations or not each.quantises_activations]

    device = open_device(options.module_dir)
    kernels = allowed(device)
    chosen = {report.OURS: (device, kernels[0])}
    if options.batch_invariant:  # As kernels/layer/kernel_choice.h has it.
        merging = [each for each in kernels if each.merge_class]
        first = max(merging, key=lambda each: each.quantises_activations)
        chosen["invariant"] = device, first
    if options.isa:
        capped = open_device(options.module_dir, options.isa)
        chosen[options.isa] = capped, allowed(capped)[0]
    if options.all_kernels:
        chosen |= {report.short_name(each.name.decode()): (device, each) for each in kernels[1:]}
    return chosen


def fastest_variant(peer, case, calls, copies, stream):
    variants = [
        [functools.partial(run, call, copies[i % len(copies)]) for i, call in enumerate(calls)]
        for run in peer.variants(case, calls[0])
    ]
    if len(variants) < 2:
        return next(iter(variants), None)
    trials = [(runs[: math.ceil(len(runs) / 2)], stream) for runs in variants]
    times = time_in_turns(trials, replays=3 if len(calls[0].x) < 1024 else 1)
    return variants[times.index(min(times))]


def run_cell(case, cell, experts, peers, options):
    stream = open_device(options.module_dir).torch_stream
    count = 16 if cell.tokens <= 16 else max(len(experts.handles), 2 if cell.tokens <= 1024 else 1)
    calls = [Call(case.shape, cell) for _ in range(count)]
    args = [
        arguments(open_device(options.module_dir), call, experts.handles[i % len(experts.handles)])
        for i, call in enumerate(calls)
    ]
    own = own_kernels(case, args[0], options)
    checker = Checker(case, experts.kinds, calls[-1])
    contenders, errors, scratches = {}, {}, {}
    for column, (device, kernel) in own.items():
        scratches[column] = scratch = device.scratch(kernel, args[0])
        runs = [functools.partial(device.launch, kernel, each, scratch) for each in args]
        contenders[column] = runs, device.torch_stream
        errors[column] = checker.check(
            kernel.name.decode(), runs[-1], ours=True, quantises=kernel.quantises_activations
        )
    for peer, copies in peers.items() if cell.tokens <= MOST_PEER_TOKENS else ():
        if runs := fastest_variant(peer, case, calls, copies, stream):
            contenders[peer.name] = runs, stream
            errors[peer.name] = checker.check(
                peer.name, runs[-1], ours=False, quantises=case.fp8_activations
            )
    times = dict(zip(contenders, time_in_turns(list(contenders.values()), 5), strict=True))
    read = statistics.mean(call.bytes_read(case) for call in calls)
    return {
        "case": str(case),
        "routing": cell.routing,
        "tokens": cell.tokens,
        "kernel": own[report.OURS][1].name.decode(),
        "own": {column: times.pop(column) for column in own},
        "peers": times,
        "errors": errors,
        "floor": statistics.mean(call.floor(case) for call in calls),
        "bytes": read,
        "reading": ceilings().floor(read),
        "scratch_bytes": len(scratches[report.OURS]),
    }


def run_case(case, options):
    layer_bytes = case.expert_bytes * case.shape[2]
    copies = min(math.ceil(ROTATED_BYTES / layer_bytes), MOST_COPIES)
    peers = peers_of(case, options)
    if (1 + bool(peers)) * copies * layer_bytes + OTHER_BYTES > torch.cuda.mem_get_info()[0]:
        print(f"{case}: skipped, as it does not fit this card's free memory")
        return
    experts = Experts(
        open_device(options.module_dir), case.shape, case.format_name, copies, case.oai
    )
    stacks = [experts.kinds.stacked() for _ in range(copies if peers else 0)]
    prepared = {peer: [peer.prepare(case, stack) for stack in stacks] for peer in peers}
    del stacks
    for cell in cells_of(case, options):
        yield run_cell(case, cell, experts, prepared, options)
    experts.release()


def compile_peers(options, case, some_cells):
    """Fills the peers' caches on disk, by running them on experts that all lie in one place."""
    peers = [peer for peer in peers_of(case, options) if peer.name != "torch"]
    hidden, width, experts, top_k = case.shape
    one = Kinds((hidden, width, 1, top_k), case.format_name, case.oai).stacked()
    layer = Matrices(*(None if m is None else m.expand(experts, *m.shape[1:]) for m in one))
    for peer in peers:
        weights = peer.prepare(case, layer)
        for call in (Call(case.shape, cell) for cell in some_cells):
            for run in peer.variants(case, call):
                run(call, weights)
    torch.cuda.synchronize()


def compile_and_free(*job):
    compile_peers(*job)
    torch.cuda.empty_cache()


def compile_in_parallel(options):
    # Humming compiles for each size of call. The others' kernels serve many cases.
    jobs = []
    for case in filter(lambda case: peers_of(case, options), options.cases):
        wanted = [cell for cell in cells_of(case, options) if cell.tokens <= MOST_PEER_TOKENS]
        apart = case.precision not in ("bf16", "fp8") or len(options.cases) < 16
        jobs += [(case, [cell]) for cell in wanted] if apart else [(case, wanted)]
    workers = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // (10 << 30))
    with ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(compile_and_free, options, *job) for job in jobs]:
            job.result()


def parse_case(text):
    case = Case(*text.partition(":")[::2])
    if case.shape_name not in SHAPES or case.precision not in PRECISIONS:
        raise argparse.ArgumentTypeError(
            f"{text} is not SHAPE:PRECISION, of {', '.join(SHAPES)} and {', '.join(PRECISIONS)}"
        )
    if not case.has_whole_groups():
        raise argparse.ArgumentTypeError(f"{text} has a width that is not whole groups of scales")
    return case


def parse(words):
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--cases", nargs="+", type=parse_case, default=list(map(parse_case, CASES)))
    which.add_argument(
        "--sweep", nargs="+", choices=PRECISIONS, help="every model's shape, whole and a quarter"
    )
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=report.PEERS,
        default=report.PEERS,
        help="those that can run here; DeepGEMM needs the torch that vLLM's package was built for",
    )
    parser.add_argument("--batch-invariant", action="store_true", help="time that choice too")
    parser.add_argument("--isa", help="time the choice under this --cuda_isa too")
    parser.add_argument("--all-kernels", action="store_true", help="time every kernel that can run")
    parser.add_argument("--module-dir", default=DEFAULT_MODULE_DIR)
    vllm_kernels.add_option(parser)
    parser.add_argument("--out", type=Path, default=DEFAULT_MODULE_DIR.parents[1] / "bench")
    options = parser.parse_args(words)
    if options.sweep:
        swept = (Case(shape, precision) for precision in options.sweep for shape in SWEPT)
        options.cases = [case for case in swept if case.has_whole_groups()]
    return options


def main(words=None):
    """Returns the lines that sum it up."""
    options = parse(words)
    if not torch.cuda.is_available():
        return ["FusedMoe: skipped, as torch sees no CUDA device"]
    if {"triton", "deepgemm"} & set(options.peers):
        options.vllm = vllm_kernels.find(options.vllm)
    torch.manual_seed(0)
    if options.isa:  # First, as the device that is opened last sets the limit on shared memory.
        open_device(options.module_dir, options.isa)
    open_device(options.module_dir)
    compile_in_parallel(options)

    title = f"FusedMoe, {torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(f"{title}; microseconds, and scratch in MiB.")
    print(ceilings())
    print(report.HEADING)
    rows = []
    for case in options.cases:
        for row in run_case(case, options):
            print(report.line(row), flush=True)
            rows.append(row)
        torch.cuda.empty_cache()
    report.save(options.out, title, rows)
    print(f"The JSON and the plot are in {options.out}")
    return report.summaries(rows)


if __name__ == "__main__":
    print(*main(), sep="\n")
