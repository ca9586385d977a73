"""vLLM's MoE ops, under its names and in its argument order."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from expertd._core._arrays import (
    Array,
    adopt,
    alike,
    arange_like,
    as_float32,
    cast,
    framework,
    is_torch,
    widened,
)
from expertd._core._types import Error
from expertd._ops._all import Ops
from expertd._ops._calls import choose, expect, within
from expertd._ops._indexer import shape_of
from expertd._ops._vllm_indexer import VllmIndexerOps

# DeepSeek-V4's image tokens have this many ids in a row.
_IMAGE_TOKEN_IDS = 5
# The score that stands for a logit that is not finite. Twice this is still finite in f32.
_LAST = -(2.0**126)
_MOST_SLOTS_A_TOKEN = 64
_MOST_SLOTS = _MOST_SLOTS_A_TOKEN << 20


def slots_per_token(name: str, array: Array) -> int:
    shape = adopt(name, array).shape
    if len(shape) != 2:
        raise Error("INVALID_ARGUMENT", f"{name} has shape {list(shape)}, but must be [T, K]")
    return int(shape[1])


def token_ids(input_ids: Array, logits: Array) -> Array:
    """Checked against the logits, and on their device."""
    tokens = shape_of("the logits", logits, 2)[0]
    expect("input_ids' length", shape_of("input_ids", input_ids, 1)[0], tokens)
    return alike("input_ids", input_ids, adopt("the logits", logits))


def replace_rows(routing: tuple[Array, Array], chosen: Array, other: tuple[Array, Array]) -> None:
    """Gives the tokens where `chosen` [T] is true the weights and ids that `other` has."""
    for output, replacement in zip(routing, other, strict=True):
        rows = adopt("an output", output)
        kept = cast(alike("an output", rows, replacement), replacement.dtype)
        merged = framework(kept).where(chosen[:, None], replacement, kept)
        rows[...] = alike("an output", merged, rows)


def _sigmoid(logits: Array) -> Array:
    if is_torch(logits):
        return logits.sigmoid()
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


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
        bias_vl: Array | None = None,
        image_sentinel_lo: int = 0,
    ) -> None:
        """Image tokens, whose ids start at `image_sentinel_lo`, are ranked with `bias_vl` instead.

        They use no table. An `image_sentinel_lo` of 0 means that there are none.
        """
        common: dict[str, Any] = {
            "scoring": "sqrt_softplus",
            "renormalize": renormalize,
            "scale": routed_scaling_factor,
            "is_padding": is_padding,
        }
        is_image = None
        if bias_vl is not None and image_sentinel_lo > 0:
            if input_ids is None:
                raise Error("INVALID_ARGUMENT", "bias_vl needs input_ids")
            tokens = token_ids(input_ids, gating_output)
            is_image = (tokens >= image_sentinel_lo) & (
                tokens < image_sentinel_lo + _IMAGE_TOKEN_IDS
            )
            input_ids = framework(tokens).where(is_image, 0, tokens)
        self._route(
            topk_weights,
            topk_indices,
            gating_output,
            token_expert_indices=token_expert_indices,
            bias=bias,
            # vLLM passes the token ids to every layer, with a table or not.
            input_ids=None if tid2eid is None else input_ids,
            tid2eid=tid2eid,
            **common,
        )
        if is_image is not None:
            k = slots_per_token("topk_weights", topk_weights)
            images = self._client.route(gating_output, k, bias=bias_vl, **common)
            replace_rows((topk_weights, topk_indices), is_image, images)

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
        is_padding: Array | None = None,
    ) -> tuple[Array, Array]:
        """`scoring_func` is 0 for scores that are ready, and 1 to apply a sigmoid.

        An input that is not finite ranks last whatever its bias, and has weight 0. A token with no
        other gets weights of 1 / topk, if they are renormalised or there are groups.
        """
        logits = widened("scores", scores)
        arrays = framework(logits)
        ready = (
            _sigmoid(logits)
            if choose("scoring_func", {0: False, 1: True}, scoring_func)
            else logits
        )
        picked, ids = self._client.route(
            arrays.where(arrays.isfinite(logits), ready, _LAST),
            topk,
            scoring="none",
            n_group=n_group,
            topk_group=topk_group,
            bias=as_float32("bias", bias),
            is_padding=is_padding,
        )
        is_last = picked == _LAST
        weights = arrays.where(is_last, 0, picked)
        if renormalize:
            weights /= weights.sum(1)[:, None] + 1e-20
        weights *= routed_scaling_factor
        if renormalize or n_group > 1:
            weights = arrays.where(is_last.all(1)[:, None], 1 / topk, weights)
        return weights, ids

    def moe_align_block_size(
        self,
        topk_ids: Array,
        num_experts: int,
        block_size: int,
        sorted_token_ids: Array,
        experts_ids: Array,
        num_tokens_post_pad: Array,
        expert_map: Array | None = None,
        scatter_idx: Array | None = None,
    ) -> None:
        """`scatter_idx` is a further output: each slot's own index, or -1 if it was dropped."""
        out = (sorted_token_ids, experts_ids, num_tokens_post_pad)
        self._client.moe_align_block_size(
            topk_ids, num_experts, block_size, expert_map=expert_map, drop_invalid_ids=True, out=out
        )
        if scatter_idx is None:
            return
        slots = adopt("scatter_idx", scatter_idx)
        ids = cast(alike("topk_ids", topk_ids, slots), "int64").reshape(-1)
        expect("scatter_idx's size", math.prod(slots.shape), len(ids))
        where, kept = framework(ids).where, (ids >= 0) & (ids < num_experts)
        if expert_map is not None:
            kept &= alike("expert_map", expert_map, slots)[where(kept, ids, 0)] >= 0
        slots[...] = where(kept, arange_like(ids, len(ids)), -1).reshape(slots.shape)

    def batched_moe_align_block_size(
        self,
        max_tokens_per_batch: int,
        block_size: int,
        expert_num_tokens: Array,
        sorted_ids: Array,
        expert_ids: Array,
        num_tokens_post_pad: Array,
    ) -> None:
        """Expert e has the first `expert_num_tokens[e]` of its own `max_tokens_per_batch` slots."""
        (experts,) = shape_of("expert_num_tokens", expert_num_tokens, 1)
        each = within(
            "max_tokens_per_batch", max_tokens_per_batch, 0, _MOST_SLOTS // (experts or 1)
        )
        counts = adopt("expert_num_tokens", expert_num_tokens)
        used = arange_like(counts, each) < counts[:, None]
        ids = framework(counts).where(used, arange_like(counts, experts)[:, None], -1)
        k = math.gcd(experts * each, _MOST_SLOTS_A_TOKEN)  # Only the slots' order matters.
        results = self._client.moe_align_block_size(
            ids.reshape(experts * each // k, k), experts, block_size
        )
        # The results have room for any ids, which is more than vLLM gives its outputs.
        blocks = experts * -(-each // block_size)
        outputs = (
            ("sorted_ids", sorted_ids, blocks * block_size),
            ("expert_ids", expert_ids, blocks),
            ("num_tokens_post_pad", num_tokens_post_pad, 1),
        )
        for (name, output, length), result in zip(outputs, results, strict=True):
            expect(f"the length of {name}", shape_of(name, output, 1)[0], length)
            to = adopt(name, output)
            to[...] = alike(name, result[:length], to)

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
        *scratch: Array,
    ) -> None:
        """`token_expert_indices` is not read: vLLM always fills it with t * K + k.

        Nor is `scratch`, the work space that vLLM gives `moe_permute_with_scratch`.
        """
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

    moe_permute_with_scratch = moe_permute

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
