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


class Experts:
    """`handles` are equal copies in the CUDA module, and `w13` and `w2` their values in f32.

    In that format, `fp8` has w13 and w2 as they are stored, and then their scales. With `oai` they
    have gpt-oss's activation, and the biases `b13` and `b2`.
    """

    def __init__(self, device, shape, format_name, copies, oai=False):
        hidden, width, experts, _ = shape
        self._device = device
        self.w13 = torch.empty(experts, 2 * width, hidden)
        self.w2 = torch.empty(experts, hidden, width)
        spec = Spec(experts=experts, hidden=hidden, intermediate=width, gated=1, limit=math.inf)
        spec.dtype = DTYPES[torch.bfloat16]
        self.oai = oai
        if oai:
            spec.biased, spec.activation = 1, SWIGLUOAI
            spec.limit, spec.alpha, spec.beta = OAI_LIMIT, OAI_ALPHA, 1
            self.b13 = torch.randn(experts, 2 * width) / 4
            self.b2 = torch.randn(experts, hidden) / 4
        spec.format, spec.group_rows, spec.group_columns, _ = FORMATS[format_name]
        self.handles, size = [c.c_void_p() for _ in range(copies)], c.c_uint64()
        # Only the size of these is wanted.
        sample = c.c_void_p()
        device.call("create_experts", device.handle, c.byref(spec), c.byref(sample), c.byref(size))
        device.function("destroy_experts", None)(sample)
        self._images = torch.empty(copies, size.value, dtype=torch.uint8)
        for handle, images in zip(self.handles, self._images, strict=True):
            memory = c.c_void_p(images.data_ptr())
            device.call("place_experts", device.handle, c.byref(spec), memory, c.byref(handle))
        made = [self._make(format_name, expert) for expert in range(experts)]
        torch.cuda.synchronize()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._store, range(experts), made))
        self._images[1:] = self._images[0]
        if format_name == "fp8":
            self.fp8 = [
                torch.stack([torch.cat([each[name + suffix] for name in names]) for each in made])
                for suffix in ("", "_scales")
                for names in (("gate", "up"), ("down",))
            ]

    def _make(self, format_name, expert):
        gate, up = self.w13[expert].chunk(2)
        tensors = {}
        for name, matrix in {"gate": gate, "up": up, "down": self.w2[expert]}.items():
            tensors[name], scales, values = random_matrix(format_name, *matrix.shape)
            matrix.copy_(values)
            if scales is not None:
                tensors[f"{name}_scales"] = scales
        if self.oai:
            tensors["gate_bias"], tensors["up_bias"] = self.b13[expert].chunk(2)
            tensors["down_bias"] = self.b2[expert]
        return tensors

    def _store(self, expert, tensors):
        on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        source = source_of(on_host)
        self._device.call("store_expert", self.handles[0], c.c_int64(expert), c.byref(source))

    def release(self):
        for handle in self.handles:
            self._device.function("destroy_experts", None)(handle)
