"""Turns the metadata of vLLM's indexer into the arguments of IndexerSelect.

vLLM's lengths already count keys, also where a key pools several tokens.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

# Multiples of a step, by the step, their number and device. Kept for good, since graphs read them.
_starts: dict[tuple[int, int, torch.device], torch.Tensor] = {}


class Rows(NamedTuple):
    """Neighbouring tokens of a step, for one call."""

    start: int
    end: int
    block_table: torch.Tensor
    cu_seq_lens: torch.Tensor
    seq_lens: torch.Tensor
    row_ends: torch.Tensor
    max_keys: int = 0


def rows_of(metadata: Any, block_size: int) -> list[Rows]:
    """The decoded tokens, which come first, and then each chunk of prefills."""
    tokens, prefill = metadata.num_decode_tokens, metadata.prefill
    parts = [_decodes(metadata.decode, tokens)] if tokens else []
    if prefill is not None:
        # A step's layers share its metadata. A copy of that may have been given other prefills.
        if getattr(metadata, "expertd_prefill", None) is not prefill:
            metadata.expertd_prefill = prefill
            metadata.expertd_rows = [
                _prefills(chunk, block_size, metadata.max_seq_len)
                for chunk in prefill.chunks
                if chunk.token_end > chunk.token_start
            ]
        parts += metadata.expertd_rows
    return parts


def _uniform_starts(requests: int, each: int, device: torch.device) -> torch.Tensor:
    # What a capture computes exists only after a replay, so it must not be kept for other calls.
    # vLLM runs each size once before it captures it, which leaves the numbers here.
    key = (each, 1 << requests.bit_length(), device)
    if key not in _starts:
        made = torch.arange(0, each * key[1], each, dtype=torch.int32, device=device)
        if made.is_cuda and torch.cuda.is_current_stream_capturing():
            return made[: requests + 1]
        _starts[key] = made
    return _starts[key][: requests + 1]


def _decodes(decode: Any, tokens: int) -> Rows:
    """Only the table bounds their keys, as a graph is replayed for ever longer requests."""
    requests = min(len(decode.decode_lens), len(decode.seq_lens))
    lengths = decode.seq_lens[:requests].reshape(requests, -1)  # For each token of each request.
    each, device = lengths.shape[1], lengths.device
    if not decode.requires_padding and tokens == requests * each:
        starts, row_ends = _uniform_starts(requests, each, device), lengths.reshape(-1)
    else:  # A request with fewer tokens has the last lengths of its row.
        ends = decode.decode_lens[:requests].cumsum(0, dtype=torch.int32)
        starts = torch.nn.functional.pad(ends, (1, 0))
        token = torch.arange(tokens, dtype=torch.int32, device=device)
        request = torch.searchsorted(ends, token, right=True).clamp(max=requests - 1)
        row_ends = lengths[request, (each + token - ends[request]).clamp(0, each - 1)]
    return Rows(0, tokens, decode.block_table[:requests], starts, lengths[:, -1], row_ends)


def _prefills(chunk: Any, block_size: int, longest: int) -> Rows:
    # vLLM lays the requests' keys end to end, and gives each token its window of those. The tokens
    # of a request without keys go to the next one, of whose keys they see none.
    key_starts, window_starts = chunk.cu_seq_lens, chunk.cu_seqlen_ks
    return Rows(
        chunk.token_start,
        chunk.token_end,
        chunk.block_table,
        cu_seq_lens=torch.searchsorted(window_starts, key_starts, out_int32=True),
        seq_lens=key_starts.diff(),
        row_ends=chunk.cu_seqlen_ke - window_starts,
        max_keys=max(
            1, min(longest, chunk.total_seq_lens, chunk.block_table.shape[1] * block_size)
        ),
    )
