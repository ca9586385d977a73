"""The benchmark's side of its engines and daemons. No wait outlasts the run's time."""

import collections
import contextlib
import json
import os
import re
import select
import subprocess
import sys
import time
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import expertd
from expertd.serve import _children

ROOT = Path(__file__).resolve().parents[3]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
TOOLS = Path(os.environ.get("EXPERTD_TOOLS", _CACHE / "expertd"))
VLLM = "vllm==0.32.0"
OUTCOMES = ("hit", "fetched", "cpu")  # Of an expert that a call picks from a cached layer.
METRICS_FLAGS = ("--metrics_port=0", "--monitor_host=127.0.0.1")
_CACHE_SAMPLE = re.compile(r"^expertd_cache_(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)


class Failure(Exception):
    """It costs the measurements that need that process, and the others go on."""


class Clock:
    def __init__(self, seconds):
        self._start, self._seconds = time.monotonic(), seconds

    def elapsed(self):
        return time.monotonic() - self._start

    def left(self):
        return max(0.0, self._seconds - self.elapsed())

    def expire(self):
        self._seconds = 0

    def deadline(self, share=0.5):
        """A wait may take a share of the time left, so that a hang does not take it all."""
        return time.monotonic() + min(self.left(), max(10, share * self.left()))


def host_free_bytes():
    """What is available, within a container's limit."""
    free = int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) << 10
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()))
    return free


def python_with_vllm():
    """This interpreter if it has vLLM, or else that of an environment made on first use."""
    if find_spec("vllm"):
        return sys.executable
    venv = TOOLS / VLLM.replace("==", "-")
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/python", "-m", "pip", "install", VLLM], check=True)
        (venv / "installed").touch()
    return str(venv / "bin/python")


def _readable(child, deadline):
    return bool(select.select([child], [], [], max(0, deadline - time.monotonic()))[0])


def _tail(log):
    return "".join(f"\n    {line[:200]}" for line in log.read_text().splitlines()[-12:])


class Engine:
    """A process that answers each line of JSON on its standard input, as worker.py does."""

    def __init__(self, name, command, variables, folder, clock):
        self.name, self._log, self._clock = name, folder / f"{name}.log", clock
        self.alive = True
        with self._log.open("wb") as log:
            self.child = _children.Guarded(command, variables, log, grace=5)

    def ask(self, method, *arguments):
        """Returns at once, so that several engines can work at the same time."""
        if self.alive:
            self.child.write_line(json.dumps([method, *arguments]))

    def answer(self, deadline=None):
        if not self.alive:
            raise Failure(f"{self.name} has failed before")
        in_time = _readable(self.child, deadline or self._clock.deadline())
        if in_time and (line := self.child.read_line()):
            return json.loads(line)
        self.alive = False
        tail = _tail(self._log)
        self.child.ask_to_stop()
        raise Failure(f"{self.name} {'has ended' if in_time else 'is out of time'}:{tail}")

    def call(self, method, *arguments):
        self.ask(method, *arguments)
        return self.answer()


def answers(engines):
    """Raises only once each has answered or failed, so that no answer is left unread."""
    results, failures = [], []
    for engine in engines:
        try:
            results.append(engine.answer())
        except Failure as failure:
            failures.append(str(failure))
    if failures:
        raise Failure("\n".join(failures))
    return results


def stop_all(processes):
    """Engines and daemons end side by side."""
    children = [process.child for process in processes if process.child]
    for child in children:
        child.ask_to_stop()
    for child in children:
        child.stop()


def save_logs(folder, path):
    with path.open("w") as logs:
        for log in sorted(folder.glob("*.log")):
            print(f"==== {log.stem}", log.read_text(errors="replace"), sep="\n", file=logs)


class Daemon:
    """It keeps its address from one start to the next."""

    def __init__(self, name, flags, variables, folder, clock):
        self.name, self._log, self._clock = name, folder / f"{name}.log", clock
        self.address = f"unix:{folder}/{name}.sock"
        self._flags, self._variables = [f"--listen={self.address}", *flags], variables
        self.child = None

    def start(self, *flags):
        with self._log.open("ab") as log:
            self.child = _children.Daemon([*self._flags, *flags], self._variables, log)

    def wait_until_ready(self):
        if not _readable(self.child, self._clock.deadline()):
            raise Failure(f"{self.name} is out of time:{_tail(self._log)}")
        try:
            self.child.wait_until_ready()
        except expertd.Error as error:
            raise Failure(f"{self.name}: {error.message}") from None

    def log(self):
        return self._log.read_text(errors="replace")

    def cache_metrics(self):
        """Sums over the layers, by the rest of a metric's name or by an expert's outcome.

        The daemon must have METRICS_FLAGS.
        """
        port = re.findall(r"metrics on port (\d+)", self.log())[-1]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=10) as response:
                samples = _CACHE_SAMPLE.findall(response.read().decode())
        except OSError as error:
            raise Failure(f"{self.name} gives no metrics: {error}{_tail(self._log)}") from None
        sums = collections.Counter()
        for name, labels, value in samples:
            outcome = re.search(r'outcome="(\w+)"', labels)
            sums[outcome[1] if outcome else name] += float(value)
        return sums

    def kill(self):
        self.child.process.kill()
        self.child.stop()

    def free_bytes(self):
        with expertd.connect(self.address, timeout=10) as client:
            return client.devices()[0].free_bytes
