"""vLLM's ops on a paged cache whose keys have under 128 values, which the daemon's never have.

torch does the paging and the daemon the arithmetic. Indices are checked on the host, so these calls
wait for the GPU and cannot be captured in a graph.
"""

from __future__ import annotations

from expertd._core._arrays import Array, adopt, alike, is_torch, reinterpret
from expertd._core._types import Error
from expertd._ops._all import Ops
from expertd._ops._calls import expect, within
from expertd._ops._indexer import shape_of
from expertd._ops._indexer_cache import KEY_GROUP, IndexerCache

_SCALE_BYTES = 4
_KEY_EPSILON = 1e-4


def has_short_keys(cache: IndexerCache) -> bool:
    blocks: Array = cache.blocks
    return (
        is_torch(blocks)
        and blocks.ndim == 3
        and _SCALE_BYTES < blocks.shape[2] < KEY_GROUP + _SCALE_BYTES
        and not cache.preshuffled
    )


class ShortKeyCache:
    """Views of uint8 [blocks, P, D + 4]. A block has its keys' values, and then their scales."""

    def __init__(self, client: Ops, cache: IndexerCache) -> None:
        self._client, self._format = client, cache.format
        blocks: Array = cache.blocks
        expect("kv_cache's dtype", str(blocks.dtype), "torch.uint8")
        if not blocks[:1].is_contiguous():
            raise Error("INVALID_ARGUMENT", "kv_cache's blocks must each be contiguous")
        self._blocks, self._block_size, key_bytes = blocks.shape
        self._key_size = key_bytes - _SCALE_BYTES
        values, scales = blocks.flatten(1).tensor_split([self._block_size * self._key_size], 1)
        self._values = values.unflatten(1, (self._block_size, self._key_size))
        self._scales = scales.unflatten(1, (self._block_size, _SCALE_BYTES))

    def store(self, k: Array, slot_mapping: Array, quant_block_size: int, *, ue8m0: bool) -> None:
        tokens, key_size = shape_of("k", k, 2)
        expect("k's width", key_size, self._key_size)
        expect("quant_block_size", quant_block_size, key_size)
        expect("slot_mapping's length", shape_of("slot_mapping", slot_mapping, 1)[0], tokens)
        slots = alike("slot_mapping", slot_mapping, self._values)
        kept = slots >= 0
        slots = slots[kept]
        if len(slots):
            last = self._blocks * self._block_size - 1
            within("the largest of slot_mapping", int(slots.max()), 0, last)
        keys = alike("k", k, self._values)[kept]
        values, scales = self._client.per_token_group_quant(
            keys, group_size=key_size, epsilon=_KEY_EPSILON, ue8m0=ue8m0, dtype=self._format
        )
        places = slots // self._block_size, slots % self._block_size
        self._values[places] = reinterpret(values, "uint8")
        self._scales[places] = reinterpret(scales, "uint8")

    def gather(
        self, dst_k: Array, dst_scale: Array, block_table: Array, cu_seq_lens: Array
    ) -> None:
        keys = reinterpret(adopt("dst_k", dst_k), "uint8")
        scales = reinterpret(adopt("dst_scale", dst_scale), "uint8")
        rows, key_size = shape_of("dst_k", keys, 2)
        expect("dst_k's width in bytes", key_size, self._key_size)
        expect("dst_scale's shape in bytes", list(scales.shape), [rows, _SCALE_BYTES])
        requests = shape_of("block_table", block_table, 2)[0]
        expect("cu_seq_lens' length", shape_of("cu_seq_lens", cu_seq_lens, 1)[0], requests + 1)
        start, *ends = adopt("cu_seq_lens", cu_seq_lens).tolist()
        expect("cu_seq_lens[0]", start, 0)
        for request, end in enumerate(ends):
            within(f"cu_seq_lens[{request + 1}]", end, start, rows)
            keys[start:end], scales[start:end] = self._read(block_table, request, end - start)
            start = end

    def logits(
        self, q: Array, weights: Array, context_lens: Array, block_table: Array, width: int
    ) -> Array:
        """Clean logits [B * n, width] for q [B, n, H, D]."""
        requests, next_n, heads, key_size = shape_of("q_fp8", q, 4)
        expect("q_fp8's head size", key_size, self._key_size)
        expect("weights' shape", list(weights.shape), [requests * next_n, heads])
        expect("block_tables' rows", shape_of("block_tables", block_table, 2)[0], requests)
        lengths = alike("context_lens", context_lens, q)
        expect("context_lens' shape", list(lengths.shape), [requests, next_n][: lengths.ndim or 1])
        if lengths.ndim == 1:
            lengths = lengths[:, None] + lengths.new_tensor(range(1 - next_n, 1))
        lengths = lengths.clamp(min=0)
        logits = weights.new_empty(requests * next_n, width)
        for request, longest in enumerate(lengths.amax(1).tolist()):
            within(f"context_lens[{request}]", longest, 0, width)
            keys, scales = self._read(block_table, request, longest)
            rows = slice(request * next_n, (request + 1) * next_n)
            self._client.fp8_mqa_logits(
                q[request],
                reinterpret(keys, q.dtype),
                reinterpret(scales.flatten(), "float32"),
                weights[rows],
                lengths.new_zeros(next_n),
                lengths[request],
                relative=True,
                out=logits[rows],
            )
        return logits

    def _read(self, block_table: Array, request: int, count: int) -> tuple[Array, Array]:
        """The bytes of a request's first keys, and of their scales."""
        row = alike("block_table", block_table, self._values)[request]
        within(f"request {request}'s number of keys", count, 0, len(row) * self._block_size)
        row = row[: -(-count // self._block_size)]
        for entry, block in enumerate(row.tolist()):
            within(f"block_table[{request},{entry}]", block, 0, self._blocks - 1)
        return self._values[row].flatten(0, 1)[:count], self._scales[row].flatten(0, 1)[:count]
