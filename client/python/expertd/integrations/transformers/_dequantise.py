"""Dequantises the modules that stay in this process, for formats that transformers cannot run.

Those are ModelOpt's, for which it has no code, and GPTQ's, AWQ's and AutoRound's, for which it
needs libraries that would rebuild the experts too. docs/models.md has the tensors' names.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from expertd._core._types import Error

METHODS = ("auto-round", "awq", "gptq", "modelopt")

_Settings = dict[str, Any]
_Tensors = dict[str, torch.Tensor]  # A module's, by the last word of their names.

_PARTS = {"weight", "weight_scale", "weight_scale_2", "qweight", "qzeros", "scales", "g_idx"}
# Of activations and of the KV cache, which both stay 16-bit.
_UNUSED = {"input_scale", "q_scale", "k_scale", "v_scale", "k_bias", "v_bias"}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _refuse(module: str, cause: str) -> NoReturn:
    raise Error("UNIMPLEMENTED", f"{module} cannot be dequantised for transformers: {cause}")


def _group_size(module: str, length: int, groups: int, usual: int) -> int:
    """Of `length` weights in so many groups, of which the last may be partial."""
    for size in usual, length // groups:
        if size > 0 and -(-length // size) == groups and (size == usual or length % size == 0):
            return size
    _refuse(module, f"{groups} scales do not fit a side of {length}")


def _spread(module: str, grid: torch.Tensor, shape: torch.Size, usual: int) -> torch.Tensor:
    """Gives each weight the entry of its group."""
    for axis, length in enumerate(shape):
        size = _group_size(module, length, grid.shape[axis], usual)
        grid = grid.repeat_interleave(size, axis).narrow(axis, 0, length)
    return grid


def _modelopt(module: str, tensors: _Tensors) -> torch.Tensor:
    values, scales = tensors["weight"], tensors["weight_scale"]
    if values.ndim != 2 or (values.dtype == torch.uint8) != (scales.dtype == torch.float8_e4m3fn):
        _refuse(module, "it is none of ModelOpt's FP8, MXFP8, NVFP4 and INT8")
    if values.dtype == torch.uint8:
        codes = torch.stack([values & 15, values >> 4], -1).flatten(1)
        values = torch.tensor([*_E2M1, *(-size for size in _E2M1)])[codes.int()]
        scales = scales.float() * tensors["weight_scale_2"].float()
    elif scales.dtype == torch.uint8:
        scales = (scales.float() - 127).exp2()
    grid = scales.reshape(scales.shape[0] if scales.ndim else 1, -1).float()
    return values.float() * _spread(module, grid, values.shape, 128)


def _fields(words: torch.Tensor, bits: int, *, awq: bool = False) -> torch.Tensor:
    """Splits each i32 of the last dimension. AWQ packs the even fields before the odd ones."""
    places = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]) if awq else torch.arange(32 // bits)
    return (words[..., None] >> (places * bits).int() & (1 << bits) - 1).flatten(-2)


def _integers(module: str, tensors: _Tensors, settings: _Settings) -> torch.Tensor:
    """These formats' tensors are all [inputs, outputs]."""
    words, scales, zeros = tensors["qweight"], tensors["scales"].float(), tensors["qzeros"]
    bits = 32 * zeros.shape[1] // scales.shape[1]
    if bits not in (4, 8):
        _refuse(module, f"it has {bits} bits, but only INT4 and INT8 are supported")
    method = settings["quant_method"]
    layout = settings.get("packing_format") or "auto_round:auto_gptq"
    awq = method == "awq" or (method == "auto-round" and layout.endswith("awq"))
    version = settings.get("checkpoint_format") or settings.get("format")
    if version != "gptq_v2" if method == "gptq" else method != "awq" and layout.endswith("_gptq"):
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)  # GPTQ stores them less one.
    codes = _fields(words, bits, awq=True) if awq else _fields(words.T, bits).T
    groups = tensors.get("g_idx")
    if groups is None or groups.max() <= 0:
        size = _group_size(module, len(codes), len(scales), settings.get("group_size") or 128)
        groups = torch.arange(len(codes)) // size
    return ((codes - _fields(zeros, bits, awq=awq)[groups]) * scales[groups]).T


class _Lazy:
    """Like a slice of a safetensors file, it is read by `[...]`, and only if the model needs it."""

    def __init__(self, decode: Callable[[_Tensors], torch.Tensor], parts: dict[str, Any]) -> None:
        self._decode = decode
        self._parts = parts

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensors = {name: part[...] for name, part in self._parts.items()}
        return self._decode(tensors).contiguous()[index]


def dequantised(stored: dict[str, Any], settings: _Settings) -> dict[str, Any]:
    """From a checkpoint's slices by name, those of the same model unquantised."""
    modules: dict[str, dict[str, Any]] = {}
    for name, tensor in stored.items():
        module, _, part = name.rpartition(".")
        if part not in _UNUSED:
            modules.setdefault(module, {})[part] = tensor
    plain: dict[str, Any] = {}
    for module, parts in modules.items():
        if parts.keys() & (_PARTS - {"weight"}) or "weight_packed" in parts:
            if others := sorted(parts.keys() - _PARTS - {"bias"}):
                _refuse(module, f"it has a {others[0]}")
            decode = (
                functools.partial(_integers, module, settings=settings)
                if "qweight" in parts
                else functools.partial(_modelopt, module)
            )
            bias = parts.pop("bias", None)
            parts = {"weight": _Lazy(decode, parts)} | ({} if bias is None else {"bias": bias})
        plain |= {f"{module}.{part}" if module else part: tensor for part, tensor in parts.items()}
    return plain
