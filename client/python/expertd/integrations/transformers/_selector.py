"""Scores and selects a batch's keys in the daemon, for the indexers of transformers' models.

transformers' cache stays the owner of the keys, and the daemon's paged cache is a copy of them. So
whatever is done to the first, the second can be filled again. While the first only grows or is
cropped, a step sends just its new keys.
"""

from __future__ import annotations

import math
import weakref
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch.nn.functional import pad
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from expertd._client import Client
from expertd._core._arrays import DType
from expertd._core._types import Error
from expertd._ops._indexer_cache import KEY_GROUP
from expertd.integrations import _drain, _steps

Mode: TypeAlias = Literal["auto", "exact", "fp8", "mxfp4", "off"]

_QUANTISED_FORMATS = {"fp8": "float8_e4m3fn", "mxfp4": "mxfp4"}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_BLOCK_SIZE = 64
_CALL_BYTES = 96 << 20  # For a call's queries, and again for its keys. A message holds 256 MiB.


class Keys(NamedTuple):
    values: torch.Tensor
    """[B, T, D]: all of them, this step's included."""
    owner: CacheLayerMixin | None = None
    """The layer of transformers' cache that holds them."""
    earlier: torch.Tensor | None = None
    """What the owner held before this step, if `values` continues that."""


class Queries(NamedTuple):
    """S tokens of each of B sequences. `ends` and `mask` may be broadcast over either."""

    values: torch.Tensor
    """[B, S, H, D]"""
    weights: torch.Tensor
    """[B, S, H], without the factor (D * H) ** -0.5."""
    ends: torch.Tensor | None = None
    """[B, S]: how many keys each sees. By default, up to the last that the mask leaves."""
    mask: torch.Tensor | None = None
    """[B, S, T]: bool, or floats to add to the scores."""

    def part(self, first: int, end: int) -> Queries:
        """Of the tokens from `first` up to `end`, with nothing left to broadcast."""
        size = self.values.shape[:2]
        values, weights, ends, mask = (
            None if each is None else each.expand(*size, *each.shape[2:])[:, first:end]
            for each in self
        )
        assert values is not None
        assert weights is not None
        return Queries(values, weights, ends, mask)

    def seen_keys(self, count: int) -> torch.Tensor:
        """int32 [B, S], of `count` keys."""
        if self.ends is not None:
            return self.ends.clamp(max=count).int()
        mask = self.mask
        assert mask is not None
        visible = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
        any_visible, hidden_at_end = visible.flip(-1).view(torch.uint8).max(dim=-1)
        return ((count - hidden_at_end) * any_visible).int()


class Ranking(NamedTuple):
    """The arguments of `indexer_select` that say what is selected."""

    top_k: int
    sparse_block_size: int = 0
    local_blocks: int = 0


