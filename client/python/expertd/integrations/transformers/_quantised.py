"""What a quantised checkpoint needs of transformers, which still loads its other modules."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.utils.quantization_config import Mxfp4Config

from expertd._core._types import Error

_SCALE = re.compile(r"(?P<module>.+)\.(?P<kind>weight_scale(?:_inv)?)")
_FP8_BLOCK = 128


def loading_options(stored: dict[str, Any] | None, given: object) -> dict[str, Any]:
    """Keywords for transformers, from the checkpoint's quantization_config and the caller's."""
    if stored is None and given is not None:
        raise Error(
            "UNIMPLEMENTED",
            "quantization_config cannot be used with expertd: the daemon would not quantise "
            "this checkpoint's experts",
        )
    if stored is not None and stored.get("quant_method") == "mxfp4":
        # Only experts are MXFP4. This leaves nothing to do, and spares the fetching of kernels.
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    return {}


def _tail(name: str) -> str:
    """From "layers." on, since the checkpoint and the model may differ before that."""
    return name[max(name.find("layers."), 0) :]


def check_local_scales(model: nn.Module, tensor_names: Iterable[str]) -> None:
    """Refuses FP8 matrices that stay in `model` and that transformers would scale wrongly."""
    settings = getattr(model.config, "quantization_config", None)
    if getattr(settings, "quant_method", None) != "fp8":
        return
    linears = {_tail(n): m for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    in_blocks = settings is not None and settings.dequantize and settings.weight_block_size
    for name in tensor_names:
        match = _SCALE.fullmatch(_tail(name))
        if match is None or match["module"] not in linears:
            continue
        if match["kind"] == "weight_scale":
            raise Error(
                "UNIMPLEMENTED",
                f"transformers would ignore {name}: with quant_method fp8 it reads only "
                "weight_scale_inv",
            )
        shape = list(linears[match["module"]].weight.shape)
        if in_blocks and any(size > _FP8_BLOCK and size % _FP8_BLOCK for size in shape):
            raise Error(
                "UNIMPLEMENTED",
                f"transformers cannot dequantise with {name}: it takes blocks to be of one size, "
                f"but the matrix is {shape}",
            )
