"""Random experts in each weight format, as torch tensors and resident in a module."""

import ctypes as c
import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from harness import DTYPES, Tensor, fields, view

SWIGLUOAI, OAI_LIMIT, OAI_ALPHA = 4, 7.0, 1.702
OP_FUSED_MOE = 2
GLOBAL_SCALE = 2.0**-12  # Of every NVFP4 matrix.


class Format(NamedTuple):
    number: int
    group_rows: int
    group_columns: int
    bits: float  # Of a weight, its share of the scales included.


FORMATS = {
    "bf16": Format(0, 0, 0, 16),
    "fp8": Format(1, 128, 128, 8),
    "mxfp4": Format(2, 1, 32, 4.25),
    "int4": Format(3, 1, 128, 4.125),
    "int4_32": Format(3, 1, 32, 4.5),
    "int4_row": Format(3, 1, 0, 4),
    "nvfp4": Format(4, 1, 16, 4.5),
    "mxfp8": Format(5, 1, 32, 8.25),
    "int8": Format(6, 1, 128, 8.125),
}


class Spec(c.Structure):
    _fields_ = (
        *fields(c.c_int64, "experts hidden intermediate"),
        *fields(c.c_int32, "dtype gated biased activation"),
        *fields(c.c_float, "limit alpha beta linear_beta"),
        *fields(c.c_int32, "format group_rows group_columns zero_points act_order"),
    )


class Matrix(c.Structure):
    _fields_ = (*fields(Tensor, "values scales zeros bias"), ("global_scale", c.c_float))


class Source(c.Structure):
    _fields_ = (*fields(Matrix, "gate up down"), ("column_order", Tensor))


def source_of(tensors):
    """An expert from its tensors, which have names such as "gate", "up_scales" and "down_bias"."""
    source = Source()
    for name, tensor in tensors.items():
        matrix, _, part = name.partition("_")
        setattr(getattr(source, matrix), part or "values", view(tensor))
        getattr(source, matrix).global_scale = GLOBAL_SCALE
    return source


class Segment(c.Structure):
    _fields_ = (
        *fields(Tensor, "x topk_weights topk_ids expert_map addend out"),
        ("status", c.c_void_p),
    )


class Args(c.Structure):
    _fields_ = (
        ("experts", c.c_void_p),
        ("segments", c.POINTER(c.POINTER(Segment))),
        *fields(c.c_int64, "segment_count first_expert global_experts"),
        ("weight_on_input", c.c_uint8),
        ("images", Tensor),
    )


def random_matrix(name, rows, columns):
    """The stored values, their scales or None, and the values that they stand for."""
    size = columns**-0.5
    if name == "bf16":
        values = (torch.randn(rows, columns) * size).bfloat16()
        return values, None, values
    _, group_rows, group_columns, _ = FORMATS[name]
    group_columns = group_columns or columns
    spread = torch.rand(math.ceil(rows / group_rows), math.ceil(columns / group_columns)) + 0.5
    if name.endswith("fp8"):
        stored = (100 * torch.randn(rows, columns)).clamp(-448, 448).to(torch.float8_e4m3fn)
        values, factors = stored.float(), spread * size / 100
    elif name == "int8":
        codes = torch.randint(-128, 128, (rows, columns), dtype=torch.int8)
        stored, values, factors = codes.view(torch.uint8), codes.float(), spread * size / 74
    else:
        # A peer quantises whole rows itself, and never to -8.
        nibbles = torch.randint(int(name == "int4_row"), 16, (rows, columns), dtype=torch.uint8)
        stored = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        if name.startswith("int4"):
            values, factors = nibbles.float() - 8, spread * size / 5
        else:
            magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            values = torch.cat([magnitudes, -magnitudes])[nibbles.long()]
            factors = spread * size / 3
    if name.startswith("mx"):
        exponents = factors.log2().round()
        factors, scales = exponents.exp2(), (exponents + 127).to(torch.uint8)
    elif name == "nvfp4":
        scales = (factors / GLOBAL_SCALE).to(torch.float8_e4m3fn)
        factors = scales.float() * GLOBAL_SCALE
    else:
        factors = scales = factors if name == "fp8" else factors.bfloat16()
    factors = factors.repeat_interleave(group_rows, 0).repeat_interleave(group_columns, 1)
    return stored, scales, values * factors[:rows, :columns]


