"""The CPU experts of zentorch, vLLM, llama.cpp and kt-kernel, each in a process of its own.

`Peer` starts this file as that process. They exchange a line for each request and reply, and
tensors through files.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cpu import kt_kernel, llama_cpp

Tensors = dict[str, Any]
Run = Callable[[Tensors], None]

# As their makers advise: huge pages, bound threads, and an allocator that keeps what is freed.
SETTINGS = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:"
    "glibc.malloc.trim_threshold=17179869184",
    "OMP_PROC_BIND": "true",
    "OMP_WAIT_POLICY": "active",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
TOOLS = Path(
    os.environ.get("EXPERTD_TOOLS")
    or Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "expertd")
)


def install(name: str) -> Path:
    """The interpreter of an environment that holds tests/requirements-NAME.txt."""
    wanted = Path(__file__).resolve().parents[2] / f"requirements-{name}.txt"
    venv = TOOLS / name
    stamp, python = venv / wanted.name, venv / "bin/python"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        print(f"Installing {name} in {venv}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        # pip cannot override a package's requirements.
        subprocess.run([python, "-m", "pip", "install", "--quiet", "uv==0.13.15"], check=True)
        uv = [python, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode"]
        subprocess.run([*uv, "-r", wanted, "--override", wanted], check=True)
        shutil.copy(wanted, stamp)
    return python


class Peer:
    """It is stopped between requests, so that its spinning threads take no time from others."""

    def __init__(self, name: str, threads: int, folder: Path, isa: str | None) -> None:
        self.name, self._folder = name, folder
        settings = SETTINGS | os.environ | {"OMP_NUM_THREADS": str(threads)}
        if name == "kt-kernel":
            library = kt_kernel.install(TOOLS, isa)
            command = [sys.executable, "-m", "cpu.peers", name, folder, library]
            # It binds threads of its own, and torch's must not spin on their cores.
            settings |= {"OMP_PROC_BIND": "false", "OMP_WAIT_POLICY": "passive"}
        elif name == "llama.cpp":
            command = [sys.executable, "-m", "cpu.peers", name, folder, llama_cpp.build(TOOLS, isa)]
        else:
            command = [install(name), "-m", "cpu.peers", name, folder]
        self._process = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=settings,
        )

    def ask(self, request: str) -> Any:
        """One of "layer" and "calls", which read that file in the folder, "time" or "out"."""
        self._process.send_signal(signal.SIGCONT)
        print(request, file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise SystemExit(f"{self.name} ended with status {self._process.wait()}")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(reply)

    def prepare(self, calls: list[Tensors]) -> None:
        torch.save(calls, self._folder / "calls")
        self.ask("calls")

    def time(self) -> list[float]:
        return self.ask("time")

    def last_output(self) -> torch.Tensor:
        self.ask("out")
        return torch.load(self._folder / "out")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def expand(layer: Tensors) -> Tensors:
    """Gives each expert its own copy of its kind's weights."""
    kinds = layer.pop("kinds")
    return {name: part[kinds] if torch.is_tensor(part) else part for name, part in layer.items()}


def load_zentorch(layer: Tensors) -> Run:
    import zentorch  # noqa: F401

    weights = [layer[name] for name in ("w13", "w2", "b13", "b2")]

    def run(call: Tensors) -> None:
        torch.ops.zentorch.zentorch_fused_moe(
            call["out"].zero_(),
            call["x"],
            *weights,
            call["scores"],
            call["ids"],
            False,
            layer["activation"],
        )

    return run


def load_vllm(layer: Tensors) -> Run:
    from vllm import _custom_ops as ops

    isa = "amx" if torch.cpu._is_amx_tile_supported() else "vec"
    weights = [ops.cpu_prepack_moe_weight(layer.pop(name), isa) for name in ("w13", "w2")]
    weights += [layer["b13"], layer["b2"]]

    def run(call: Tensors) -> None:
        routing = call["scores"], call["ids"]
        ops.cpu_fused_moe(call["out"], call["x"], *weights, *routing, layer["activation"], isa)

    return run


def time_each(run: Callable[[Any], None], calls: list[Any]) -> list[float]:
    """The seconds that each call takes.

    The last call runs first, untimed: waking a stopped peer's threads would outweigh a short one.
    Its weights have left the caches again by its own turn.
    """
    run(calls[-1])
    times = []
    for call in calls:
        start = time.perf_counter()
        run(call)
        times.append(time.perf_counter() - start)
    return times


def serve(name: str, folder: Path, *library: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The libraries print.
    loaders = {"zentorch": load_zentorch, "vllm": load_vllm}
    for request in map(str.strip, sys.stdin):
        reply = None
        if request == "layer":
            layer = torch.load(folder / request)
            if name in loaders:
                run = loaders[name](expand(layer))
            else:
                run = (kt_kernel if name == "kt-kernel" else llama_cpp).Experts(*library, layer).run
        elif request == "calls":
            calls = torch.load(folder / request)
        elif request == "time":
            reply = time_each(run, calls)
        else:
            torch.save(calls[-1]["out"], folder / request)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
