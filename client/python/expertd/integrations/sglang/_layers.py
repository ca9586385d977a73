"""SGLang's MoE layers, with their routed experts in the daemon.

A `FusedMoE` leaves its weights to a quantisation method, and its arithmetic to that method's runner
core. Both are replaced. SGLang keeps the router and the shared experts.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunner, register_moe_runner_core
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.moe.utils import resolve_moe_runner_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase

from expertd._core._types import Error
from expertd.integrations._daemon import DaemonLayer

_BACKEND = "expertd"

# Gives the daemon's layer of a number.
_Source = Callable[[int], DaemonLayer]
_source: ContextVar[_Source | None] = ContextVar("source", default=None)


@contextlib.contextmanager
def built_from(source: _Source) -> Iterator[None]:
    """The MoE layers that are built within take their experts from `source`."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


class ExpertdMethod(FusedMoEMethodBase):
    """Allocates nothing. The checkpoint's quantisation concerns only the daemon."""

    def __init__(self, layer: DaemonLayer) -> None:
        self.layer = layer

    def create_weights(self, layer: Any, num_experts: int, **_: Any) -> None:
        """SGLang pads the sizes that it passes for its own kernels, but not the tokens."""
        experts = self.layer.info.experts
        wanted, held = [num_experts, layer.hidden_size_unpadded], [experts.experts, experts.hidden]
        if wanted != held:
            raise Error(
                "FAILED_PRECONDITION",
                f"{layer.layer_name} has [E, H] = {wanted}, but the daemon's layer has {held}",
            )

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        if moe_runner_config.no_combine:
            raise Error("UNIMPLEMENTED", f"{layer.layer_name} wants each expert's result apart")
        self.runner = MoeRunner(resolve_moe_runner_backend(_BACKEND), moe_runner_config)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        return self.runner.run(dispatch_output, self.layer)


class ExpertdCore(DispatchMoeRunnerCore):
    """Has the daemon run the experts that SGLang's router has picked."""

    @property
    def runner_backend(self) -> Any:
        return resolve_moe_runner_backend(_BACKEND)

    def run_from_dispatch(
        self, dispatch_output: Any, quant_info: DaemonLayer, runner_config: Any, hooks: Any = None
    ) -> Any:
        x, picks = dispatch_output.hidden_states, dispatch_output.topk_output
        weights, on_input = picks.topk_weights, runner_config.apply_router_weight_on_input
        # SGLang's models leave this factor to the runner on CUDA, and apply it themselves on a CPU.
        scale = (runner_config.routed_scaling_factor or 1) if x.is_cuda else 1
        if scale != 1 and not on_input:
            weights, scale = weights.float() * scale, 1
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        quant_info.fused_moe(x, out, weights, picks.topk_ids, on_input=on_input)
        return StandardCombineInput(out if scale == 1 else out.mul_(scale))


def _build_layer(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if (source := _source.get()) is not None:
        number = inspect.signature(stock).bind(*args, **kwargs).arguments["layer_id"]
        kwargs["quant_method"] = ExpertdMethod(source(number))
    stock(*args, **kwargs)


def _resolve_shared_experts(
    stock: Callable[..., Any], model_class: type, *args: Any, **kwargs: Any
) -> Any:
    """SGLang would otherwise store shared experts as further routed ones."""
    if hasattr(model_class, "shared_experts_fusion_disable_reason"):
        reason = staticmethod(lambda *_: "The routed experts are in expertd.")
        members = {"shared_experts_fusion_disable_reason": reason}
        model_class = type(model_class.__name__, (model_class,), members)
    return stock(model_class, *args, **kwargs)


def install() -> None:
    register_moe_runner_core(_BACKEND, ExpertdCore)


HOOKS: dict[str, Callable[..., Any]] = {
    "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__": _build_layer,
    "sglang.srt.layers.moe.utils.resolve_shared_experts_config": _resolve_shared_experts,
}
