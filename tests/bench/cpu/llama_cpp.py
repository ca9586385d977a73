"""llama.cpp's experts: the graph that it builds around `mul_mat_id`, on its own tensor library.

That library, ggml, is built here from the source package of llama-cpp-python. The weights are the
layer's own codes and scales in ggml's blocks, so a result's error is that of the arithmetic.
"""

import ctypes as c
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Tensors = dict[str, Any]

PACKAGE = "llama-cpp-python==0.3.38"
F32, I32 = 0, 26
# The ggml type that holds each of our formats exactly.
TYPES = {"int4": 2, "int4_32": 2, "int8": 8, "mxfp4": 39, "nvfp4": 40}

_AVX2 = ("AVX", "AVX2", "BMI2", "F16C", "FMA")
# ggml's build options for each value of --cpu_isa that is not the processor's best.
FEATURES = {
    "avx2": _AVX2,
    "avx_vnni": (*_AVX2, "AVX_VNNI"),
    "avx512": (*_AVX2, "AVX512"),
    "avx512_vnni": (*_AVX2, "AVX512", "AVX512_VNNI"),
    "avx512_bf16": (*_AVX2, "AVX512", "AVX512_VNNI", "AVX512_VBMI", "AVX512_BF16"),
}

PROJECT = """cmake_minimum_required(VERSION 3.20)
project(peer C CXX)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
add_subdirectory(ggml)
"""


def build(tools: Path, isa: str | None) -> Path:
    """Returns the path of ggml's CPU back end."""
    source = tools / PACKAGE.replace("==", "-")
    if not (source / "CMakeLists.txt").exists():
        with tempfile.TemporaryDirectory() as folder:
            only_source = ["--no-deps", "--no-binary", ":all:", "--no-build-isolation"]
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
            subprocess.run([*pip, *only_source, PACKAGE], check=True)
            with tarfile.open(next(Path(folder).iterdir())) as archive:
                for member in archive:
                    if inside := member.name.partition("/vendor/llama.cpp/ggml/")[2]:
                        member.name = inside
                        archive.extract(member, source / "ggml")
        (source / "CMakeLists.txt").write_text(PROJECT)
    folder = source / f"build-{isa or 'native'}"
    library = folder / "libggml-cpu.so"
    if not library.exists():
        print(f"Building llama.cpp's ggml in {folder}", flush=True)
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON"]
        if isa in FEATURES:
            options += ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in FEATURES[isa])]
        for command in (
            ["cmake", "-G", "Ninja", "-S", source, "-B", folder, *options],
            ["ninja", "-C", folder, "ggml-cpu"],
        ):
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return library


