"""SGLang's MoE and top-k ops, under its names and in its argument order."""

from __future__ import annotations

from expertd._core._arrays import Array, adopt, as_float32
from expertd._ops._all import Ops
from expertd._ops._calls import choose
from expertd._ops._vllm import slots_per_token

_SCORINGS = {"sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus", "softmax": "softmax"}


class SglangOps:
    """Outputs are written in place, but for those of `moe_fused_gate` and `fast_topk_*`.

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
    ) -> None:
        self._client.route(
            gating_output,
            slots_per_token("topk_weights", topk_weights),
            scoring="sigmoid",
            renormalize=renormalize,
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
        routed_scaling_factor: float = 1.0,
        apply_routed_scaling_factor_on_output: bool = False,
        moe_softcapping: float = 0.0,
        num_expert_group: int = 1,
        topk_group: int = 1,
    ) -> tuple[Array, Array]:
        """`topk` counts the shared experts."""
        return self._client.route(
            scores,
            topk,
            scoring=choose("scoring_func", _SCORINGS, scoring_func),
            bias=as_float32("bias", bias),
            bias_mode="logits" if scoring_func == "softmax" else "selection",
            shared_slots=num_fused_shared_experts,
            renormalize=renormalize,
            scale=routed_scaling_factor,
            defer_scale=not apply_routed_scaling_factor_on_output,
            softcap=moe_softcapping,
            n_group=num_expert_group,
            topk_group=topk_group,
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
        return self._client.top_k_per_row_decode(score, lengths, topk, row_starts=row_starts)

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
            score,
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
            score, lengths, topk, row_starts=row_starts, index_offsets=topk_indices_offset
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
            scores,
            seq_lens,
            slots_per_token("page_indices", page_indices),
            block_table=page_table,
            block_size=page_size,
            raw_indices=raw_indices,
            out=page_indices,
        )
