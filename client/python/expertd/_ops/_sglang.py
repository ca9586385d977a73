"""SGLang's MoE and top-k ops, under its names and in its argument order."""

from __future__ import annotations

from expertd._core._arrays import (
    Array,
    adopt,
    alike,
    arange_like,
    as_float32,
    cast,
    reinterpret,
    widened,
)
from expertd._core._types import Error
from expertd._ops._all import Ops
from expertd._ops._calls import choose, expect
from expertd._ops._indexer import shape_of
from expertd._ops._vllm import replace_rows, slots_per_token, token_ids

_SCORINGS = {"sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus", "softmax": "softmax"}


class SglangOps:
    """`moe_fused_gate`, `hash_topk` and `fast_topk_*` return results; the others write in place.

    Under softmax SGLang adds the bias to the logits, so that it changes the weights too.
    """

    def __init__(self, client: Ops) -> None:
        self._client = client

    def topk_softmax(
        self,
        topk_weights: Array,
        topk_ids: Array,
        gating_output: Array,
        renormalize: bool = False,
        moe_softcapping: float = 0.0,
        correction_bias: Array | None = None,
    ) -> None:
        self._client.route(
            gating_output,
            slots_per_token("topk_weights", topk_weights),
            renormalize=renormalize,
            softcap=moe_softcapping,
            bias=correction_bias,
            bias_mode="logits",
            out=(topk_weights, topk_ids),
        )

    def topk_sigmoid(
        self,
        topk_weights: Array,
        topk_ids: Array,
        gating_output: Array,
        renormalize: bool = False,
        correction_bias: Array | None = None,
        routed_scaling_factor: float = 1.0,
        num_fused_shared_experts: int = 0,
    ) -> None:
        """The outputs' width counts the shared experts. Only renormalised weights are scaled."""
        self._client.route(
            gating_output,
            slots_per_token("topk_weights", topk_weights),
            scoring="sigmoid",
            renormalize=renormalize,
            scale=routed_scaling_factor,
            defer_scale=not renormalize,
            shared_slots=num_fused_shared_experts,
            bias=correction_bias,
            out=(topk_weights, topk_ids),
        )

    def moe_fused_gate(
        self,
        scores: Array,
        bias: Array | None,
        topk: int,
        scoring_func: str = "sigmoid",
        num_fused_shared_experts: int = 0,
        renormalize: bool = True,
        routed_scaling_factor: float | None = 1.0,
        apply_routed_scaling_factor_on_output: bool = False,
        moe_softcapping: float = 0.0,
        num_expert_group: int = 1,
        topk_group: int = 1,
        *,
        bias_alt: Array | None = None,
        input_ids: Array | None = None,
        bias_alt_token_id: int | None = None,
        num_token_non_padded: Array | None = None,
        renormalize_epsilon: float = 0.0,
        packed_out: Array | None = None,
        sqrtsoftplus_log1p: bool = False,
    ) -> tuple[Array, Array]:
        """`topk` counts the shared experts.

        Tokens whose id is `bias_alt_token_id` take `bias_alt`. Those from `num_token_non_padded` on
        get ids -1 and weights 0. `packed_out` gets each slot's id above its weight's bf16 bits.
        `sqrtsoftplus_log1p` is not read: it picks between two formulas of one function.
        """
        scoring = choose("scoring_func", _SCORINGS, str(scoring_func).lower())
        softmax = scoring == "softmax"
        scale = 1.0 if routed_scaling_factor is None else routed_scaling_factor
        has_epsilon = renormalize and renormalize_epsilon > 0  # Route takes none.
        is_padding = None
        if num_token_non_padded is not None:
            rows = arange_like(adopt("scores", scores), shape_of("scores", scores, 2)[0])
            is_padding = rows >= alike("num_token_non_padded", num_token_non_padded, rows)

        def route(chosen_bias: Array | None) -> tuple[Array, Array]:
            return self._client.route(
                scores,
                topk,
                scoring=scoring,
                bias=as_float32("bias", chosen_bias),
                bias_mode="logits" if softmax else "selection",
                rank_by_logits=softmax,
                softcap=moe_softcapping if softmax else 0.0,
                n_group=num_expert_group,
                topk_group=topk_group,
                group_scoring="top2_sum",
                shared_slots=num_fused_shared_experts,
                renormalize=renormalize and not has_epsilon,
                scale=scale,
                defer_scale=has_epsilon or not apply_routed_scaling_factor_on_output,
                is_padding=is_padding,
            )

        weights, ids = route(bias)
        if input_ids is not None:
            if bias_alt is None or bias_alt_token_id is None:
                raise Error("INVALID_ARGUMENT", "input_ids needs bias_alt and bias_alt_token_id")
            is_alt = token_ids(input_ids, scores) == bias_alt_token_id
            replace_rows((weights, ids), is_alt, route(bias_alt))

        applied = scale if apply_routed_scaling_factor_on_output else 1.0
        routed = topk - num_fused_shared_experts
        if has_epsilon:
            weights *= applied / (weights[:, :routed].sum(1)[:, None] + renormalize_epsilon)
        if num_fused_shared_experts:  # Unlike Route's, their weights ignore the routed ones.
            weights[:, routed:] = (ids[:, routed:] >= 0) * (applied / scale)
        if packed_out is not None:
            packed = adopt("packed_out", packed_out)
            expect("packed_out's shape", list(packed.shape), list(ids.shape))
            bits = cast(reinterpret(cast(weights, "bfloat16"), "int16"), "int32")
            packed[...] = ids << 16 | bits & 0xFFFF
        return weights, ids

    def hash_topk(
        self,
        router_logits: Array,
        input_ids: Array,
        tid2eid: Array,
        num_fused_shared_experts: int = 0,
        routed_scaling_factor: float = 1.0,
        scoring_func: str = "sqrtsoftplus",
    ) -> tuple[Array, Array]:
        """The table's experts, renormalised but unscaled; then shared ones of weight 1 / scale."""
        return self._client.route(
            router_logits,
            shape_of("tid2eid", tid2eid, 2)[1] + num_fused_shared_experts,
            scoring=choose("scoring_func", {"sqrtsoftplus": "sqrt_softplus"}, scoring_func),
            input_ids=input_ids,
            tid2eid=tid2eid,
            shared_slots=num_fused_shared_experts,
            renormalize=True,
            scale=routed_scaling_factor,
            defer_scale=True,
        )

    def moe_align_block_size(
        self,
        topk_ids: Array,
        num_experts: int,
        block_size: int,
        sorted_token_ids: Array,
        experts_ids: Array,
        num_tokens_post_pad: Array,
        cumsum_buffer: Array | None = None,
        pad_sorted_token_ids: bool = False,
        ignore_invalid_expert: bool = False,
    ) -> None:
        """`num_experts` is E + 1: id -1 has the first segment, unless it is ignored.

        The padding is always written, and `cumsum_buffer`, SGLang's scratch, never.
        """
        out = (sorted_token_ids, experts_ids, num_tokens_post_pad)
        if ignore_invalid_expert:
            self._client.moe_align_block_size(
                topk_ids, num_experts - 1, block_size, drop_invalid_ids=True, out=out
            )
            return
        buckets = adopt("topk_ids", topk_ids) + 1
        self._client.moe_align_block_size(
            buckets, num_experts, block_size, drop_invalid_ids=True, out=out
        )
        labels = adopt("experts_ids", experts_ids)
        labels[...] = (labels - 1).clip(-1, None)

    def moe_sum(self, input: Array, output: Array) -> None:
        self._client.moe_sum(input, out=output)

    def moe_sum_reduce(self, input: Array, output: Array, routed_scaling_factor: float) -> None:
        self._client.moe_sum(input, scale=routed_scaling_factor, out=output)

    def fast_topk_v2(
        self, score: Array, lengths: Array, topk: int, row_starts: Array | None = None
    ) -> Array:
        return self._client.top_k_per_row_decode(
            widened("score", score), lengths, topk, row_starts=row_starts
        )

    def fast_topk_transform_fused(
        self,
        score: Array,
        lengths: Array,
        page_table_size_1: Array,
        cu_seqlens_q: Array,
        topk: int,
        row_starts: Array | None = None,
    ) -> Array:
        return self._client.top_k_per_row_decode(
            widened("score", score),
            lengths,
            topk,
            row_starts=row_starts,
            block_table=page_table_size_1,
            block_size=1,
            cu_seq_lens=cu_seqlens_q,
        )

    def fast_topk_transform_ragged_fused(
        self,
        score: Array,
        lengths: Array,
        topk_indices_offset: Array,
        topk: int,
        row_starts: Array | None = None,
    ) -> Array:
        return self._client.top_k_per_row_decode(
            widened("score", score),
            lengths,
            topk,
            row_starts=row_starts,
            index_offsets=topk_indices_offset,
        )

    def deepseek_v4_topk_transform_512(
        self,
        scores: Array,
        seq_lens: Array,
        page_table: Array,
        page_indices: Array,
        page_size: int,
        raw_indices: Array | None = None,
    ) -> None:
        self._client.top_k_per_row_decode(
            widened("scores", scores),
            seq_lens,
            slots_per_token("page_indices", page_indices),
            block_table=page_table,
            block_size=page_size,
            raw_indices=raw_indices,
            out=page_indices,
        )
