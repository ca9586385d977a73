"""What the machine can do at best: its read bandwidth, and oneDNN's dense rate."""

import ctypes as c
import mmap
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch


def huge_pages(size: int) -> torch.Tensor:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class Bandwidth:
    """Reads a gibibyte on huge pages, in the way that proves fastest."""

    BYTES, PIECE = 1 << 30, 1 << 23
    WAYS = ((1, 0), (2, 0), (4, 0), (1, 1024), (1, 8192), (2, 2048))  # Streams, bytes ahead.

    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "read_memory.so")
            source = Path(__file__).with_name("read_memory.cc")
            flags = ["-O3", "-march=native", "-shared", "-fPIC"]
            subprocess.run(["c++", *flags, source, "-o", library], check=True)
            self._read = c.CDLL(str(library)).ReadMemory
        self._read.argtypes = c.c_void_p, c.c_int64, c.c_int, c.c_int64
        self._memory = huge_pages(self.BYTES).fill_(1)
        self._pool = ThreadPoolExecutor(threads)
        trials = [{way: self._measure(way) for way in self.WAYS} for _ in range(9)]
        self._way = max(self.WAYS, key=lambda way: statistics.median(t[way] for t in trials))

    def _measure(self, way: tuple[int, int]) -> float:
        starts = range(self._memory.data_ptr(), self._memory.data_ptr() + self.BYTES, self.PIECE)
        start = time.perf_counter()
        list(self._pool.map(lambda address: self._read(address, self.PIECE, *way), starts))
        return self.BYTES / (time.perf_counter() - start)

    def measure(self) -> float:
        """Bytes a second."""
        return self._measure(self._way)


class DenseRate:
    """Multiplies square matrices in oneDNN, the weights packed beforehand."""

    SIZE = 2048

    def __init__(self) -> None:
        dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
        self._x = torch.randn(self.SIZE, self.SIZE, dtype=dtype)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(self._x.clone(), self.SIZE)
        self.measure()

    def measure(self) -> float:
        """Floating-point operations a second, in the best of three products."""
        times = []
        for _ in range(3):
            start = time.perf_counter()
            torch.ops.mkldnn._linear_pointwise(self._x, self._weight, None, "none", [], "")
            times.append(time.perf_counter() - start)
        time.sleep(0.02)  # Until torch's threads have stopped spinning.
        return 2 * self.SIZE**3 / min(times)
