"""vLLM's MoE layers, with their experts in the daemon.

vLLM builds each layer from a `RoutedExperts`, which holds the weights, and a `MoERunner`, which
runs the router, those experts and the shared experts. Both are replaced through `register_oot`.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import maybe_get_oot_by_class
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, MoERunner, RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

from expertd._core._types import Error
from expertd.integrations._daemon import DaemonLayer
from expertd.integrations.vllm import _ranks
from expertd.integrations.vllm._settings import LOAD_FORMATS

SPLITTING_OP = "vllm::expertd_splitting_layer"

# Gives the daemon's layer of a number, if it has one, for a rank's index and the number of ranks.
_Source = Callable[[int, tuple[int, int]], DaemonLayer | None]
_source: ContextVar[_Source | None] = ContextVar("source")


@contextlib.contextmanager
def built_from(source: _Source | None) -> Iterator[None]:
    """The MoE layers that are built within take their experts from `source`, or keep their own."""
    # vLLM looks a replacement up by the name of the class, and some models have a subclass.
    for base in RoutedExperts, *RoutedExperts.__subclasses__():
        if not issubclass(base, _Experts) and maybe_get_oot_by_class(base) is base:
            replacement = type(f"Expertd{base.__name__}", (_Experts, base), {})
            RoutedExperts.register_oot(replacement, name=base.__name__)
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


def daemon_layer(module: torch.nn.Module) -> DaemonLayer | None:
    """For a runner whose experts are the daemon's."""
    method = module.routed_experts.quant_method if isinstance(module, MoERunner) else None
    return method.layer if isinstance(method, ExpertdMethod) else None


def _in_piecewise_capture(x: torch.Tensor) -> bool:
    return (
        x.is_cuda
        and torch.cuda.is_current_stream_capturing()
        and get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
    )


class _Experts:
    """Mixed into a `RoutedExperts`. The checkpoint's quantisation concerns only the daemon."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        source = _source.get(None)
        if source is None:
            return super()._get_quant_method(prefix, quant_config, moe_config)  # type: ignore[misc]
        layer = source(extract_layer_index(prefix), _ranks.rank_of(moe_config))
        if layer is None:
            raise Error("NOT_FOUND", f"the daemon has no experts for {prefix}")
        _ranks.agree(layer)
        moe_config.is_lora_enabled = False
        return ExpertdMethod(moe_config, layer)


class ExpertdMethod(FusedMoEMethodBase):
    """Allocates nothing, and has the daemon run the experts that vLLM's router has picked."""

    def __init__(self, moe: Any, layer: DaemonLayer) -> None:
        super().__init__(moe)
        self.layer = layer

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, *_: Any, **__: Any
    ) -> None:
        experts = self.layer.info.experts
        wanted = [self.moe.num_experts, hidden_size, self.moe.intermediate_size]
        held = [experts.global_experts, experts.hidden, experts.intermediate]
        if wanted != held:
            raise Error(
                "FAILED_PRECONDITION",
                f"{layer.layer_name} has [E, H, I] = {wanted}, but the daemon's layer has {held}",
            )

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        # A runner that is given further arguments, as DeepSeek-V4's is, has no op to split at.
        if self.layer.needs_daemon and _in_piecewise_capture(x):
            if get_pp_group().world_size > 1:
                raise Error(
                    "UNIMPLEMENTED",
                    f"a piecewise graph would hold {layer.layer_name}, whose failures a pipeline "
                    "cannot check; pass --enforce-eager",
                )
            self.layer.daemon.in_piecewise_graphs = True
        out = x.new_empty(x.shape)
        on_input = layer.apply_router_weight_on_input
        self.layer.fused_moe(x, out, topk_weights, topk_ids, on_input=on_input)
        return out


