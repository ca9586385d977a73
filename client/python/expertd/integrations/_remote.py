"""A layer's experts in the daemon, as torch ops. The frontends' adapters are built on these.

Being ops, they are opaque to torch.compile, and a backward pass through them fails instead of
dropping the gradient. They are stream-ordered within a step, and when captured in a CUDA graph.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable

import torch

from expertd._client import Client
from expertd._core import _arrays
from expertd._core._types import ExpertsInfo, LayerRef
from expertd._ops._experts import Experts
from expertd.integrations import _drain, _steps

# An op's arguments cannot be objects, so it is given a key.
_remotes: weakref.WeakValueDictionary[int, Remote] = weakref.WeakValueDictionary()
_keys = itertools.count()


class Remote:
    """Takes x [T, H] of any float dtype, and returns that dtype on x's device."""

    def __init__(
        self,
        client: Client,
        target: Experts | LayerRef,
        info: ExpertsInfo,
        routing: str = "frontend",
    ) -> None:
        self.client = client
        self.target = target
        self.info = info
        self.routing = routing  # As in `Layer`.
        self.dtype: torch.dtype = getattr(torch, info.dtype)
        self.capturable = client.orders_streams and not _arrays.torch_drives_other_gpus()
        self.key = next(_keys)
        _remotes[self.key] = self
        _drain.install()

    def __deepcopy__(self, memo: object) -> Remote:
        """Copies of a model share its experts."""
        return self

    def __reduce__(self) -> str:
        raise TypeError("a model whose experts are in expertd cannot be pickled; load it again")

    def __repr__(self) -> str:
        return f"{self.target} on {self.info.device} at {self.client.address}"

    def layer(self, x: torch.Tensor, input_ids: torch.Tensor | None = None) -> torch.Tensor:
        """Router, experts and shared experts. Some layers route by `input_ids` [T]."""
        op = _capturable_layer if self.capturable else _blocking_layer
        return op(self.key, x, input_ids)

    def experts(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, *, on_input: bool = False
    ) -> torch.Tensor:
        """The routed experts alone, for weights and ids [T, K]. An id of -1 is skipped."""
        op = _capturable_experts if self.capturable else _blocking_experts
        return op(self.key, x, weights, ids, on_input)

    def check(self, result: torch.Tensor) -> None:
        """Waits for the stream that makes `result`, and raises if a call on the way has failed."""
        if torch.compiler.is_compiling():
            _check_op(self.key, result)
        else:
            _check(self.key, result)


def _operands(remote: Remote, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """x in the daemon's dtype, and an output that is rounded only once on its way to x's."""
    _drain.note(x)
    out = x.new_empty(x.shape, dtype=x.dtype if x.dtype == remote.dtype else torch.float32)
    return x.to(remote.dtype), out


def _moe_layer(key: int, x: torch.Tensor, input_ids: torch.Tensor | None) -> torch.Tensor:
    remote = _remotes[key]
    assert isinstance(remote.target, LayerRef)
    served, out = _operands(remote, x)
    remote.client.moe_layer(
        served, remote.target, input_ids=input_ids, out=out, stream_ordered=_steps.within()
    )
    return out.to(x.dtype)


def _fused_moe(
    key: int, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, on_input: bool
) -> torch.Tensor:
    remote = _remotes[key]
    served, out = _operands(remote, x)
    remote.client.fused_moe(
        served,
        remote.target,
        weights.float(),
        ids,
        apply_router_weight_on_input=on_input,
        out=out,
        stream_ordered=_steps.within(),
    )
    return out.to(x.dtype)


def _output_like_x(key: int, x: torch.Tensor, *others: object) -> torch.Tensor:
    return x.new_empty(x.shape)


def _register(
    name: str, run: Callable[..., torch.Tensor], *tags: torch.Tag
) -> Callable[..., torch.Tensor]:
    op = torch.library.custom_op(f"expertd::{name}", run, mutates_args=(), tags=tags)
    op.register_fake(_output_like_x)
    return op


# torch.compile leaves an op with this tag out of its CUDA graphs.
_UNSAFE = torch.Tag.cudagraph_unsafe
_blocking_layer = _register("moe_layer", _moe_layer, _UNSAFE)
_blocking_experts = _register("fused_moe", _fused_moe, _UNSAFE)
_capturable_layer = _register("moe_layer_capturable", _moe_layer)
_capturable_experts = _register("fused_moe_capturable", _fused_moe)


def _check(key: int, result: torch.Tensor) -> None:
    remote = _remotes[key]
    step = _steps.take_unchecked()
    if _steps.wait_for(result, interruptibly=remote.capturable):
        remote.client.check()
        if step is not None:
            step.passed = True


# It claims to write `result`, so that a compiler neither drops it nor moves it past a reader.
_check_op = torch.library.custom_op(
    "expertd::check", _check, mutates_args=("result",), tags=[_UNSAFE]
)
