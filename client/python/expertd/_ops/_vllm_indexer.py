"""vLLM's indexer ops, under its names and in its argument order."""

from __future__ import annotations

import math

from expertd._core._arrays import Array, adopt, framework, is_torch, reinterpret, widened
from expertd._core._types import Error
from expertd._ops._all import Ops
from expertd._ops._calls import choose, expect
from expertd._ops._indexer import shape_of
from expertd._ops._indexer_cache import KEY_GROUP, IndexerCache, RemoteBlocks, as_cache
from expertd._ops._short_keys import ShortKeyCache, has_short_keys

_DIVISORS = {"torch.float8_e4m3fn": 448.0, "torch.float8_e4m3fnuz": 224.0}


def _rows(name: str, array: Array, count: int) -> Array:
    array = adopt(name, array)
    rows = len(array) if array.ndim else 0
    if not 0 <= count <= rows:
        raise Error("INVALID_ARGUMENT", f"{name} has {rows} rows, but {count} are wanted")
    return array[:count]


def _strides(array: Array) -> list[int]:
    return list(array.stride()) if is_torch(array) else [s // array.itemsize for s in array.strides]


def _is_dense(array: Array) -> bool:
    return bool(array.is_contiguous() if is_torch(array) else array.flags.c_contiguous)


def _matrix(name: str, array: Array) -> Array:
    """A view with all its leading dimensions as one."""
    if array.ndim in (0, 2):
        return array
    if not _is_dense(array):
        raise Error("INVALID_ARGUMENT", f"{name} has rank {array.ndim}, so it must be contiguous")
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _indices(indices: Array, rows: int, top_k: int) -> Array:
    """vLLM packs the rows top_k apart whatever the shape, which only a dense tensor can take."""
    indices = adopt("indices", indices)
    if indices.shape[1:] == (top_k,) or not _is_dense(indices) or top_k < 1:
        return _rows("indices", indices, rows)
    if (size := math.prod(indices.shape)) < rows * top_k:
        raise Error("INVALID_ARGUMENT", f"indices has {size} places, but needs {rows} x {top_k}")
    return indices.reshape(-1)[: rows * top_k].reshape(rows, top_k)


def _logits(logits: Array, rows: int, *strides: int) -> Array:
    logits = adopt("logits", logits)
    own = _strides(logits)
    for dim, size in enumerate(shape_of("logits", logits, 2)):
        if size > 1:
            expect(f"stride{dim}", strides[dim], own[dim])
    return widened("logits", _rows("logits", logits, rows))


def _cache(kv_cache: IndexerCache | Array, q: Array | None = None) -> IndexerCache:
    """A bare tensor has the format of an FP8 `q`, and may be [blocks, P, 1, 132]."""
    cache = as_cache(kv_cache)
    if cache is not kv_cache and q is not None and str(q.dtype) in _DIVISORS:
        cache = cache._replace(format=q.dtype)
    if isinstance(cache.blocks, RemoteBlocks):
        return cache
    blocks = adopt("kv_cache", cache.blocks)
    viewed = blocks.ndim == 4 and blocks.shape[2] == 1
    return cache._replace(blocks=blocks[:, :, 0]) if viewed else cache


class VllmIndexerOps:
    """The two logits ops have the signatures of vLLM's XPU kernels."""

    _client: Ops

    def per_token_group_fp8_quant(
        self,
        input: Array,
        output_q: Array,
        output_s: Array,
        group_size: int,
        eps: float,
        fp8_min: float,
        fp8_max: float,
        scale_ue8m0: bool,
        dummy_is_scale_transposed: bool = False,
        dummy_is_tma_aligned: bool = False,
    ) -> None:
        x, values = adopt("input", input), adopt("output_q", output_q)
        scales = adopt("output_s", output_s)
        divisor = choose("output_q's dtype", _DIVISORS, str(values.dtype))
        expect("fp8_min", fp8_min, -divisor)
        expect("fp8_max", fp8_max, divisor)
        x, values = _matrix("input", x), _matrix("output_q", values)
        scales = _matrix("output_s", scales)
        transposed = scales.ndim == 2 and _strides(scales)[1] != 1
        self._client.per_token_group_quant(
            x,
            group_size=group_size,
            epsilon=eps,
            ue8m0=scale_ue8m0,
            transposed_scales=transposed,
            out=(values, scales.T if transposed else scales),
        )

    def indexer_k_quant_and_cache(
        self,
        k: Array,
        kv_cache: IndexerCache | Array,
        slot_mapping: Array,
        quant_block_size: int,
        scale_fmt: str | None,
    ) -> None:
        cache, ue8m0 = _cache(kv_cache), scale_fmt == "ue8m0"
        if has_short_keys(cache):
            ShortKeyCache(self._client, cache).store(k, slot_mapping, quant_block_size, ue8m0=ue8m0)
            return
        expect("quant_block_size", quant_block_size, KEY_GROUP)
        self._client.indexer_k_quant_and_cache(
            k, cache, slot_mapping, ue8m0=ue8m0, skip_negative_slots=True
        )

    def cp_gather_indexer_k_quant_cache(
        self,
        kv_cache: IndexerCache | Array,
        dst_k: Array,
        dst_scale: Array,
        block_table: Array,
        cu_seq_lens: Array,
    ) -> None:
        cache = _cache(kv_cache)
        if has_short_keys(cache):
            ShortKeyCache(self._client, cache).gather(dst_k, dst_scale, block_table, cu_seq_lens)
            return
        keys, scales = adopt("dst_k", dst_k), adopt("dst_scale", dst_scale)
        if keys.itemsize == 1:
            keys = reinterpret(keys, "uint8")
        if scales.itemsize == 1:
            wanted = 4 * shape_of("dst_k", keys, 2)[1] // KEY_GROUP
            expect("dst_scale's width", shape_of("dst_scale", scales, 2)[1], wanted)
            scales = reinterpret(scales, "float32")
        self._client.gather_indexer_k_quant_cache(
            cache, block_table, cu_seq_lens, out=(keys, scales)
        )

    def fp8_mqa_logits(
        self,
        q: Array,
        kv: Array,
        kv_scales: Array,
        weights: Array,
        cu_seqlen_ks: Array,
        cu_seqlen_ke: Array,
    ) -> Array:
        scales = adopt("kv_scales", kv_scales).reshape(-1)
        weights = widened("weights", weights)
        return self._client.fp8_mqa_logits(q, kv, scales, weights, cu_seqlen_ks, cu_seqlen_ke)

    def fp8_paged_mqa_logits(
        self,
        q_fp8: Array,
        kv_cache_fp8: IndexerCache | Array,
        weights: Array,
        context_lens: Array,
        block_tables: Array,
        schedule_metadata: Array | None,
        max_model_len: int,
    ) -> Array:
        """`schedule_metadata` only divides the work, and is not read."""
        q, weights = adopt("q_fp8", q_fp8), widened("weights", weights)
        cache = _cache(kv_cache_fp8, q)
        if has_short_keys(cache):
            short = ShortKeyCache(self._client, cache)
            return short.logits(q, weights, context_lens, block_tables, max_model_len)
        return self._client.fp8_paged_mqa_logits(
            q, cache, weights, context_lens, block_tables, max_keys=max_model_len
        )

    def top_k_per_row_prefill(
        self,
        logits: Array,
        row_starts: Array,
        row_ends: Array,
        indices: Array,
        num_rows: int,
        stride0: int,
        stride1: int,
        top_k: int,
    ) -> None:
        self._client.top_k_per_row_prefill(
            _logits(logits, num_rows, stride0, stride1),
            _rows("row_starts", row_starts, num_rows),
            _rows("row_ends", row_ends, num_rows),
            top_k,
            out=_indices(indices, num_rows, top_k),
        )

    def top_k_per_row_decode(
        self,
        logits: Array,
        next_n: int,
        seq_lens: Array,
        indices: Array,
        num_rows: int,
        stride0: int,
        stride1: int,
        top_k: int,
    ) -> None:
        self._client.top_k_per_row_decode(
            _logits(logits, num_rows, stride0, stride1),
            _rows("seq_lens", seq_lens, num_rows // max(next_n, 1)),
            top_k,
            next_n=next_n,
            out=_indices(indices, num_rows, top_k),
        )

    def persistent_topk(
        self,
        logits: Array,
        lengths: Array,
        indices: Array,
        workspace: Array | None,
        k: int,
        max_seq_len: int,
    ) -> None:
        """NaN ranks first. `lengths` has an entry for each row.

        `workspace` and `max_seq_len` are not read.
        """
        rows = shape_of("logits", logits, 2)[0]
        logits = widened("logits", logits)
        # Left to its default, +inf becomes the largest finite value, and so ranks second.
        logits = framework(logits).nan_to_num(logits, nan=math.inf, neginf=-math.inf)
        lengths = adopt("lengths", lengths).reshape(-1)
        self._client.top_k_per_row_decode(logits, lengths, k, out=_indices(indices, rows, k))

    cooperative_topk = persistent_topk
