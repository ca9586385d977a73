"""Refuses `experts_implementation="expertd"` for experts that would not reach the daemon.

transformers accepts an implementation for any model, and ignores it in modules that do not use its
experts interface: those of some families, and those that a quantiser or a Hub kernel puts in. It
has no hook for this, so the three methods after which such a module can appear are wrapped. They
act only on a model that asks for "expertd".
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from expertd._core._types import Error
from expertd.integrations.transformers._blocks import StandIn


class _Block(threading.local):
    served = False  # Whether the block that this thread is running has called the daemon.


_block = _Block()


def note_served() -> None:
    _block.served = True


def _refuse(module: nn.Module, cause: str) -> NoReturn:
    raise Error(
        "UNIMPLEMENTED",
        f'experts_implementation="expertd" cannot serve {type(module).__name__}, {cause}',
    )


def _require_interface(experts: nn.Module) -> None:
    # `use_experts_implementation` sets this attribute. PEFT wraps such a module in another.
    if any(hasattr(part, "is_concatenated") for part in experts.modules()):
        return
    advice = "use expertd.transformers.from_pretrained"
    if "Mxfp4" in type(experts).__name__:
        advice += ", or load with quantization_config=Mxfp4Config(dequantize=True)"
    _refuse(experts, f"which does not use transformers' experts interface; {advice}")


def _routed_experts(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each as its block and its name there. Models within `module` have configs of their own."""
    for name, child in module.named_children():
        kind = type(child).__name__
        if isinstance(child, (PreTrainedModel, StandIn)):
            continue
        if name == "experts" or (kind.endswith("Experts") and "Shared" not in kind):
            yield module, name
        else:
            yield from _routed_experts(child)


class _Watch:
    """A block's hooks, for what changes after loading: its experts, or its own `forward`."""

    def __init__(self, config: PreTrainedConfig, name: str) -> None:
        self._config = config
        self._name = name

    def before(self, block: nn.Module, args: object) -> None:
        if self._config._experts_implementation == "expertd":
            _begin(getattr(block, self._name))

    def after(self, block: nn.Module, args: object, output: object) -> None:
        if self._config._experts_implementation == "expertd":
            _end(block)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(experts: nn.Module) -> None:
    _require_interface(experts)
    _block.served = False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end(block: nn.Module) -> None:
    if not _block.served:
        _refuse(block, "which ran without transformers' experts interface, as a Hub kernel does")


def _models_in(model: nn.Module) -> list[PreTrainedModel]:
    return [part for part in model.modules() if isinstance(part, PreTrainedModel)]


def _guard(model: PreTrainedModel) -> None:
    if model.config._experts_implementation != "expertd":
        return
    for block, name in _routed_experts(model):
        _require_interface(getattr(block, name))
        if not hasattr(block, "_expertd_watch"):
            watch = vars(block)["_expertd_watch"] = _Watch(model.config, name)
            block.register_forward_pre_hook(watch.before)
            block.register_forward_hook(watch.after)


def _post_init(stock: Callable[..., None], model: PreTrainedModel) -> None:
    _guard(model)
    stock(model)


def _preprocess_model(
    stock: Callable[..., Any], quantiser: HfQuantizer, model: Any, *args: Any, **kwargs: Any
) -> Any:
    result = stock(quantiser, model, *args, **kwargs)
    for part in _models_in(model):
        _guard(part)
    return result


def _asked_of(part: PreTrainedModel, model: PreTrainedModel, request: object) -> object:
    """A request is one name for all parts, or names by sub-config with "" for the model's own."""
    if not isinstance(request, dict):
        return request
    for key in model.config.sub_configs:
        if getattr(model.config, key, None) is part.config:
            return request.get(key)
    return request.get("")


def _set_experts_implementation(
    stock: Callable[..., None], model: PreTrainedModel, experts_implementation: object
) -> None:
    parts = [
        part
        for part in _models_in(model)
        if _asked_of(part, model, experts_implementation) == "expertd"
    ]
    found = [(part, getattr(*place)) for part in parts for place in _routed_experts(part)]
    for _, experts in found:
        _require_interface(experts)
    stock(model, experts_implementation)
    for part, _ in found:
        if part.config._experts_implementation != "expertd":
            _refuse(part, "which transformers does not switch; ask for it in from_pretrained")
    for part in parts:
        _guard(part)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, method)


@functools.cache
def install() -> None:
    wrap(PreTrainedModel, "post_init", _post_init)
    wrap(PreTrainedModel, "set_experts_implementation", _set_experts_implementation)
    wrap(HfQuantizer, "preprocess_model", _preprocess_model)
