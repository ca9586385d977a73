"""Calls a kernel module on torch tensors, so that it can be timed beside peers in one process.

The structures mirror kernels/abi; each benchmark adds its op's arguments.
"""

import ctypes as c
import itertools
import statistics
from pathlib import Path

import torch

DEFAULT_MODULE_DIR = Path(__file__).resolve().parents[2] / "build/lib/expertd"
DTYPES = {
    torch.float32: 1,
    torch.float16: 2,
    torch.bfloat16: 3,
    torch.int32: 4,
    torch.int64: 6,
    torch.uint8: 7,
    torch.bool: 8,
    torch.float8_e4m3fn: 9,
}


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("dtype", c.c_int32),
        ("rank", c.c_int32),
        ("shape", c.c_int64 * 4),
        ("strides", c.c_int64 * 4),
    ]


def view(tensor):
    """A borrowed view: the caller keeps `tensor` alive."""
    return Tensor(
        tensor.data_ptr(), DTYPES[tensor.dtype], tensor.dim(), tuple(tensor.shape), tensor.stride()
    )


def fields(kind, names):
    return tuple((name, kind) for name in names.split())


class _Options(c.Structure):
    _fields_ = [("threads", c.c_int32), ("max_isa", c.c_char_p), ("spin_us", c.c_int32)]


class _Kernel(c.Structure):
    _fields_ = [
        ("name", c.c_char_p),
        ("supports", c.CFUNCTYPE(c.c_int, *[c.c_void_p] * 3)),
        ("scratch_bytes", c.CFUNCTYPE(c.c_uint64, *[c.c_void_p] * 2)),
        ("launch", c.CFUNCTYPE(c.c_int, *[c.c_void_p] * 4)),
        *fields(c.c_uint8, "quantises_activations merge_class"),
        ("preferred", c.CFUNCTYPE(c.c_int, *[c.c_void_p] * 2)),
    ]


_FUNCTIONS = """count_devices open_device close_device describe_device allocate release pin unpin
    create_stream destroy_stream pace native_stream copy fill record wait create_experts
    place_experts store_expert destroy_experts kernels"""


class _Module(c.Structure):
    _fields_ = (("abi_hash", c.c_uint64), ("name", c.c_char_p), *fields(c.c_void_p, _FUNCTIONS))


class Device:
    """Device 0 of the module `name`, "cuda" or "cpu", and one stream on it."""

    def __init__(self, name, module_dir=DEFAULT_MODULE_DIR, threads=0, max_isa=None, spin_us=0):
        library = c.CDLL(str(Path(module_dir) / f"libexpertd_{name}.so"))
        library.ExpertdGetModule.restype = c.POINTER(_Module)
        self._module = library.ExpertdGetModule().contents
        self._functions = {}
        self._error = c.create_string_buffer(256)
        self.name = name
        self.handle, self._stream = c.c_void_p(), c.c_void_p()
        options = _Options(threads=threads, max_isa=max_isa and max_isa.encode(), spin_us=spin_us)
        self.call("open_device", 0, c.byref(options), c.byref(self.handle))
        self.call("create_stream", self.handle, c.byref(self._stream))
        # The benchmarks pass no bad index, so nothing reads this status record.
        self._status = torch.full((5,), -1, dtype=torch.int64, device=name)
        self.status = self._status.data_ptr()
        if name == "cuda":
            native = self.function("native_stream", c.c_void_p)(self._stream)
            torch.cuda.synchronize()
            self.torch_stream = torch.cuda.ExternalStream(native)
            torch.cuda.set_stream(self.torch_stream)

    def function(self, name, returns=c.c_int):
        if name not in self._functions:
            self._functions[name] = c.CFUNCTYPE(returns)(getattr(self._module, name))
        return self._functions[name]

    def call(self, name, *args):
        self._check(self.function(name)(*args, self._error))

    def _check(self, code):
        if code:
            raise RuntimeError(self._error.value.decode())

    def synchronize(self):
        token = c.c_uint64()
        self.call("record", self._stream, c.byref(token))
        self.call("wait", self._stream, token, c.c_uint64(60 * 10**9))

    def kernels(self, op, args):
        """The kernels that accept `args`, by name. The daemon would take the first."""
        listed = self.function("kernels", c.POINTER(c.POINTER(_Kernel)))(op)
        accepted = [
            pointer.contents
            for pointer in itertools.takewhile(bool, listed)
            if pointer.contents.supports(self.handle, c.byref(args), self._error) == 0
        ]
        accepted.sort(
            key=lambda each: bool(each.preferred) and not each.preferred(self.handle, c.byref(args))
        )
        return {kernel.name.decode(): kernel for kernel in accepted}

    def scratch(self, kernel, args):
        size = kernel.scratch_bytes(self.handle, c.byref(args))
        memory = torch.empty(size + 256, dtype=torch.uint8, device=self.name)
        return memory[-memory.data_ptr() % 256 :]

    def launch(self, kernel, args, scratch):
        self._check(kernel.launch(self._stream, c.byref(args), scratch.data_ptr(), self._error))


def summary(what, gains):
    mean = statistics.geometric_mean(gains)
    return f"{what}: {mean:.2f}x in geometric mean, from {min(gains):.2f} to {max(gains):.2f}"


def time_in_graph(calls, replays=15, before_replay=lambda: None):
    """Microseconds a call: the median over replays of one CUDA graph that holds all `calls`.

    What `before_replay` enqueues is not timed.
    """
    for call in calls[:2]:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for call in calls:
            call()
    graph.replay()
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(replays)]
    for start, end in spans:
        before_replay()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in spans]
    return statistics.median(times) * 1000 / len(calls)


def time_in_turns(contenders, replays=7):
    """Microseconds a call for each (calls, stream), in CUDA graphs that are replayed in turn.

    So each contender meets a card that is as hot as the others do.
    """
    graphs, memory = [], torch.cuda.graph_pool_handle()
    for calls, stream in contenders:
        graphs.append(torch.cuda.CUDAGraph())
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            calls[0]()
            graphs[-1].capture_begin(memory)
            for call in calls:
                call()
            graphs[-1].capture_end()
    torch.cuda.synchronize()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range((1 + replays) * len(graphs))]
    for mark, graph in zip(marks, itertools.cycle(graphs)):
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    # The first turn only warms up.
    times = [a.elapsed_time(b) for a, b in itertools.pairwise(marks[len(graphs) - 1 :])]
    return [
        statistics.median(times[i :: len(graphs)]) * 1000 / len(calls)
        for i, (calls, _) in enumerate(contenders)
    ]
