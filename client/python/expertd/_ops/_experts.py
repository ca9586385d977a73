"""Resident experts, alone or as a whole layer."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, Literal

from expertd import _native
from expertd._core import _arrays
from expertd._core._arrays import Array, DType, adopt, empty_like
from expertd._core._types import CallOptions, Error, LayerRef, layer_scalars
from expertd._ops._calls import Caller, choose, new_routing, pair
from expertd._torch._tracing import untraced

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The values are those of the enumerations in expertd.v1.
_LAYOUTS = {"gate_first": 0, "up_first": 1, "interleaved": 2, "no_gate": 3}
_FORMATS = _native.weight_formats
_FLOATS = {"float32": 1, "float16": 2, "bfloat16": 3}
_ACTIVATIONS = {
    "silu": 0,
    "gelu": 1,
    "gelu_tanh": 2,
    "gelu_pytorch_tanh": 2,
    "relu2": 3,
    "swigluoai": 4,
    "swiglustep": 5,
    "situ": 6,
}


def _new_output(x: Array, dtype: DType | None) -> Array:
    x = adopt("x", x)
    return empty_like(x, x.shape, dtype)


def _infer_format(tensors: dict[str, Array | None]) -> str:
    weights, scales = (
        None if tensor is None else _arrays.dtype_name(tensor.dtype)
        for tensor in (tensors["w13"], tensors["w13_scale"])
    )
    exponents = scales in ("uint8", "float8_e8m0fnu")
    if weights in ("float8_e4m3fn", "float8_e4m3fnuz"):
        return "mxfp8" if exponents else "fp8"
    if weights != "uint8":
        return {"int32": "int4", "int8": "int8"}.get(str(weights), "plain")
    if scales == "float8_e4m3fn" or tensors["w13_global_scale"] is not None:
        return "nvfp4"
    if exponents:
        return "mxfp4"
    raise Error("INVALID_ARGUMENT", "w13 is uint8, which several formats take: give format")


def _as_sent(name: str, tensor: Array | None, format: str) -> Array | None:
    """The protocol has no dtype for signed bytes or bare exponents, so they travel as uint8.

    That holds only where the format reads those bytes so. Elsewhere they would mean other numbers.
    """
    signed = format == "int8" and name in ("w13", "w2")
    exponents = format.startswith("mx") and name in ("w13_scale", "w2_scale")
    dtype = None if tensor is None else _arrays.dtype_name(tensor.dtype)
    if (signed and dtype == "int8") or (exponents and dtype == "float8_e8m0fnu"):
        return _arrays.reinterpret(tensor, "uint8")
    return tensor


class Experts:
    """Resident weights, made by `Client.load_experts`. They are freed with this object."""

    def __init__(self, native: _native.Experts) -> None:
        self.handle = native.handle
        self.info = native.info
        self._release = weakref.finalize(self, native.release)
        self._release.atexit = False  # The lease ends then.

    def release(self) -> None:
        self._release()


class ExpertOps(Caller):
    def __init__(self, session: _native.Session) -> None:
        super().__init__(session)
        self._top_k: dict[LayerRef, int] = {}

    @untraced
    def load_experts(
        self,
        w13: Array,
        w2: Array,
        *,
        activation: str = "silu",
        b13: Array | None = None,
        b2: Array | None = None,
        layout: Literal["gate_first", "up_first", "interleaved", "no_gate"] = "gate_first",
        limit: float | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        linear_beta: float | None = None,
        format: Literal["plain", "fp8", "mxfp8", "int8", "mxfp4", "nvfp4", "int4"] | None = None,
        w13_scale: Array | None = None,
        w2_scale: Array | None = None,
        w13_zeros: Array | None = None,
        w2_zeros: Array | None = None,
        w13_global_scale: Array | None = None,
        w2_global_scale: Array | None = None,
        group_size: int = 0,
        dtype: DType | None = None,
        first_expert: int = 0,
        global_experts: int = 0,
        device: str | None = None,
        timeout: float | None = None,
    ) -> Experts:
        """Copies w13 [E, 2I, H] and w2 [E, H, I] into the daemon.

        They are bfloat16, float16 or, on a CPU, float32; or else quantised, with scales, and then
        stay so. `format` follows from the dtypes, unless uint8 weights have float scales. `dtype`
        is that of the activations.
        """
        given = {
            "w13": w13,
            "w2": w2,
            "b13": b13,
            "b2": b2,
            "w13_scale": w13_scale,
            "w2_scale": w2_scale,
            "w13_zeros": w13_zeros,
            "w2_zeros": w2_zeros,
            "w13_global_scale": w13_global_scale,
            "w2_global_scale": w2_global_scale,
        }
        tensors = {name: _arrays.on_host(name, tensor) for name, tensor in given.items()}
        form = format or _infer_format(tensors)
        number = choose("format", _FORMATS, form)
        native = self._session.load_experts(
            tuple(_as_sent(name, tensor, form) for name, tensor in tensors.items()),
            choose("activation", _ACTIVATIONS, activation),
            limit,
            alpha,
            beta,
            linear_beta,
            choose("layout", _LAYOUTS, layout),
            str(device or ""),
            first_expert,
            global_experts,
            number,
            0 if dtype is None else choose("dtype", _FLOATS, _arrays.dtype_name(dtype)),
            group_size,
            timeout,
        )
        return Experts(native)

    def fused_moe(
        self,
        x: Array,
        experts: Experts | LayerRef,
        topk_weights: Array,
        topk_ids: Array,
        *,
        expert_map: Array | None = None,
        apply_router_weight_on_input: bool = False,
        out: Array | None = None,
        out_dtype: DType | None = None,
        **options: Unpack[CallOptions],
    ) -> Array:
        """Runs loaded experts, or a layer's routed experts, on x [T, H]. An id of -1 is skipped.

        A new output has x's dtype, unless `out_dtype` is float32.
        """
        target: tuple[int | None, str, int, int, int]
        if isinstance(experts, Experts):
            target = (experts.handle, "", 0, 0, 0)
        elif isinstance(experts, LayerRef):
            target = (None, *layer_scalars(experts))
        else:
            raise TypeError(f"experts is of type {type(experts).__name__}, not Experts or LayerRef")
        if out is None:
            out = _new_output(x, out_dtype)
        inputs = (x, topk_weights, topk_ids, expert_map)
        on_input = bool(apply_router_weight_on_input)
        self._run("fused_moe", inputs, (out,), options, *target, on_input)
        return out

    def moe_layer(
        self,
        x: Array,
        layer: int | LayerRef,
        *,
        router_input: Array | None = None,
        input_ids: Array | None = None,
        is_padding: Array | None = None,
        skip_shared_experts: bool = False,
        out: Array | None = None,
        out_dtype: DType | None = None,
        return_routing: bool = False,
        routing_out: tuple[Array, Array] | None = None,
        **options: Unpack[CallOptions],
    ) -> Any:
        """Runs a layer's router, experts and shared experts on x [T, H].

        Returns the output, or with `return_routing` the output, the weights and the ids. The last
        two are also written to `routing_out`, if that is given. `input_ids` [T] are the tokens'
        ids, which only a layer whose `routing` is "token_ids" reads. Where the bools `is_padding`
        [T] are true, the router picks no expert.
        """
        model, number, shard, shards = layer_scalars(layer)
        if out is None:
            out = _new_output(x, out_dtype)
        if routing_out is not None:
            outputs = (out, *pair(routing_out))
        elif return_routing:
            outputs = (out, *new_routing("x", x, self._top_k_of(LayerRef(number, model))))
        else:
            outputs = (out, None, None)
        scalars = (model, number, shard, shards, False, bool(skip_shared_experts), False)
        inputs = (x, router_input, None, None, input_ids, is_padding)
        self._run("moe_layer", inputs, outputs, options, *scalars)
        return outputs if return_routing else out

    def route_layer(
        self,
        x: Array,
        layer: int | LayerRef,
        *,
        router_input: Array | None = None,
        input_ids: Array | None = None,
        out: tuple[Array, Array] | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Array, Array]:
        """Runs a layer's router alone on x [T, H]: weights [T, K] and ids [T, K]."""
        ref = layer if isinstance(layer, LayerRef) else LayerRef(layer)
        out = new_routing("x", x, self._top_k_of(ref)) if out is None else pair(out)
        scalars = (*layer_scalars(ref), True, False, False)
        inputs = (x, router_input, None, None, input_ids, None)
        self._run("moe_layer", inputs, (None, *out), options, *scalars)
        return out

    @untraced
    def _top_k_of(self, ref: LayerRef) -> int:
        """0 for a layer that the daemon lacks, and will refuse."""
        if (known := self._top_k.get(ref)) is not None:
            return known
        models = self._session.models()
        # The empty name can only be the first one's.
        named = (model for model in models if ref.model in ("", model.name, model.fingerprint))
        layers = next((model.layers for model in named), ())
        top_k = next((layer.top_k for layer in layers if layer.layer == ref.layer), 0)
        # Among several models, the empty name may stand for none yet.
        if top_k and (ref.model or len(models) == 1):
            self._top_k[ref] = top_k
        return top_k