class ExpertdRunner(MoERunner):
    """Makes the layer one op, which where possible is one call: the daemon's whole layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        try:
            _source.get()
        except LookupError:
            raise Error(
                "UNIMPLEMENTED",
                f"expertd's loader did not build {self.layer_name}; "
                f"--load-format must be one of {', '.join(LOAD_FORMATS)}",
            ) from None
        config = get_current_vllm_config()
        self._layer = layer = daemon_layer(self)
        self.splits = layer is not None and layer.needs_daemon
        self.whole = layer is not None and self._can_hand_over(layer, config)
        # In piecewise graphs that are made without torch.compile, this ends a piece.
        self.run = eager_break_during_capture(self._run) if self.splits else self._run
        pads = config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        self._skips_padding = pads and envs.VLLM_MOE_SKIP_PADDING

    def _can_hand_over(self, layer: DaemonLayer, config: Any) -> bool:
        """Whether the daemon's whole layer computes what this runner does, and is no slower."""
        info = layer.info
        scale = self.routed_scaling_factor * self.routed_experts.routed_scaling_factor
        return (
            info.routing == "scores"
            # Each rank has only its part of the shared experts' result to add.
            and layer.ranks == 1
            # Otherwise the model scales the runner's result itself.
            and math.isclose(scale, info.routed_scale, rel_tol=1e-6)
            # The router and the shared experts are faster on vLLM's GPU than on the daemon's CPU.
            and (
                config.device_config.device_type == "cpu"
                or not info.experts.device.startswith("cpu")
            )
            # Such a function may route on another tensor than the experts' input, as Gemma's does.
            and self.routed_experts.custom_routing_function is None
            # Otherwise the model itself adds shared experts, or projects to latent ones.
            and (self.shared_experts is not None) == (info.shared_intermediate > 0)
            and info.hidden == info.experts.hidden
            # In float16, vLLM may divide the layer by this scale, to multiply it back later.
            and (self.routed_scaling_factor == 1 or self.moe_config.in_dtype != torch.float16)
            # An adapter may change the router or the shared experts.
            and config.lora_config is None
            and not config.aux_output_config.enable_return_routed_experts
        )

    def forward(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if args or kwargs or not (self.whole or self.splits):
            own: torch.Tensor = super().forward(hidden_states, router_logits, *args, **kwargs)
            return own
        # The op writes to a given tensor, since the next piece of a graph reads a fixed address.
        result = hidden_states.new_empty(hidden_states.shape)
        op = torch.ops.vllm.expertd_splitting_layer if self.splits else torch.ops.vllm.expertd_layer
        # Logits that nothing reads are not computed under torch.compile.
        op(hidden_states, None if self.whole else router_logits, result, self._encode_layer_name())
        return result

    def _encode_layer_name(self) -> Any:
        """The parent may count the layers as they run instead, which whole ones would upset."""
        return _encode_layer_name(self.layer_name)

    def _run(self, x: torch.Tensor, router_logits: torch.Tensor | None, out: torch.Tensor) -> None:
        if router_logits is not None:
            out.copy_(super().forward(x, router_logits))
            return
        # A graph's batch is padded with rows of garbage, each of which would have experts read.
        mask = get_forward_context().is_padding if self._skips_padding else None
        tokens = x.shape[0]
        assert self._layer is not None
        self._layer.moe_layer(x, out, None if mask is None or len(mask) < tokens else mask[:tokens])


def _run_layer(
    x: torch.Tensor, router_logits: torch.Tensor | None, out: torch.Tensor, name: LayerNameType
) -> None:
    """torch.compile takes `name` as an input, so layers that are alike are compiled once."""
    get_forward_context().no_compile_layers[_resolve_layer_name(name)].run(x, router_logits, out)


def install() -> None:
    MoERunner.register_oot(ExpertdRunner)
    # The same op by two names, so that a graph can be split only at layers that need the daemon.
    for name in "expertd_layer", "expertd_splitting_layer":
        direct_register_custom_op(name, _run_layer, ["out"], fake_impl=lambda *_: None)