class Matrices(NamedTuple):
    """A layer's experts as they are stored, with gate before up. Absent parts are None."""

    w13: torch.Tensor
    w2: torch.Tensor
    s13: torch.Tensor | None = None
    s2: torch.Tensor | None = None
    b13: torch.Tensor | None = None
    b2: torch.Tensor | None = None


class Kinds:
    """A few random experts, which are quick to make. A layer's expert e is of kind e mod COUNT.

    `w13` and `w2` are each kind's values in f32. With `oai` they have gpt-oss's activation, and the
    biases `b13` and `b2`.
    """

    COUNT = 3

    def __init__(self, shape, format_name, oai=False):
        hidden, width, self.experts, _ = shape
        self.oai = oai
        self.tensors = [{} for _ in range(self.COUNT)]
        self.w13 = torch.empty(self.COUNT, 2 * width, hidden)
        self.w2 = torch.empty(self.COUNT, hidden, width)
        self.b13, self.b2 = (
            (torch.randn(matrix.shape[:2]) / 4).bfloat16().float() for matrix in (self.w13, self.w2)
        )
        for kind, tensors in enumerate(self.tensors):
            matrices = (*self.w13[kind].chunk(2), self.w2[kind])
            biases = (*self.b13[kind].chunk(2), self.b2[kind])
            for name, matrix, bias in zip(("gate", "up", "down"), matrices, biases, strict=True):
                tensors[name], scales, values = random_matrix(format_name, *matrix.shape)
                matrix.copy_(values)
                if scales is not None:
                    tensors[f"{name}_scales"] = scales
                if oai:
                    tensors[f"{name}_bias"] = bias

    def stacked(self):
        """A new copy of the whole layer."""

        def stack(names, suffix):
            if names[0] + suffix not in self.tensors[0]:
                return None
            kinds = [torch.cat([each[name + suffix] for name in names]) for each in self.tensors]
            return torch.stack([kinds[expert % self.COUNT] for expert in range(self.experts)])

        suffixes = ("", "_scales", "_bias")
        return Matrices(*(stack(n, end) for end in suffixes for n in (("gate", "up"), ("down",))))


class Experts:
    """`handles` are equal copies of a layer in the CUDA module."""

    def __init__(self, device, shape, format_name, copies, oai=False):
        hidden, width, experts, _ = shape
        self._device, self.kinds = device, Kinds(shape, format_name, oai)
        spec = Spec(experts=1, hidden=hidden, intermediate=width, gated=1, limit=math.inf)
        spec.dtype = DTYPES[torch.bfloat16]
        if oai:
            spec.biased, spec.activation = 1, SWIGLUOAI
            spec.limit, spec.alpha, spec.beta = OAI_LIMIT, OAI_ALPHA, 1
        spec.format, spec.group_rows, spec.group_columns, _ = FORMATS[format_name]
        self.handles, size = [c.c_void_p() for _ in range(copies)], c.c_uint64()
        # Only the size of this one expert is wanted.
        sample = c.c_void_p()
        device.call("create_experts", device.handle, c.byref(spec), c.byref(sample), c.byref(size))
        device.function("destroy_experts", None)(sample)
        spec.experts = experts
        self._images = torch.empty(copies, experts, size.value, dtype=torch.uint8)
        for handle, images in zip(self.handles, self._images, strict=True):
            memory = c.c_void_p(images.data_ptr())
            device.call("place_experts", device.handle, c.byref(spec), memory, c.byref(handle))
        torch.cuda.synchronize()
        with ThreadPoolExecutor(Kinds.COUNT) as pool:
            list(pool.map(self._store, range(Kinds.COUNT), self.kinds.tensors))
        for kind in range(Kinds.COUNT):
            self._images[:, kind :: Kinds.COUNT] = self._images[0, kind].clone()

    def _store(self, expert, tensors):
        on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        source = source_of(on_host)
        self._device.call("store_expert", self.handles[0], c.c_int64(expert), c.byref(source))

    def release(self):
        for handle in self.handles:
            self._device.function("destroy_experts", None)(handle)
