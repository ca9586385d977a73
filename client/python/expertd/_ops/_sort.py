"""Sorting slots by expert and summing them again, for engines with their own GEMMs.

An id of -1 drops its slot. Any other id out of range fails a sort, or with `drop_invalid_ids`
counts as -1.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from expertd._core._arrays import Array, adopt, empty_like
from expertd._core._types import CallOptions
from expertd._ops._calls import Caller, count

if TYPE_CHECKING:
    from typing_extensions import Unpack


class SortOps(Caller):
    def moe_align_block_size(
        self,
        topk_ids: Array,
        num_experts: int,
        block_size: int,
        *,
        expert_map: Array | None = None,
        drop_invalid_ids: bool = False,
        out: tuple[Array, Array, Array] | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Array, Array, Array]:
        """Ids [T, K] -> sorted_token_ids, expert_ids and num_tokens_post_pad, all int32."""
        if out is None:
            like = adopt("topk_ids", topk_ids)
            slots, block = math.prod(like.shape), count(block_size) or 1
            length = min(slots + count(num_experts) * (block - 1), slots * block)
            out = (
                empty_like(like, (length,), "int32"),
                empty_like(like, (-(-length // block),), "int32"),
                empty_like(like, (1,), "int32"),
            )
        scalars = (num_experts, block_size, bool(drop_invalid_ids))
        self._run("moe_align_block_size", (topk_ids, expert_map), out, options, *scalars)
        return out

    def moe_permute(
        self,
        x: Array,
        topk_ids: Array,
        num_experts: int,
        *,
        num_local_experts: int = 0,
        expert_map: Array | None = None,
        drop_invalid_ids: bool = False,
        out: tuple[Array, Array, Array, Array] | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Array, Array, Array, Array]:
        """x [T, H] -> permuted, expert_first_token_offset, inv_permuted_idx and permuted_idx."""
        if out is None:
            like, ids_shape = adopt("x", x), adopt("topk_ids", topk_ids).shape
            slots = math.prod(ids_shape)
            out = (
                empty_like(like, (slots, *like.shape[1:])),
                empty_like(like, (count(num_local_experts or num_experts) + 1,), "int64"),
                empty_like(like, ids_shape, "int32"),
                empty_like(like, (slots,), "int32"),
            )
        inputs = (x, topk_ids, expert_map)
        scalars = (num_experts, num_local_experts, bool(drop_invalid_ids))
        self._run("moe_permute", inputs, out, options, *scalars)
        return out

    def moe_unpermute(
        self,
        permuted: Array,
        topk_weights: Array,
        inv_permuted_idx: Array,
        *,
        expert_first_token_offset: Array | None = None,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Array:
        """Each token's weighted sum of its rows of `permuted`: [T, H]."""
        if out is None:
            like, tokens = (
                adopt("permuted", permuted),
                adopt("topk_weights", topk_weights).shape[:1],
            )
            out = empty_like(like, (*tokens, *like.shape[1:]))
        inputs = (permuted, topk_weights, inv_permuted_idx, expert_first_token_offset)
        self._run("moe_unpermute", inputs, (out,), options)
        return out

    def moe_sum(
        self,
        x: Array,
        *,
        topk_ids: Array | None = None,
        expert_map: Array | None = None,
        scale: float = 1.0,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Array:
        """x [T, K, H] -> [T, H]."""
        if out is None:
            like = adopt("x", x)
            out = empty_like(like, (*like.shape[:1], *like.shape[-1:]))
        self._run("moe_sum", (x, topk_ids, expert_map), (out,), options, scale)
        return out
