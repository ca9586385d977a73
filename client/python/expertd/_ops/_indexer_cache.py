"""The indexer's paged key cache, which ops use in place."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from expertd import _native
from expertd._core._arrays import Array, DType, dtype_name, on_host
from expertd._core._types import Error
from expertd._ops._calls import choose, within
from expertd._torch._tracing import untraced

KEY_GROUP = 128
"""FP8 values that share a scale."""
KEY_GROUP_BYTES = KEY_GROUP + 4


class Format(NamedTuple):
    code: int
    """As in expertd.v1.DType."""
    group_bytes: int
    """Of KEY_GROUP values, with their scales."""


FP8_FORMATS = {
    "float8_e4m3fn": Format(9, KEY_GROUP_BYTES),
    "float8_e4m3fnuz": Format(10, KEY_GROUP_BYTES),
}
FORMATS = FP8_FORMATS | {
    "mxfp4": Format(7, KEY_GROUP // 2 + 4),
    "bfloat16": Format(3, 2 * KEY_GROUP),
    "float16": Format(2, 2 * KEY_GROUP),
    "float32": Format(1, 4 * KEY_GROUP),
}


def format_of(name: str, dtype: DType, among: dict[str, Format] = FORMATS) -> Format:
    found: Format = choose(name, among, dtype_name(dtype))
    return found


class RemoteBlocks:
    """Cache blocks that only the daemon can address. They are freed with this object."""

    def __init__(self, session: _native.Session, shape: tuple[int, int, int], device: str) -> None:
        self.shape = shape
        self.device = device
        """In the daemon's numbering."""
        self._remote = _native.Remote(session, shape, math.prod(shape), device)

    @untraced
    def read(self, first: int = 0, count: int | None = None) -> npt.NDArray[np.uint8]:
        """A copy of `count` blocks, by default of all from `first` on."""
        count = self.shape[0] - first if count is None else count
        offset = self._locate(first, count)
        blocks = np.empty((count, *self.shape[1:]), np.uint8)
        self._remote.read(offset, blocks)
        return blocks

    @untraced
    def write(self, blocks: Array, first: int = 0) -> None:
        """Replaces the blocks from `first` on."""
        source = np.ascontiguousarray(on_host("blocks", blocks))
        if source.dtype != np.uint8 or source.shape[1:] != self.shape[1:]:
            raise Error(
                "INVALID_ARGUMENT",
                f"blocks is {source.dtype} {list(source.shape)}, "
                f"but must be uint8 [any, {self.shape[1]}, {self.shape[2]}]",
            )
        self._remote.write(self._locate(first, len(source)), source)

    def _locate(self, first: int, count: int) -> int:
        first = within("first", first, 0, self.shape[0])
        within("the number of blocks", count, 0, self.shape[0] - first)
        return first * math.prod(self.shape[1:])


class IndexerCache(NamedTuple):
    """A paged key cache. Its bare `blocks` stand for one with the defaults."""

    blocks: RemoteBlocks | Array
    """uint8 [blocks, P, a key's bytes], from `Client.indexer_cache` or `Client.empty`.

    Stream-ordered calls that store or select also take any CUDA tensor.
    """
    format: DType = "float8_e4m3fn"
    """A float dtype, or "mxfp4"."""
    preshuffled: bool = False


def as_cache(cache: IndexerCache | Array) -> IndexerCache:
    return cache if isinstance(cache, IndexerCache) else IndexerCache(cache)


def unpack(cache: IndexerCache | Array) -> tuple[Array, int, bool]:
    """As the extension takes it."""
    blocks, dtype, preshuffled = as_cache(cache)
    if isinstance(blocks, RemoteBlocks):
        blocks = blocks._remote
    return blocks, format_of("format", dtype).code, preshuffled
