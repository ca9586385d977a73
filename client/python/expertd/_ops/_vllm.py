"""vLLM's MoE ops, under its names and in its argument order."""

from __future__ import annotations

from typing import Any

from expertd._core._arrays import Array, adopt, as_float32
from expertd._core._types import Error
from expertd._ops._all import Ops
from expertd._ops._calls import choose
from expertd._ops._vllm_indexer import VllmIndexerOps


def slots_per_token(name: str, array: Array) -> int:
    shape = adopt(name, array).shape
    if len(shape) != 2:
        raise Error("INVALID_ARGUMENT", f"{name} has shape {list(shape)}, but must be [T, K]")
    return int(shape[1])


def _per_slot(inv_permuted_idx: Array, name: str, like: Array, topk: int) -> Array:
    """vLLM's flat [T * K] index as the [T, K] view that expertd takes."""
    if (k := slots_per_token(name, like)) != topk:
        raise Error("INVALID_ARGUMENT", f"topk is {topk}, but {name} has {k} columns")
    index = adopt("inv_permuted_idx", inv_permuted_idx)
    return index.reshape(like.shape) if index.shape == (like.shape[0] * k,) else index


class VllmOps(VllmIndexerOps):
    """Outputs are written in place, but for those of `grouped_topk` and the logits ops."""

    def __init__(self, client: Ops) -> None:
        self._client = client

    def _route(self, weights: Array, ids: Array, logits: Array, **keywords: Any) -> None:
        k = slots_per_token("topk_weights", weights)
        self._client.route(logits, k, out=(weights, ids), **keywords)

    def topk_softmax(
        self,
        topk_weights: Array,
        topk_indices: Array,
        token_expert_indices: Array,
        gating_output: Array,
        renormalize: bool = False,
        bias: Array | None = None,
        is_padding: Array | None = None,
    ) -> None:
        self._route(
            topk_weights,
            topk_indices,
            gating_output,
            token_expert_indices=token_expert_indices,
            renormalize=renormalize,
            bias=bias,
            is_padding=is_padding,
        )

    def topk_sigmoid(
        self,
        topk_weights: Array,
        topk_indices: Array,
        token_expert_indices: Array,
        gating_output: Array,
        renormalize: bool = False,
        bias: Array | None = None,
        routed_scaling_factor: float = 1.0,
        is_padding: Array | None = None,
    ) -> None:
        self._route(
            topk_weights,
            topk_indices,
            gating_output,
            token_expert_indices=token_expert_indices,
            scoring="sigmoid",
            renormalize=renormalize,
            bias=bias,
            scale=routed_scaling_factor,
            is_padding=is_padding,
        )

    def topk_softplus_sqrt(
        self,
        topk_weights: Array,
        topk_indices: Array,
        token_expert_indices: Array,
        gating_output: Array,
        renormalize: bool = False,
        routed_scaling_factor: float = 1.0,
        bias: Array | None = None,
        input_ids: Array | None = None,
        tid2eid: Array | None = None,
        is_padding: Array | None = None,
    ) -> None:
        self._route(
            topk_weights,
            topk_indices,
            gating_output,
            token_expert_indices=token_expert_indices,
            scoring="sqrt_softplus",
            renormalize=renormalize,
            scale=routed_scaling_factor,
            bias=bias,
            # vLLM passes the token ids to every layer, with a table or not.
            input_ids=None if tid2eid is None else input_ids,
            tid2eid=tid2eid,
            is_padding=is_padding,
        )

    def grouped_topk(
        self,
        scores: Array,
        n_group: int,
        topk_group: int,
        topk: int,
        renormalize: bool,
        routed_scaling_factor: float,
        bias: Array | None,
        scoring_func: int = 0,
    ) -> tuple[Array, Array]:
        """`scoring_func` is 0 for scores that are ready, and 1 to apply a sigmoid."""
        return self._client.route(
            scores,
            topk,
            scoring=choose("scoring_func", {0: "none", 1: "sigmoid"}, scoring_func),
            n_group=n_group,
            topk_group=topk_group,
            renormalize=renormalize,
            scale=routed_scaling_factor,
            bias=as_float32("bias", bias),
        )

    def moe_align_block_size(
        self,
        topk_ids: Array,
        num_experts: int,
        block_size: int,
        sorted_token_ids: Array,
        experts_ids: Array,
        num_tokens_post_pad: Array,
        expert_map: Array | None = None,
    ) -> None:
        out = (sorted_token_ids, experts_ids, num_tokens_post_pad)
        self._client.moe_align_block_size(
            topk_ids, num_experts, block_size, expert_map=expert_map, drop_invalid_ids=True, out=out
        )

    def moe_permute(
        self,
        input: Array,
        topk_ids: Array,
        token_expert_indices: Array,
        expert_map: Array | None,
        n_expert: int,
        n_local_expert: int,
        topk: int,
        permuted_input: Array,
        expert_first_token_offset: Array,
        inv_permuted_idx: Array,
        permuted_idx: Array,
    ) -> None:
        """`token_expert_indices` is not read: vLLM always fills it with t * K + k."""
        inverse = _per_slot(inv_permuted_idx, "topk_ids", topk_ids, topk)
        self._client.moe_permute(
            input,
            topk_ids,
            n_expert,
            num_local_experts=n_local_expert,
            expert_map=expert_map,
            drop_invalid_ids=True,
            out=(permuted_input, expert_first_token_offset, inverse, permuted_idx),
        )

    def moe_unpermute(
        self,
        permuted_hidden_states: Array,
        topk_weights: Array,
        inv_permuted_idx: Array,
        expert_first_token_offset: Array | None,
        topk: int,
        hidden_states: Array,
    ) -> None:
        self._client.moe_unpermute(
            permuted_hidden_states,
            topk_weights,
            _per_slot(inv_permuted_idx, "topk_weights", topk_weights, topk),
            expert_first_token_offset=expert_first_token_offset,
            out=hidden_states,
        )

    def moe_sum(
        self,
        input: Array,
        output: Array,
        topk_ids: Array | None = None,
        expert_map: Array | None = None,
    ) -> None:
        self._client.moe_sum(input, topk_ids=topk_ids, expert_map=expert_map, out=output)
