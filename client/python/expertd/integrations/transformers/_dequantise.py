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
from expertd.integrations._safetensors import is_of_routed_experts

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


def _is_symmetric(settings: _Settings) -> bool:
    """Whether no module has zero points. vLLM and the daemon then ignore the stored ones."""
    if settings["quant_method"] == "awq":
        return settings.get("zero_point") is False
    overrides = settings.get("dynamic") or settings.get("extra_config") or {}
    return all((each or {}).get("sym") is not False for each in (settings, *overrides.values()))


def _packing(settings: _Settings) -> str:
    """One of "awq", "gptq_v2" and "gptq", which stores each zero point less one."""
    if settings["quant_method"] == "awq":
        return "awq"
    if settings["quant_method"] == "gptq":
        return str(settings.get("checkpoint_format") or settings.get("format") or "gptq")
    layout = settings.get("packing_format") or "auto_round:auto_gptq"
    return {"auto_round:auto_awq": "awq", "auto_round:auto_gptq": "gptq"}.get(layout, "gptq_v2")


def _integers(module: str, tensors: _Tensors, settings: _Settings) -> torch.Tensor:
    """These formats' tensors are all [inputs, outputs]."""
    words, scales, zeros = tensors["qweight"], tensors["scales"].float(), tensors["qzeros"]
    bits = 32 * zeros.shape[1] // scales.shape[1]
    if bits not in (4, 8):
        _refuse(module, f"it has {bits} bits, but only INT4 and INT8 are supported")
    packing = _packing(settings)
    if packing not in ("awq", "gptq", "gptq_v2"):
        _refuse(module, f"its layout is {packing!r}")
    if packing == "gptq":
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    awq = packing == "awq"
    codes = _fields(words, bits, awq=True) if awq else _fields(words.T, bits).T
    groups = tensors.get("g_idx")
    if groups is None or groups.max() <= 0:
        size = _group_size(module, len(codes), len(scales), settings.get("group_size") or 128)
        groups = torch.arange(len(codes)) // size
    zero = 1 << bits - 1 if _is_symmetric(settings) else _fields(zeros, bits, awq=awq)[groups]
    return ((codes - zero) * scales[groups]).T


class _Lazy:
    """Like a slice of a safetensors file, it is read by `[...]`, and only if the model needs it."""

    def __init__(self, decode: Callable[[_Tensors], torch.Tensor], parts: dict[str, Any]) -> None:
        self._decode = decode
        self._parts = parts

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensors = {name: part[...] for name, part in self._parts.items()}
        return self._decode(tensors).contiguous()[index]


def _is_quantised(parts: dict[str, Any]) -> bool:
    """Any 8-bit weight counts, as transformers would cast it and ignore its scales."""
    if parts.keys() & (_PARTS - {"weight"}) or "weight_packed" in parts:
        return True
    return "weight" in parts and parts["weight"].get_dtype().startswith(("F8", "I8", "U8"))


def _lazy_weight(module: str, parts: dict[str, Any], settings: _Settings) -> _Lazy:
    if "weight_scale" not in parts:  # FP8 in blocks has the other name, and multiplies too.
        parts = {name.replace("_scale_inv", "_scale"): part for name, part in parts.items()}
    if others := sorted(parts.keys() - _PARTS):
        _refuse(module, f"it has a {others[0]}")
    packed = "qweight" in parts
    needed = {"scales", "qzeros"} if packed else {"weight", "weight_scale"}
    if absent := sorted(needed - parts.keys()):
        _refuse(module, f"it has no {absent[0]}")
    if packed:
        return _Lazy(functools.partial(_integers, module, settings=settings), parts)
    return _Lazy(functools.partial(_modelopt, module), parts)


def dequantised(stored: dict[str, Any], settings: _Settings) -> dict[str, Any]:
    """From a checkpoint's slices by name, those of the same model unquantised.

    The routed experts are left out, as they are the daemon's.
    """
    modules: dict[str, dict[str, Any]] = {}
    for name, tensor in stored.items():
        module, _, part = name.rpartition(".")
        if part not in _UNUSED and not is_of_routed_experts(name):
            modules.setdefault(module, {})[part] = tensor
    plain: dict[str, Any] = {}
    for module, parts in modules.items():
        if _is_quantised(parts):
            bias = {"bias": parts.pop("bias")} if "bias" in parts else {}
            parts = {"weight": _lazy_weight(module, parts, settings)} | bias
        plain |= {f"{module}.{part}" if module else part: tensor for part, tensor in parts.items()}
    return plain
