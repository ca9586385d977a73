"""The sparse-attention indexer. FP8 tensors are torch's, as NumPy has none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from expertd._core._arrays import Array, DType, adopt, empty_like, is_torch
from expertd._core._types import CallOptions, Error
from expertd._ops._calls import Caller, choose, count, within
from expertd._ops._indexer_cache import (
    FP8_FORMATS,
    KEY_GROUP,
    KEY_GROUP_BYTES,
    IndexerCache,
    RemoteBlocks,
    as_cache,
    format_of,
    unpack,
)
from expertd._torch._tracing import untraced

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The daemon's limits, for the sizes that are allocated before it sees a call.
_MOST_KEYS = 1 << 21
_MOST_GATHERED = 1 << 26
_MOST_SLOTS = 1 << 31
_LARGEST_BLOCK = 4096
_KEY_GROUPS = {groups * KEY_GROUP: groups for groups in range(1, 5)}


def shape_of(name: str, array: Array, rank: int) -> tuple[int, ...]:
    shape = tuple((array if isinstance(array, RemoteBlocks) else adopt(name, array)).shape)
    if len(shape) != rank:
        raise Error("INVALID_ARGUMENT", f"{name} has shape {list(shape)}, but needs rank {rank}")
    return shape


def _new_indices(name: str, like: Array, top_k: int) -> Array:
    like = adopt(name, like)
    return empty_like(like, (*like.shape[:1], count(top_k)), "int32")


def _gathered_rows(cu_seq_lens: Array) -> int:
    (entries,) = shape_of("cu_seq_lens", cu_seq_lens, 1)
    last = int(adopt("cu_seq_lens", cu_seq_lens)[-1]) if entries else 0
    return within(f"cu_seq_lens[{entries - 1}]", last, 0, _MOST_GATHERED)


def _check_width(out: Array, max_keys: int | None) -> None:
    if max_keys is not None and (width := shape_of("logits", out, 2)[1]) != max_keys:
        raise Error("INVALID_ARGUMENT", f"logits has {width} columns, but max_keys is {max_keys}")


class IndexerOps(Caller):
    @untraced
    def indexer_cache(
        self,
        num_blocks: int,
        block_size: int = 64,
        *,
        key_size: int = KEY_GROUP,
        format: DType = "float8_e4m3fn",
        preshuffled: bool = False,
        device: str | None = None,
    ) -> IndexerCache:
        """A zeroed cache that stays in the daemon, over TCP too. Calls with it run on its device.

        `format` is an FP8 dtype or "mxfp4", or else the keys' own dtype, which keeps them exact.
        `device` is in the daemon's numbering, and by default its first.
        """
        block_size = within("block_size", block_size, 1, _LARGEST_BLOCK)
        num_blocks = within("num_blocks", num_blocks, 1, _MOST_SLOTS // block_size)
        key_bytes = (
            choose("key_size", _KEY_GROUPS, key_size) * format_of("format", format).group_bytes
        )
        if preshuffled and block_size % 16:
            why = f"block_size is {block_size}, but a preshuffled cache needs a multiple of 16"
            raise Error("INVALID_ARGUMENT", why)
        shape = (num_blocks, block_size, key_bytes)
        device = str(device or self._session.devices()[0].name)
        blocks = self._stager.making_room(lambda: RemoteBlocks(self._session, shape, device))
        return IndexerCache(blocks, format, preshuffled)

    @untraced
    def _run_on_cache(
        self,
        name: str,
        cache: IndexerCache | Array,
        inputs: tuple[Array, ...],
        outputs: tuple[Array, ...],
        options: CallOptions,
        *scalars: float,
        keep: bool = False,
    ) -> None:
        home = as_cache(cache).blocks
        if isinstance(home, RemoteBlocks) and not options.get("device"):
            options["device"] = home.device
        blocks, *layout = unpack(cache)
        self._run(name, (blocks, *inputs), outputs, options, *layout, *scalars, keep=keep)

    def per_token_group_quant(
        self,
        x: Array,
        *,
        group_size: int = 128,
        epsilon: float = 1e-10,
        ue8m0: bool = False,
        dtype: DType = "float8_e4m3fn",
        transposed_scales: bool = False,
        out: tuple[Array, Array] | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Array, Array]:
        """x [T, C] -> FP8 values [T, C], and float32 scales [T, C / group_size] or transposed."""
        if out is None:
            like = adopt("x", x)
            if not is_torch(like):
                raise TypeError("x must be a torch tensor, as NumPy has no FP8 for the values")
            format_of("dtype", dtype, FP8_FORMATS)
            tokens, columns = shape_of("x", like, 2)
            shape = (tokens, columns // max(group_size, 1))
            out = (
                empty_like(like, like.shape, dtype),
                empty_like(like, shape[::-1] if transposed_scales else shape, "float32"),
            )
        scalars = (group_size, epsilon, ue8m0, transposed_scales)
        self._run("per_token_group_quant", (x,), out, options, *scalars)
        return out

    def indexer_k_quant_and_cache(
        self,
        k: Array,
        cache: IndexerCache | Array,
        slot_mapping: Array,
        *,
        ue8m0: bool = False,
        skip_negative_slots: bool = False,
        **options: Unpack[CallOptions],
    ) -> None:
        """Quantises keys [T, D] into their slots. A slot of -1 is skipped."""
        inputs, scalars = (k, slot_mapping), (ue8m0, bool(skip_negative_slots))
        self._run_on_cache("indexer_k_quant_and_cache", cache, inputs, (), options, *scalars)

    def gather_indexer_k_quant_cache(
        self,
        cache: IndexerCache | Array,
        block_table: Array,
        cu_seq_lens: Array,
        *,
        out: tuple[Array, Array] | None = None,
        **options: Unpack[CallOptions],
    ) -> tuple[Array, Array]:
        """The requests' keys [N, D] and scales [N, D / 128]. Further rows of `out` are kept.

        New results are like `block_table` in framework and device; NumPy's keys are uint8.
        """
        keep = out is not None
        if out is None:
            like, cache = adopt("block_table", block_table), as_cache(cache)
            format_of("format", cache.format, FP8_FORMATS)
            groups = shape_of("cache", cache.blocks, 3)[2] // KEY_GROUP_BYTES
            rows = _gathered_rows(cu_seq_lens)
            dtype = cache.format if is_torch(like) else "uint8"
            out = (
                empty_like(like, (rows, KEY_GROUP * groups), dtype),
                empty_like(like, (rows, groups), "float32"),
            )
        written = out
        if keep and not self._session.local:
            # A reply would bring zeros for the other rows.
            rows = _gathered_rows(cu_seq_lens)
            keys, scales = out
            written = (adopt("keys", keys)[:rows], adopt("key_scales", scales)[:rows])
        self._run_on_cache(
            "gather_indexer_k_quant_cache",
            cache,
            (block_table, cu_seq_lens),
            written,
            options,
            keep=keep,
        )
        return out

    def fp8_mqa_logits(
        self,
        q: Array,
        keys: Array,
        key_scales: Array,
        weights: Array,
        row_starts: Array,
        row_ends: Array,
        *,
        relative: bool = False,
        max_keys: int | None = None,
        clean: bool = True,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Array:
        """q [T, H, D] and keys [N, D] -> float32 [T, N], or if `relative` [T, max_keys]."""
        keep = out is not None and not clean
        if out is None:
            width = within("the number of keys", shape_of("keys", keys, 2)[0], 0, _MOST_KEYS)
            if max_keys is not None:
                width = within("max_keys", max_keys, 0, _MOST_KEYS)
            out = empty_like(adopt("q", q), (shape_of("q", q, 3)[0], width), "float32")
        _check_width(out, max_keys)
        inputs = (q, keys, key_scales, weights, row_starts, row_ends)
        self._run("fp8_mqa_logits", inputs, (out,), options, relative, clean, keep=keep)
        return out

    def fp8_paged_mqa_logits(
        self,
        q: Array,
        cache: IndexerCache | Array,
        weights: Array,
        seq_lens: Array,
        block_table: Array,
        *,
        max_keys: int | None = None,
        clean: bool = True,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Array:
        """q [B, n, H, 128] -> float32 [B * n, max_keys], by default as wide as the table."""
        keep = out is not None and not clean
        if out is None:
            if max_keys is None:
                entries = shape_of("block_table", block_table, 2)[1]
                block_size = shape_of("cache", as_cache(cache).blocks, 3)[1]
                max_keys = min(entries * block_size, _MOST_KEYS)
            requests, next_n = shape_of("q", q, 4)[:2]
            shape = (requests * next_n, within("max_keys", max_keys, 0, _MOST_KEYS))
            out = empty_like(adopt("q", q), shape, "float32")
        _check_width(out, max_keys)
        inputs = (q, weights, seq_lens, block_table)
        self._run_on_cache("fp8_paged_mqa_logits", cache, inputs, (out,), options, clean, keep=keep)
        return out

    def top_k_per_row_prefill(
        self,
        logits: Array,
        row_starts: Array | None,
        row_ends: Array,
        top_k: int,
        *,
        index_offsets: Array | None = None,
        block_table: Array | None = None,
        block_size: int = 0,
        cu_seq_lens: Array | None = None,
        raw_indices: Array | None = None,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Array:
        """int32 [R, top_k]: the places in each window of its largest values, ascending, then -1."""
        if out is None:
            out = _new_indices("logits", logits, top_k)
        inputs = (logits, row_starts, row_ends, index_offsets, block_table, cu_seq_lens)
        self._run("top_k_per_row_prefill", inputs, (out, raw_indices), options, top_k, block_size)
        return out

    def top_k_per_row_decode(
        self,
        logits: Array,
        seq_lens: Array,
        top_k: int,
        *,
        next_n: int = 1,
        row_starts: Array | None = None,
        index_offsets: Array | None = None,
        block_table: Array | None = None,
        block_size: int = 0,
        cu_seq_lens: Array | None = None,
        raw_indices: Array | None = None,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Array:
        """`top_k_per_row_prefill`, with lengths [B] or [B, next_n] in place of ends."""
        if out is None:
            out = _new_indices("logits", logits, top_k)
        inputs = (logits, row_starts, seq_lens, index_offsets, block_table, cu_seq_lens)
        self._run(
            "top_k_per_row_decode", inputs, (out, raw_indices), options, top_k, block_size, next_n
        )
        return out

    def indexer_select(
        self,
        q: Array,
        weights: Array,
        cache: IndexerCache | Array,
        block_table: Array,
        cu_seq_lens: Array,
        seq_lens: Array,
        top_k: int,
        *,
        k: Array | None = None,
        slot_mapping: Array | None = None,
        ue8m0: bool = False,
        translate: bool = False,
        tokens_per_key: int = 1,
        max_keys: int = 0,
        row_ends: Array | None = None,
        mask: Array | None = None,
        sparse_block_size: int = 0,
        init_blocks: int = 0,
        local_blocks: int = 0,
        out: Array | None = None,
        **options: Unpack[CallOptions],
    ) -> Array:
        """Stores the keys `k`, then selects for each token of q [T, H, 128]: int32 [T, top_k]."""
        if out is None:
            out = _new_indices("q", q, top_k)
        inputs = (k, slot_mapping, q, weights, block_table, cu_seq_lens, seq_lens, row_ends, mask)
        blocks = (sparse_block_size, init_blocks, local_blocks)
        scalars = (top_k, ue8m0, translate, tokens_per_key, max_keys, *blocks)
        self._run_on_cache("indexer_select", cache, inputs, (out,), options, *scalars)
        return out