def _widened(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rows of KEY_GROUP values, for [B, S, ..., D]. Zeros change no dot product."""
    values = values.flatten(0, 1).to(dtype)
    missing = KEY_GROUP - values.shape[-1]
    return pad(values, (0, missing)) if missing else values


class _Pages:
    """One layer's keys in the daemon. Each sequence has the same number of blocks."""

    def __init__(
        self, client: Client, keys: torch.Tensor, format: DType, device: str | None
    ) -> None:
        batch, count, _ = keys.shape
        blocks = math.ceil(1.5 * count / _BLOCK_SIZE)
        self.cache = client.indexer_cache(batch * blocks, _BLOCK_SIZE, format=format, device=device)
        self.lease = client._session.lease
        self.table = torch.arange(batch * blocks, dtype=torch.int32, device=keys.device).view(
            batch, -1
        )
        self.capacity = blocks * _BLOCK_SIZE
        # The tensor of which they are a copy. While it is held, no other can have its address.
        self._source: torch.Tensor | None = None
        self._version = 0
        self._step: _steps.Step | None = None  # That which stored the last keys, without waiting.

    def can_hold(self, keys: torch.Tensor, format: DType) -> bool:
        layout = (len(self.table), self.table.device, self.cache.format)
        return layout == (len(keys), keys.device, format) and keys.shape[1] <= self.capacity

    def slots(self, first: int, end: int) -> torch.Tensor:
        positions = torch.arange(first, end, dtype=torch.int32, device=self.table.device)
        return (self.table[:, :1] * _BLOCK_SIZE + positions).flatten()

    def begin_update(self, keys: Keys) -> int:
        """How many keys of each sequence are here already."""
        source, earlier, self._source = self._source, keys.earlier, None
        if source is None or earlier is None or not isinstance(keys.owner, DynamicLayer):
            return 0  # A static cache is written in place at every step.
        if self._step is not None and not self._step.passed:
            return 0
        same_memory = (
            earlier.data_ptr() == source.data_ptr() and earlier.stride() == source.stride()
        )
        continues = same_memory and source._version == self._version
        return min(earlier.shape[1], source.shape[1]) if continues else 0

    def end_update(self, keys: Keys) -> None:
        self._step = _steps.current()
        # torch does not count writes to a tensor of inference mode, so the copy could go stale.
        if not keys.values.is_inference():
            self._source, self._version = keys.values.detach(), keys.values._version


class Selector:
    """The daemon's part of one model's indexers."""

    def __init__(self, client: Client, mode: Mode) -> None:
        self._client = client
        self._mode = mode
        self._pages: weakref.WeakKeyDictionary[CacheLayerMixin, _Pages] = (
            weakref.WeakKeyDictionary()
        )
        self._has_cpu = any(device.name == "cpu" for device in client.devices())

    def __deepcopy__(self, memo: object) -> Selector:
        return self

    def __reduce__(self) -> str:
        raise TypeError("a model whose indexers run in expertd cannot be pickled; load it again")

    def takes(self, x: torch.Tensor) -> bool:
        """Whether to select for the hidden states x [B, S, hidden], or leave it to transformers."""
        if x.dtype not in _FLOATS or x.numel() == 0:
            return False
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        if self._mode != "auto":
            return True
        # A GPU scores one token in less time than it takes to hand over to the daemon.
        return self._own_device(x) is not None and not (x.is_cuda and x.shape[1] == 1)

    def _own_device(self, x: torch.Tensor) -> str | None:
        """The daemon's name for the device of x, if the two share it."""
        if not self._client._session.local:
            return None
        if x.is_cuda:
            return self._client._stager.gpus().get(x.get_device())
        return "cpu" if x.is_cpu and self._has_cpu else None

    def select(self, queries: Queries, keys: Keys, ranking: Ranking) -> torch.Tensor:
        """int32 [B, S, top_k], ascending and then -1. It is narrower if there are fewer keys."""
        batch, tokens = queries.values.shape[:2]
        count = keys.values.shape[1]
        unit = ranking.sparse_block_size or 1
        if count <= ranking.top_k * unit:  # Each token selects all that it sees.
            places = torch.arange(
                math.ceil(count / unit), dtype=torch.int32, device=keys.values.device
            )
            seen = queries.seen_keys(count).expand(batch, tokens)
            return torch.where(places * unit < seen[..., None], places, -1)
        lease = self._client._session.lease
        try:
            return self._select(queries, keys, ranking)
        except Error as error:
            if error.code != "NOT_FOUND" or self._client._session.lease == lease:
                raise
        return self._select(queries, keys, ranking)  # The pages went with the old lease.

    def _pages_for(self, keys: Keys, format: DType) -> _Pages:
        pages = None if keys.owner is None else self._pages.pop(keys.owner, None)
        lease = self._client._session.lease
        if pages is None or pages.lease != lease or not pages.can_hold(keys.values, format):
            del pages  # Frees the daemon's memory first.
            pages = _Pages(self._client, keys.values, format, self._own_device(keys.values))
        if keys.owner is not None:
            self._pages[keys.owner] = pages
        return pages

    def _select(self, queries: Queries, keys: Keys, ranking: Ranking) -> torch.Tensor:
        _drain.note(keys.values)
        batch, tokens, heads, size = queries.values.shape
        count, device = keys.values.shape[1], keys.values.device
        dtype = torch.promote_types(queries.values.dtype, keys.values.dtype)
        format = _QUANTISED_FORMATS.get(self._mode, dtype)
        query_dtype = torch.bfloat16 if dtype == torch.float32 and format != dtype else dtype
        pages = self._pages_for(keys, format)
        ordered = _steps.within()

        # The last of the new keys go with the first queries, so a decode step is one call.
        k = slots = None
        step = max(_CALL_BYTES // (batch * KEY_GROUP * dtype.itemsize), 1)
        for first in range(pages.begin_update(keys), count, step):
            if k is not None:
                self._client.indexer_k_quant_and_cache(
                    k, pages.cache, slots, ue8m0=True, stream_ordered=ordered
                )
            end = min(first + step, count)
            k, slots = _widened(keys.values[:, first:end], dtype), pages.slots(first, end)

        token_bytes = heads * KEY_GROUP * query_dtype.itemsize + 4 * ranking.top_k
        if queries.mask is not None:
            token_bytes += count * queries.mask.element_size()
        step = max(_CALL_BYTES // (batch * token_bytes), 1)
        lengths = torch.full((batch,), count, dtype=torch.int32, device=device)
        results = []
        for first in range(0, tokens, step):
            part = queries.part(first, first + step)
            rows = part.values.shape[1]
            indices = self._client.indexer_select(
                _widened(part.values, query_dtype),
                part.weights.flatten(0, 1).float() * math.sqrt(KEY_GROUP / size),
                pages.cache,
                pages.table,
                torch.arange(0, (batch + 1) * rows, rows, dtype=torch.int32, device=device),
                lengths,
                k=k,
                slot_mapping=slots,
                ue8m0=True,
                max_keys=count,
                row_ends=part.seen_keys(count).flatten(),
                mask=None if part.mask is None else part.mask.flatten(0, 1),
                stream_ordered=ordered,
                **ranking._asdict(),
            )
            results.append(indices.view(batch, rows, -1))
            k = slots = None
        pages.end_update(keys)
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)
