"""Routing. docs/ops.md gives the steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from expertd._core._arrays import Array
from expertd._core._types import CallOptions
from expertd._ops._calls import Caller, choose, new_routing, pair

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The values are those of the enumerations in expertd.v1.
_SCORINGS = {"softmax": 0, "sigmoid": 1, "sqrt_softplus": 2, "none": 3}
_BIAS_MODES = {"selection": 0, "logits": 1}
_GROUP_SCORINGS = {"auto": 0, "max": 1, "top2_sum": 2}


class RouteOps(Caller):
    def topk_softmax(
        self,
        logits: Array,
        k: int,
        *,
        renormalize: bool = False,
        out: tuple[Array, Array] | None = None,
        token_expert_indices: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Array, Array]:
        """The plain case of `route`: logits [T, E] -> weights [T, K] and ids [T, K]."""
        out = new_routing("logits", logits, k) if out is None else pair(out)
        outputs = (*out, token_expert_indices)
        self._run("topk_softmax", (logits,), outputs, options, k, bool(renormalize))
        return out

    def route(
        self,
        logits: Array,
        k: int,
        *,
        scoring: Literal["softmax", "sigmoid", "sqrt_softplus", "none"] = "softmax",
        renormalize: bool = False,
        bias: Array | None = None,
        bias_mode: Literal["selection", "logits"] = "selection",
        softcap: float = 0.0,
        rank_by_logits: bool = False,
        n_group: int = 0,
        topk_group: int = 0,
        group_scoring: Literal["auto", "max", "top2_sum"] = "auto",
        scale: float = 1.0,
        defer_scale: bool = False,
        expert_scale: Array | None = None,
        is_padding: Array | None = None,
        shared_slots: int = 0,
        input_ids: Array | None = None,
        tid2eid: Array | None = None,
        out: tuple[Array, Array] | None = None,
        token_expert_indices: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Array, Array]:
        """Logits [T, E] -> weights [T, K] float32 and ids [T, K] int32.

        `token_expert_indices`, if given, is a further output, which gets k * T + t.
        """
        out = new_routing("logits", logits, k) if out is None else pair(out)
        self._run(
            "route",
            (logits, bias, expert_scale, is_padding, input_ids, tid2eid),
            (*out, token_expert_indices),
            options,
            k,
            bool(renormalize),
            choose("scoring", _SCORINGS, scoring),
            choose("bias_mode", _BIAS_MODES, bias_mode),
            softcap,
            bool(rank_by_logits),
            n_group,
            topk_group,
            choose("group_scoring", _GROUP_SCORINGS, group_scoring),
            scale,
            bool(defer_scale),
            shared_slots,
        )
        return out
