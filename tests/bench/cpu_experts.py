"""Times the CPU module's FusedMoe beside zentorch, vLLM, llama.cpp, kt-kernel and the ceilings.

docs/performance.md gives the method.
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from cpu import kt_kernel, llama_cpp
from cpu.ceilings import Bandwidth, DenseRate
from cpu.layers import ACTIVATIONS, SHAPES, Layer, Resident, Served, make_calls
from cpu.peers import Peer
from experts import FORMATS
from harness import DEFAULT_MODULE_DIR, Device

import expertd

Contender = Resident | Served | Peer
PEERS = {
    "zentorch": ("bf16",),
    "vllm": ("bf16",),
    "llama.cpp": llama_cpp.TYPES,
    "kt-kernel": kt_kernel.CLASSES,
}  # And their formats.
OURS = "expertd"
FEW_TOKENS = 16  # Up to here, only memory is a limit.
MIN_ROUNDS = 5
CACHE_SPIN_US = 1000  # A cache's threads are still polling when its next miss comes.


def usable_peers() -> tuple[str, ...]:
    if torch.cpu._is_avx512_bf16_supported():
        return tuple(PEERS)
    print("zentorch is left out: without AVX-512 BF16 its bf16 results are wrong")
    return ("vllm", "llama.cpp", "kt-kernel")


def tolerance(who: str, form: str, kernel: str) -> float:
    """The peers round more often, or to 8 bits. Some 8-bit activations share a scale among many."""
    if who == OURS:
        return 5e-2 if kernel.endswith("_int8") else 1e-2
    return 6e-2 if form == "int4_row" else 3e-2


def mean_time(contender: Contender) -> float:
    return statistics.mean(contender.time())


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


@contextlib.contextmanager
def busy_machine(processes: int) -> Iterator[None]:
    """Each process spins until this one ends it, or is gone."""
    spin = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            spinner = subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE)
            stack.enter_context(spinner)
            stack.callback(spinner.kill)
            spinner.stdout.readline()
        yield


class Benchmark:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder = options, folder
        spin_us = CACHE_SPIN_US if options.images else 0
        self._device = Device("cpu", options.module_dir, options.threads, options.isa, spin_us)
        self._bandwidth, self._dense = Bandwidth(options.threads), DenseRate()
        self.gains: dict[str, list[float]] = {}  # By format.

    def run_shape(self, name: str) -> None:
        options = self._options
        shape = SHAPES[name]._replace(top_k=options.top_k or SHAPES[name].top_k)
        layers = {form: Layer(shape, form) for form in options.formats}
        with contextlib.ExitStack() as stack:
            contenders: dict[tuple[str, str], Contender] = {}
            for form, layer in layers.items():
                ours = self._load(layer, stack)
                contenders[OURS, form] = stack.enter_context(contextlib.closing(ours))
                for who in (who for who in options.peers if form in PEERS[who]):
                    if who == "kt-kernel" and not kt_kernel.takes(form, layer.biased, options.isa):
                        continue
                    peer = Peer(who, options.threads, self._folder, options.isa)
                    contenders[who, form] = stack.enter_context(contextlib.closing(peer))
                    torch.save(layer.for_peer(who), self._folder / "layer")
                    peer.ask("layer")
            for tokens in options.tokens:
                self._run_cell(name, tokens, layers, contenders)

    def _load(self, layer: Layer, stack: contextlib.ExitStack) -> Resident | Served:
        options = self._options
        if not options.daemon:
            return Resident(
                self._device, layer, images=options.images, activations=options.activations
            )
        flags = [f"--cpu_threads={options.threads}"]
        if options.isa:
            flags.append(f"--cpu_isa={options.isa}")
        return Served(stack.enter_context(expertd.launch(devices="cpu", flags=flags)), layer)

    def _run_cell(
        self,
        name: str,
        tokens: int,
        layers: dict[str, Layer],
        contenders: dict[tuple[str, str], Contender],
    ) -> None:
        shape = next(iter(layers.values())).shape
        calls = make_calls(shape, tokens)
        errors = {}
        for (who, form), contender in contenders.items():
            contender.prepare(calls)
            contender.time()
            errors[who, form] = error = layers[form].error(calls[-1], contender.last_output())
            if not error < tolerance(who, form, contender.name):
                raise SystemExit(f"{who} is wrong in {form}: the relative error is {error:.3g}")

        touched = statistics.mean(len(call["ids"].unique()) for call in calls) / shape.experts
        flops = 2 * shape.expert_weights * shape.top_k * tokens
        measures = {key: functools.partial(mean_time, one) for key, one in contenders.items()}
        measures["read"] = self._bandwidth.measure
        if tokens > FEW_TOKENS:
            measures["dense"] = self._dense.measure
        rounds = self._take_turns(measures)

        for form in layers:
            resident, times = contenders[OURS, form], rounds[OURS, form]
            seconds, size = statistics.median(times), touched * resident.bytes
            line = f"{name:17}{form:9}{tokens:6}{seconds * 1e3:9.3f}{errors[OURS, form]:8.1e}"
            for ceiling, work in {"read": size, "dense": flops}.items():
                if ceiling in rounds:
                    share = median_ratio([work / rate for rate in rounds[ceiling]], times)
                    line += f"{work / seconds / 1e9:9.1f}{share:6.0%}"
            line = line.ljust(79)
            peers = [key for key in contenders if key[0] != OURS and key[1] == form]
            for key in peers:
                line += f"  {key[0]} {statistics.median(rounds[key]) * 1e3:.2f} ({errors[key]:.1e})"
            if peers:
                gain = min(median_ratio(rounds[key], times) for key in peers)
                self.gains.setdefault(form, []).append(gain)
                line += f"  gain {gain:.2f}"
            print(line, f" {resident.name}, {len(times)} rounds", flush=True)

    def _take_turns(self, measures: dict[Any, Callable[[], float]]) -> dict[Any, list[float]]:
        """Short turns in a random order, so that all meet the same noise."""
        rounds: dict[Any, list[float]] = {who: [] for who in measures}
        end = time.monotonic() + self._options.seconds
        with busy_machine(self._options.busy):
            while time.monotonic() < end or len(rounds["read"]) < MIN_ROUNDS:
                for who in random.sample(list(measures), len(measures)):
                    rounds[who].append(measures[who]())
        return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3-30b", "gpt-oss-20b"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 2048])
    parser.add_argument("--peers", nargs="*", choices=PEERS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--isa", help="as the daemon's --cpu_isa; it caps llama.cpp and kt-kernel too"
    )
    parser.add_argument(
        "--activations", choices=ACTIVATIONS, default="exact", help="as the daemon's flag"
    )
    parser.add_argument("--top-k", type=int, help="experts for each token, if not the shape's")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--images", action="store_true", help="hold experts as a GPU's cache does")
    where.add_argument("--daemon", action="store_true", help="call a daemon, and not the module")
    parser.add_argument("--busy", type=int, default=0, help="processes that spin meanwhile")
    parser.add_argument("--seconds", type=float, default=20, help="for each shape and batch")
    parser.add_argument("--module-dir", default=DEFAULT_MODULE_DIR)
    options = parser.parse_args()
    options.formats = options.formats or (Served.FORMATS if options.daemon else FORMATS)
    if options.peers is None:
        options.peers = usable_peers()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(options, Path(folder))
        print(f"FusedMoe on {options.threads} threads, beside {options.busy} busy processes")
        print("shape            form     tokens       ms   error     GB/s  read  GFLOP/s dense")
        for name in options.shapes:
            benchmark.run_shape(name)
    for form, gains in benchmark.gains.items():
        mean, least = statistics.geometric_mean(gains), min(gains)
        print(
            f"{form} over the faster peer: {mean:.2f} in geometric mean, and {least:.2f} at least"
        )


if __name__ == "__main__":
    main()