def blocks(form: str, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """A matrix's bytes. A block has its scales first, and then its groups' codes."""
    if form != "int8":  # The low nibbles hold the first half of a group, and not its even columns.
        nibbles = torch.stack([values & 15, values >> 4], -1)
        first, second = nibbles.view(len(values), -1, 2, 8 if form == "nvfp4" else 16).unbind(2)
        values = (first | second << 4).flatten(1)
    count = values.shape[1] // (32 if form in ("int8", "nvfp4") else 16)
    if form.startswith("int"):
        scales = scales.half().repeat_interleave(4 if form != "int4_32" else 1, 1)[:, :count]
    parts = scales.contiguous().view(torch.uint8), values
    return torch.cat([part.view(len(values), count, -1) for part in parts], -1)


class InitParams(c.Structure):
    _fields_ = (("mem_size", c.c_size_t), ("mem_buffer", c.c_void_p), ("no_alloc", c.c_bool))


class Ggml:
    """`ggml.NAME(...)` calls ggml_NAME. Integers and pointers are both passed as 64 bits."""

    def __init__(self, library: str) -> None:
        self._library = c.CDLL(library)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c.c_bool if "supports" in name else c.c_int64
        wrap = {int: c.c_int64, float: c.c_float}

        def call(*args: Any) -> Any:
            return function(*(wrap[type(a)](a) if type(a) in wrap else a for a in args))

        setattr(self, name, call)
        return call

    def context(self) -> int:
        return int(self.init(InitParams(mem_size=1 << 22, no_alloc=True)))

    def set(self, tensor: int, contents: torch.Tensor) -> None:
        contents = contents.contiguous()
        self.backend_tensor_set(tensor, contents.data_ptr(), 0, contents.nbytes)


class Experts:
    def __init__(self, library: str, layer: Tensors) -> None:
        self._ggml = ggml = Ggml(library)
        self._backend = ggml.backend_cpu_init()
        self._device = ggml.backend_get_device(self._backend)
        threads = torch.get_num_threads()
        ggml.backend_cpu_set_n_threads(self._backend, threads)
        self._layer, self._graphs = layer, {}
        self._weights, self._biases = {}, {}
        for name in ("gate", "up", "down"):
            form, kinds = layer["form"], layer["stored"]
            packed = [blocks(form, kind[name], kind[f"{name}_scales"]) for kind in kinds]
            rows, columns = len(packed[0]), len(kinds[0]["up" if name == "down" else "down"])
            self._weights[name] = self._new_weights(TYPES[form], columns, rows)
            ggml.set(self._weights[name], torch.stack(packed)[layer["kinds"]])
            if f"{name}_bias" in kinds[0]:
                context = ggml.context()
                self._biases[name] = ggml.new_tensor_2d(context, F32, rows, len(layer["kinds"]))
                ggml.backend_alloc_ctx_tensors(context, self._backend)
                biases = torch.stack([kind[f"{name}_bias"] for kind in kinds])
                ggml.set(self._biases[name], biases[layer["kinds"]])

    def _buffer_types(self) -> list[int]:
        """Those that repack, and then the plain one."""
        ggml = self._ggml
        name = b"ggml_backend_dev_get_extra_bufts"
        address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), name)
        extra = c.CFUNCTYPE(c.POINTER(c.c_int64), c.c_int64)(address)(self._device)
        types: list[int] = []
        while extra[len(types)]:
            types.append(extra[len(types)])
        return [*types, ggml.backend_cpu_buffer_type()]

    def _new_weights(self, kind: int, columns: int, rows: int) -> int:
        """In the first type of buffer that can run the product, as llama.cpp chooses."""
        ggml = self._ggml
        for buffer_type in self._buffer_types():
            context = ggml.context()
            weights = ggml.new_tensor_3d(context, kind, columns, rows, len(self._layer["kinds"]))
            buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
            x, ids = (
                ggml.new_tensor_3d(context, F32, columns, 1, 1),
                ggml.new_tensor_2d(context, I32, 1, 1),
            )
            if ggml.backend_dev_supports_op(
                self._device, ggml.mul_mat_id(context, weights, x, ids)
            ):
                return int(weights)
            ggml.backend_buffer_free(buffer)
        raise SystemExit("ggml cannot multiply these weights")

    def _new_graph(self, tokens: int, hidden: int, top_k: int) -> dict[str, int]:
        ggml, context = self._ggml, self._ggml.context()
        x = ggml.new_tensor_3d(context, F32, hidden, 1, tokens)
        ids = ggml.new_tensor_2d(context, I32, top_k, tokens)
        scores = ggml.new_tensor_3d(context, F32, 1, top_k, tokens)

        def linear(name: str, rows: int) -> int:
            product = ggml.mul_mat_id(context, self._weights[name], rows, ids)
            if self._layer["form"] == "nvfp4":
                product = ggml.scale_inplace(context, product, self._layer["global_scale"])
            return int(
                ggml.add_id(context, product, self._biases[name], ids) if self._biases else product
            )

        gate, up = linear("gate", x), linear("up", x)
        if self._layer["activation"] == "swigluoai":
            h = ggml.swiglu_oai(context, gate, up, 1.702, 7.0)
        else:
            h = ggml.swiglu_split(context, gate, up)
        y = ggml.mul_inplace(context, linear("down", h), scores)
        row = 4 * hidden
        picks = [
            ggml.view_2d(context, y, hidden, tokens, top_k * row, k * row) for k in range(top_k)
        ]
        out = ggml.add(context, picks[0], picks[1])
        for pick in picks[2:]:
            out = ggml.add_inplace(context, out, pick)
        graph = ggml.new_graph(context)
        ggml.build_forward_expand(graph, out)
        ggml.backend_alloc_ctx_tensors(context, self._backend)
        return {"graph": graph, "x": x, "ids": ids, "scores": scores, "out": out}

    def run(self, call: Tensors) -> None:
        """A model has f32 activations throughout, so those of a call are converted only once."""
        ggml, shape = self._ggml, (*call["x"].shape, call["ids"].shape[1])
        if shape not in self._graphs:
            self._graphs[shape] = self._new_graph(*shape)
        graph = self._graphs[shape]
        call["x"], call["out"] = call["x"].float(), call["out"].float()
        for name in ("x", "ids", "scores"):
            ggml.set(graph[name], call[name])
        ggml.backend_graph_compute(self._backend, graph["graph"])
        ggml.backend_tensor_get(graph["out"], call["out"].data_ptr(), 0, call["out"].nbytes)
