"""Lets a frontend's GPU work end before the process does.

Under MPS, a process that ends with work on the GPU can take the others with it.
"""

import functools
import multiprocessing.util
import os
import signal
import threading

import torch

_gpus: set[int] = set()


def note(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        _gpus.add(tensor.get_device())


def _drain() -> None:
    for gpu in _gpus:
        torch.cuda.synchronize(gpu)


def _terminate(number: int, frame: object) -> None:
    try:
        _drain()
    finally:
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)


@functools.cache
def _hook_exit(pid: int) -> None:
    """Unlike atexit's hooks, this one also runs in a worker that multiprocessing has forked."""
    multiprocessing.util.Finalize(None, _drain, exitpriority=0)
    os.register_at_fork(after_in_child=_gpus.clear)


def install() -> None:
    """A program's own handler of SIGTERM stays; it is then the exit that waits for the GPU."""
    _hook_exit(os.getpid())
    in_main = threading.current_thread() is threading.main_thread()
    if in_main and torch.cuda.is_available() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminate)
