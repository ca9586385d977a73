"""Makes the indexers of transformers' sparse-attention models score and select in the daemon.

An indexer keeps its weights and its place in transformers' cache, and gains a base class from here.
That class makes the queries and the keys, and gives the selection in the form that the model's
attention expects.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.functional import linear, pad
from transformers import Cache

from expertd._client import Client
from expertd._core._types import Error
from expertd._ops._indexer_cache import KEY_GROUP
from expertd.integrations.transformers._selector import Keys, Mode, Queries, Ranking, Selector

# The daemon's limits.
_MOST_HEADS = 128
_MOST_SELECTED = 8192

_Rotation = tuple[torch.Tensor, torch.Tensor]


class _Indexer:
    """A subclass has `select`, with the parameters of the family's `forward`."""

    selector: Selector
    stock: Any  # The family's class.

    def forward(self: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Both ways leave the keys in transformers' cache, so each step may take either.
        if torch.compiler.is_compiling() or not self.selector.takes(hidden_states):
            return self.stock.forward(self, hidden_states, *args, **kwargs)
        with torch.no_grad():
            return self.select(hidden_states, *args, **kwargs)

    def family_function(self, name: str) -> Any:
        return getattr(sys.modules[self.stock.__module__], name)


def _head_weights(projection: Any, x: torch.Tensor) -> Any:
    return projection(x.to(projection.weight.dtype))


class _DeepseekV32(_Indexer):
    """A key for each token."""

    rope = "apply_rotary_pos_emb"
    rope_comes_last = False

    def new_keys(self: Any, x: torch.Tensor) -> Any:
        return self.k_norm(self.wk(x))

    def rotate(
        self: Any, q: torch.Tensor, k: torch.Tensor, rotation: _Rotation
    ) -> list[torch.Tensor]:
        """Applies RoPE to its part of each head of q and k, which are [B, S, heads, D]."""
        size = self.qk_rope_head_dim
        first = self.head_dim - size if self.rope_comes_last else 0
        parts = (each.narrow(-1, first, size) for each in (q, k))
        rotated = self.family_function(self.rope)(*parts, *rotation, unsqueeze_dim=2)
        return [
            torch.cat([whole[..., :first], part, whole[..., first + size :]], dim=-1)
            for whole, part in zip((q, k), rotated, strict=True)
        ]

    def select(
        self: Any,
        hidden_states: torch.Tensor,
        q_resid: torch.Tensor,
        position_embeddings: _Rotation,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        past_key_values: Cache | None = None,
    ) -> torch.Tensor:
        q = self.wq_b(q_resid).unflatten(-1, (-1, self.head_dim))
        q, k = self.rotate(q, self.new_keys(hidden_states)[:, :, None], position_embeddings)
        keys = Keys(k[:, :, 0])
        if past_key_values is not None:
            owner = past_key_values.layers[self.layer_idx]
            earlier = getattr(owner, "indexer_keys", None)
            keys = Keys(past_key_values.update_indexer(keys.values, self.layer_idx), owner, earlier)
        queries = Queries(q, _head_weights(self.weights_proj, hidden_states), mask=attention_mask)
        indices = self.selector.select(queries, keys, Ranking(self.index_topk))
        # Attention takes no -1. Where there is one in place j, the mask hides key j.
        places = torch.arange(indices.shape[-1], dtype=indices.dtype, device=indices.device)
        return torch.where(indices < 0, places, indices)


class _Glm5(_DeepseekV32):
    rope = "apply_rotary_pos_emb_interleave"


class _HyV4(_DeepseekV32):
    rope_comes_last = True

    def new_keys(self: Any, x: torch.Tensor) -> Any:
        return self.k_norm(self.wk(x).to(self.k_norm.weight.dtype)).to(x.dtype)


class _Glm5Next(_Indexer):
    """A key for each pool of tokens. It returns the tokens of the best pools, and of the last."""

    def select(
        self: Any,
        hidden_states: torch.Tensor,
        q_resid: torch.Tensor,
        attention_mask: torch.Tensor,
        past_key_values: Cache | None,
    ) -> torch.Tensor:
        # The cache has a token's key, its gates for pooling, and whether it is not padding.
        gates = linear(hidden_states, self.index_kpool_compress_gate)
        k = self.k_norm(self.wk(hidden_states))
        states = torch.cat([k, gates, attention_mask[..., None].to(k.dtype)], dim=-1)
        batch, tokens, _ = states.shape
        positions, owner = torch.arange(tokens, device=k.device), None
        if past_key_values is not None:
            states = past_key_values.update_indexer(states, self.layer_idx)
            owner = past_key_values.layers[self.layer_idx]
            positions += owner.get_seq_length() - tokens
        positions = positions.repeat(batch, 1)

        # A token sees the whole pools that end at it or before it.
        pools, members, whole = self.get_pooled_states(packed_states=states)
        reached = members[..., -1].masked_fill(~whole, -1).cummax(dim=1).values
        queries = Queries(
            self.wq_b(q_resid).unflatten(-1, (-1, self.head_dim)),
            _head_weights(self.weights_proj, hidden_states),
            torch.searchsorted(reached.contiguous(), positions, right=True),
            whole[:, None],
        )
        ranking = Ranking(self.index_topk // self.index_kpool)
        best = self.selector.select(queries, Keys(pools, owner), ranking)

        # A pool that is not whole has no members, nor has the extra one that -1 picks.
        members = pad(members.int().masked_fill(~whole[..., None], -1), (0, 0, 0, 1), value=-1)
        indices = members[torch.arange(batch, device=k.device)[:, None, None], best].flatten(2)
        indices = pad(indices, (0, self.index_topk - indices.shape[-1]), value=-1)
        if self.index_kpool_always_select_tail:
            indices = torch.cat([indices, self.tail(states[..., -1].bool(), positions)], dim=-1)
        return indices.masked_fill_(~attention_mask[..., None], -1)

    def tail(self: Any, real: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """[B, S, pool size - 1]: the tokens after each one's last whole pool, and then -1."""
        seen = real.cumsum(dim=1).gather(1, positions)[..., None]
        end = real.int().argmax(dim=1)[:, None, None] + seen
        tail = end - seen % self.index_kpool + torch.arange(self.index_kpool - 1, device=end.device)
        is_real = real.gather(1, tail.flatten(1).clamp(max=real.shape[1] - 1)).view_as(tail)
        return torch.where((tail < end) & is_real, tail, -1).int()


class _ScorerReachedError(Exception):
    """Its `args` are the scorer's."""


class _UpToTheScorer:
    """Stands for a DeepSeek-V4 indexer in its own `forward`, which it ends at the scoring."""

    def __init__(self, indexer: object) -> None:
        self._indexer = indexer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._indexer, name)

    def scorer(self, q: torch.Tensor, keys: torch.Tensor, hidden_states: torch.Tensor) -> NoReturn:
        raise _ScorerReachedError(q, keys)


class _DeepseekV4(_Indexer):
    """A compressed key for every few tokens. transformers' own code compresses them."""

    def select(
        self: Any,
        hidden_states: torch.Tensor,
        q_residual: torch.Tensor,
        position_ids: torch.Tensor,
        past_key_values: Cache | None,
        layer_idx: int,
    ) -> Any:
        owner: Any = None if past_key_values is None else past_key_values.layers[layer_idx]
        earlier = None if owner is None else owner.compressed_kv["indexer"]
        arguments = (hidden_states, q_residual, position_ids, past_key_values, layer_idx)
        try:
            return self.stock.forward(_UpToTheScorer(self), *arguments)
        except _ScorerReachedError as reached:
            q, k = reached.args
        weights = self.scorer.weights_proj(hidden_states)
        queries = Queries(q, weights, (position_ids + 1) // self.compress_rate)
        return self.selector.select(
            queries, Keys(k, owner, earlier), Ranking(self.index_topk)
        ).long()


class _MiniMaxM3(_Indexer):
    """Each head selects blocks of keys for itself, by their largest dot product."""

    def select(
        self: Any,
        hidden_states: torch.Tensor,
        position_embeddings: _Rotation,
        past_key_values: Cache | None,
        position_ids: torch.Tensor,
    ) -> Any:
        # [B, heads, S, D], as the family's RoPE and cache take them.
        q = self.q_norm(self.q_proj(hidden_states).unflatten(-1, (-1, self.head_dim))).transpose(
            1, 2
        )
        k = self.k_norm(self.k_proj(hidden_states))[:, None]
        rotation = (each[..., : self.head_dim] for each in position_embeddings)
        q, k = self.family_function("apply_rotary_pos_emb")(q, k, *rotation)
        keys = Keys(k[:, 0])
        if past_key_values is not None:
            owner: Any = past_key_values.layers[self.layer_idx]
            earlier = None if owner.idx_keys is None else owner.idx_keys[:, 0]
            keys = Keys(owner.update_index(k)[:, 0], owner, earlier)

        # A head is a token to the daemon, with the heads q and -q: max(0, x) - max(0, -x) is x.
        rows = q.transpose(1, 2).flatten(1, 2)
        signs = torch.arange(1, -2, -2, dtype=torch.float32, device=q.device)
        queries = Queries(
            torch.stack([rows, -rows], dim=2),
            signs[None, None],
            (position_ids + 1).repeat_interleave(self.num_heads, dim=1),
        )
        ranking = Ranking(self.topk_blocks, self.block_size, self.local_blocks)
        blocks = self.selector.select(queries, keys, ranking)
        return blocks.unflatten(1, (-1, self.num_heads)).transpose(1, 2).long().contiguous()


_BASES: dict[str, Any] = {
    "AXK2Indexer": _DeepseekV32,
    "DeepseekV32Indexer": _DeepseekV32,
    "DeepseekV4Indexer": _DeepseekV4,
    "Glm5NextTextIndexer": _Glm5Next,
    "GlmMoeDsaIndexer": _Glm5,
    "HYV4Indexer": _HyV4,
    "MiniMaxM3VLIndexer": _MiniMaxM3,
}


def _obstacle(indexer: Any) -> str | None:
    """Why the daemon cannot run it."""
    stock = type(indexer)
    base = _BASES.get(stock.__name__)
    if base is None or not stock.__module__.startswith("transformers."):
        return "expertd does not know it"
    if list(inspect.signature(stock.forward).parameters) != list(
        inspect.signature(base.select).parameters
    ):
        return "this version of transformers calls it in a way that expertd does not know"
    for name, most in (
        ("head_dim", KEY_GROUP),
        ("n_heads", _MOST_HEADS),
        ("num_heads", _MOST_HEADS),
        ("index_topk", _MOST_SELECTED),
        ("topk_blocks", _MOST_SELECTED),
    ):
        if getattr(indexer, name, 0) > most:
            return f"its {name} is {getattr(indexer, name)}, but the limit is {most}"
    return None


@functools.cache
def _served_class(stock: type) -> type:
    return type(f"Expertd{stock.__name__}", (_BASES[stock.__name__], stock), {"stock": stock})


def serve_indexers(model: nn.Module, client: Client, mode: Mode) -> None:
    """With "auto", an indexer that the daemon cannot run stays as it is."""
    indexers: list[Any] = [
        part for part in model.modules() if type(part).__name__.endswith("Indexer")
    ]
    if mode == "off" or not indexers:
        return
    selector = Selector(client, mode)
    for indexer in indexers:
        if (obstacle := _obstacle(indexer)) is None:
            stock: type = type(indexer)
            indexer.__class__ = _served_class(stock)
            indexer.selector = selector
        elif mode != "auto":
            why = f"indexer={mode!r} cannot serve {type(indexer).__name__}: {obstacle}"
            raise Error("UNIMPLEMENTED", why)
