"""What a quantised checkpoint needs of transformers, which still loads its other modules."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from safetensors import safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import Mxfp4Config

from expertd._core._types import Error
from expertd.integrations.transformers._bypass import wrap
from expertd.integrations.transformers._dequantise import METHODS, dequantised

_SCALE = re.compile(r"(?P<module>.+)\.(?P<kind>weight_scale(?:_inv)?)")
_hidden: ContextVar[bool] = ContextVar("hidden", default=False)


def dequantises(stored: dict[str, Any] | None) -> bool:
    """Whether the adapter, and not transformers, deals with a checkpoint of these settings."""
    # hf_quant_config.json names no method, and vLLM has names such as modelopt_fp4.
    return stored is not None and stored.get("quant_method", "modelopt").startswith(METHODS)


def loading_options(stored: dict[str, Any] | None, given: object) -> dict[str, Any]:
    """Keywords for transformers, from the checkpoint's quantization_config and the caller's."""
    if stored is None and given is not None:
        raise Error(
            "UNIMPLEMENTED",
            "quantization_config cannot be used with expertd: the daemon would not quantise "
            "this checkpoint's experts; start it with --quantize",
        )
    if dequantises(stored) and given is not None:
        raise Error(
            "UNIMPLEMENTED",
            "quantization_config cannot be used with this checkpoint: expertd dequantises the "
            "modules that stay in this process",
        )
    if stored and not dequantises(stored) and stored["quant_method"] not in AUTO_QUANTIZER_MAPPING:
        raise Error(
            "UNIMPLEMENTED",
            f"transformers would ignore the quant_method {stored['quant_method']!r}",
        )
    if stored is not None and stored.get("quant_method") == "mxfp4":
        # Only experts are MXFP4. This leaves nothing to do, and spares the fetching of kernels.
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    return {}


def _get_quantiser(
    stock: Callable[..., Any], config: PreTrainedConfig, *args: Any, **kwargs: Any
) -> Any:
    if _hidden.get():
        for part in config, config.get_text_config(decoder=True):
            vars(part).pop("quantization_config", None)
    return stock(config, *args, **kwargs)


def install() -> None:
    wrap(modeling_utils, "get_hf_quantizer", _get_quantiser)


@contextlib.contextmanager
def quantisation_hidden(stored: dict[str, Any] | None) -> Iterator[None]:
    """Within it, transformers takes a checkpoint that the adapter dequantises for a plain one."""
    token = _hidden.set(dequantises(stored))
    try:
        yield
    finally:
        _hidden.reset(token)


def settings_of(config: PreTrainedConfig, stored: dict[str, Any] | None) -> str:
    """The config as JSON, with the quantisation that was hidden from it."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return json.dumps(settings | ({"quantization_config": stored} if dequantises(stored) else {}))


def dequantising_loader(stock: type[PreTrainedModel], stored: dict[str, Any]) -> Any:
    """A `_load_pretrained_model` that gives transformers plain weights."""

    def load(model: Any, _: None, files: list[str], options: Any, *args: Any, **kwargs: Any) -> Any:
        if "disk" in (options.device_map or {}).values():
            raise Error("UNIMPLEMENTED", "modules that are left on disk would not be dequantised")
        with contextlib.ExitStack() as stack:
            opened = [stack.enter_context(safe_open(file, "pt")) for file in files]
            slices = {name: file.get_slice(name) for file in opened for name in file.keys()}  # noqa: SIM118
            plain = dequantised(slices, stored)
            return stock._load_pretrained_model(model, plain, files, options, *args, **kwargs)

    return staticmethod(load)


def _tail(name: str) -> str:
    """From "layers." on, since the checkpoint and the model may differ before that."""
    return name[max(name.find("layers."), 0) :]


def check_local_scales(model: nn.Module, tensor_names: Iterable[str]) -> None:
    """Refuses FP8 matrices that stay in `model` and that transformers would scale wrongly."""
    settings = getattr(model.config, "quantization_config", None)
    if getattr(settings, "quant_method", None) not in ("fp8", "mxfp8"):
        return
    linears = {_tail(n): m for n, m in model.named_modules() if isinstance(m, nn.Linear)}
    block = settings is not None and settings.dequantize and settings.weight_block_size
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
        if block and any(n > size and n % size for n, size in zip(shape, block, strict=True)):
            raise Error(
                "UNIMPLEMENTED",
                f"transformers cannot dequantise with {name}: it takes blocks to be of one size, "
                f"but the matrix is {shape}",
            )
