"""Times the CPU module's FusedMoe beside zentorch, vLLM and the machine's ceilings.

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

import torch
from cpu.ceilings import Bandwidth, DenseRate
from cpu.layers import SHAPES, Layer, Resident, make_calls
from cpu.peers import Peer
from experts import FORMATS
from harness import DEFAULT_MODULE_DIR, Device

PEERS = ("zentorch", "vllm")
TOLERANCE, PEER_TOLERANCE = 1e-2, 2e-2  # The peers round more often.
FEW_TOKENS = 16  # Up to here, only memory is a limit.
MIN_ROUNDS = 5


def usable_peers() -> tuple[str, ...]:
    if torch.cpu._is_avx512_bf16_supported():
        return PEERS
    print("zentorch is left out: without AVX-512 BF16 its bf16 results are wrong")
    return ("vllm",)


def mean_time(contender: Resident | Peer) -> float:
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
        self._device = Device("cpu", options.module_dir, options.threads, options.isa)
        self._bandwidth, self._dense = Bandwidth(options.threads), DenseRate()
        self.gains: list[float] = []

    def run_shape(self, name: str) -> None:
        options = self._options
        layers = {form: Layer(SHAPES[name], form) for form in options.formats}
        with contextlib.ExitStack() as stack:
            ours = {
                form: stack.enter_context(contextlib.closing(Resident(self._device, layer)))
                for form, layer in layers.items()
            }
            peers = {
                peer: stack.enter_context(
                    contextlib.closing(Peer(peer, options.threads, self._folder))
                )
                for peer in (options.peers if "bf16" in layers else ())
            }
            if peers:
                torch.save(layers["bf16"].stacked(), self._folder / "layer")
            for peer in peers.values():
                peer.ask("layer")
            for tokens in options.tokens:
                self._run_cell(name, tokens, layers, ours, peers)

    def _run_cell(
        self,
        name: str,
        tokens: int,
        layers: dict[str, Layer],
        ours: dict[str, Resident],
        peers: dict[str, Peer],
    ) -> None:
        shape = SHAPES[name]
        calls = make_calls(shape, tokens)
        torch.save(calls, self._folder / "calls")
        for peer in peers.values():
            peer.ask("calls")
        for resident in ours.values():
            resident.prepare(calls)
        contenders = ours | peers
        for who, contender in contenders.items():
            contender.time()
            error = layers[who if who in ours else "bf16"].error(calls[-1], contender.last_output())
            if not error < (TOLERANCE if who in ours else PEER_TOLERANCE):
                raise SystemExit(f"{who} is wrong: the relative error is {error:.3g}")

        touched = statistics.mean(len(call["ids"].unique()) for call in calls) / shape.experts
        flops = 2 * shape.expert_weights * shape.top_k * tokens
        measures = {who: functools.partial(mean_time, one) for who, one in contenders.items()}
        measures["read"] = self._bandwidth.measure
        if tokens > FEW_TOKENS:
            measures["dense"] = self._dense.measure
        rounds = self._take_turns(measures)

        for form, resident in ours.items():
            seconds, size = statistics.median(rounds[form]), touched * resident.bytes
            line = f"{name:12}{form:6}{tokens:6}{seconds * 1e3:9.2f}"
            for ceiling, work in {"read": size, "dense": flops}.items():
                if ceiling in rounds:
                    share = median_ratio([work / rate for rate in rounds[ceiling]], rounds[form])
                    line += f"{work / seconds / 1e9:9.1f}{share:6.0%}"
            line = line.ljust(63)
            if form == "bf16" and peers:
                self.gains.append(min(median_ratio(rounds[peer], rounds[form]) for peer in peers))
                for peer in peers:
                    line += f"  {peer} {statistics.median(rounds[peer]) * 1e3:.2f}"
                line += f"  gain {self.gains[-1]:.2f}"
            elif form != "bf16" and "bf16" in ours:
                line += f"  {median_ratio(rounds['bf16'], rounds[form]):.2f} x bf16"
            print(line, f" {resident.name}, {len(rounds[form])} rounds", flush=True)

    def _take_turns(self, measures: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
        """Short turns in a random order, so that all meet the same noise."""
        rounds: dict[str, list[float]] = {who: [] for who in measures}
        end = time.monotonic() + self._options.seconds
        with busy_machine(self._options.busy):
            while time.monotonic() < end or len(rounds["read"]) < MIN_ROUNDS:
                for who in random.sample(list(measures), len(measures)):
                    rounds[who].append(measures[who]())
        return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 2048])
    parser.add_argument("--peers", nargs="*", choices=PEERS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--isa", help="as the daemon's --cpu_isa")
    parser.add_argument("--busy", type=int, default=0, help="processes that spin meanwhile")
    parser.add_argument("--seconds", type=float, default=20, help="for each shape and batch")
    parser.add_argument("--module-dir", default=DEFAULT_MODULE_DIR)
    options = parser.parse_args()
    if options.peers is None:
        options.peers = usable_peers()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(options, Path(folder))
        print(f"FusedMoe on {options.threads} threads, beside {options.busy} busy processes")
        print("shape       form  tokens       ms     GB/s  read  GFLOP/s dense")
        for name in options.shapes:
            benchmark.run_shape(name)
    if benchmark.gains:
        mean, least = statistics.geometric_mean(benchmark.gains), min(benchmark.gains)
        print(f"Gain over the faster peer: {mean:.2f} in geometric mean, and {least:.2f} at least")


if __name__ == "__main__":
    main()
