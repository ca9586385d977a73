"""IndexerSelect, against plain torch and against the chain of single ops."""

import re
from pathlib import Path

import indexer_reference as reference
import pytest
import torch
from indexer_reference import FN, FNUZ, assert_same, assert_selection, ints, sums
from reference import randn

pytest_plugins = ["indexer_fixtures"]

BLOCK = 64


class Batch:
    """Request b has lengths[b] tokens, of which the last queries[b] are new."""

    def __init__(self, queries, lengths, heads, *, format=FN, ue8m0=True, tokens_per_key=1):
        self.queries, self.lengths, self.format, self.ue8m0 = queries, lengths, format, ue8m0
        self.tokens_per_key = tokens_per_key
        self.keys = [length // tokens_per_key for length in lengths]
        self.table, self.blocks = reference.block_table(self.keys, BLOCK)
        self.q = randn(sum(queries), heads, 128, dtype=torch.bfloat16)
        self.weights = randn(sum(queries), heads, dtype=torch.bfloat16)
        self.k = randn(sum(self.keys), 128, dtype=torch.bfloat16)
        # For each token, its request and the number of keys that it sees.
        self.requests = torch.arange(len(queries)).repeat_interleave(ints(queries))
        self.seen = torch.cat(
            [
                torch.arange(length - new + 1, length + 1).clamp(min=0) // tokens_per_key
                for new, length in zip(queries, lengths, strict=True)
            ]
        ).int()
        # For each key, its slot and whether this step writes it.
        slots, fresh = [], []
        for row, new, length in zip(self.table, queries, lengths, strict=True):
            positions = torch.arange(length // tokens_per_key)
            slots.append(reference.slots_of(row, positions, BLOCK))
            fresh.append(positions >= (length - new) // tokens_per_key)
        self.slots, self.fresh = torch.cat(slots), torch.cat(fresh)

    def contents(self, *, after):
        blocks = torch.full((self.blocks, BLOCK, 132), 0xFF, dtype=torch.uint8)
        slots = self.slots if after else self.slots.where(~self.fresh, -1)
        keys = reference.quantize_keys(self.k, self.format, self.ue8m0)
        return reference.store(blocks, slots, *keys)

    def quantized(self):
        q, scales = reference.quantize(self.q, self.format, ue8m0=self.ue8m0)
        return q, reference.fold(self.weights, scales)

    def windows(self):
        """Each token's scores."""
        keys, scales = reference.quantize_keys(self.k, self.format, self.ue8m0)
        q, weights = (part.split(self.queries) for part in self.quantized())
        rows = []
        for request in zip(q, keys.split(self.keys), scales.split(self.keys), weights, strict=True):
            rows += reference.scores(*request) if len(request[0]) else []
        return [row[:seen] for row, seen in zip(rows, self.seen, strict=True)]

    def select(self, indexer, top_k, queries=None, cache=None, **options):
        q, weights, k, slots = indexer.put(
            *(queries or (self.q, self.weights)), self.k[self.fresh], self.slots[self.fresh]
        )
        return indexer.client.indexer_select(
            q,
            weights,
            cache or indexer.cache(self.contents(after=False), self.format),
            *indexer.put(self.table, sums(self.queries), ints(self.lengths)),
            top_k,
            **{"k": k, "slot_mapping": slots} | options,
            ue8m0=self.ue8m0,
            tokens_per_key=self.tokens_per_key,
        )


def mixed(heads=32, **options):
    """Three decode requests, of which one is padding; an idle one; and two of prefill."""
    return Batch([1, 1, 1, 0, 90, 70], [2100, 0, 33, 50, 90, 700], heads, **options)


def chain(indexer, batch, decodes, top_k):
    """As vLLM does it: paged logits for the first requests, and gathered keys for the others."""
    client, put = indexer.client, indexer.put
    cache = indexer.cache(batch.contents(after=False), batch.format)
    k, slots, table, seen = put(
        batch.k[batch.fresh], batch.slots[batch.fresh], batch.table, batch.seen
    )
    client.indexer_k_quant_and_cache(k, cache, slots, ue8m0=batch.ue8m0)
    q, scales = client.per_token_group_quant(
        put(batch.q).flatten(0, 1), dtype=batch.format, ue8m0=batch.ue8m0
    )
    q = q.view(batch.q.shape)
    weights = put(reference.fold(batch.weights, scales.cpu().view(*batch.weights.shape, 1)))

    head, tail = slice(decodes), slice(decodes, None)
    logits = client.fp8_paged_mqa_logits(
        q[head, None], cache, weights[head], seen[head], table[head], clean=False
    )
    decode = client.top_k_per_row_decode(logits, seen[head], top_k)

    firsts = sums(batch.keys[tail])
    keys, key_scales = client.gather_indexer_k_quant_cache(cache, table[tail], put(firsts))
    starts = put(firsts[batch.requests[tail] - decodes])
    window = starts, starts + seen[tail]
    logits = client.fp8_mqa_logits(
        q[tail], keys, key_scales[:, 0], weights[tail], *window, clean=False
    )
    return torch.cat([decode, client.top_k_per_row_prefill(logits, *window, top_k)]).cpu()


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 64},
        {"ue8m0": False},
        {"heads": 7, "format": FNUZ},
        {"tokens_per_key": 4},
    ],
    ids=str,
)
def test_a_mixed_batch(indexer, options):
    batch = mixed(**options)
    cache = indexer.cache(batch.contents(after=False), batch.format)
    indices = batch.select(indexer, 16, cache=cache)
    assert indices.device == torch.device(indexer.device)
    assert_same(indexer.contents(cache), batch.contents(after=True))
    assert_same(indices, chain(indexer, batch, 3, 16))
    assert_selection(indices, batch.windows())


def test_other_ways_to_ask_for_the_same(indexer):
    batch = mixed()
    expected = batch.select(indexer, 48).cpu()
    assert_same(batch.select(indexer, 48, batch.quantized()), expected)
    assert_same(batch.select(indexer, 48, (batch.q, batch.weights.float())), expected)
    assert_same(batch.select(indexer, 48, max_keys=2100), expected)
    stored = indexer.cache(batch.contents(after=True))
    assert_same(batch.select(indexer, 48, cache=stored, k=None, slot_mapping=None), expected)

    padded = [torch.cat([part, part[:3]]) for part in (batch.q, batch.weights)]
    out = indexer.full((len(expected) + 3, 48), 7)
    assert batch.select(indexer, 48, padded, out=out) is out
    assert_same(out[:-3], expected)
    assert (out[-3:] == -1).all()

    rows = zip(batch.table[batch.requests], expected, strict=True)
    slots = torch.stack([reference.slots_of(*row, BLOCK) for row in rows])
    assert_same(batch.select(indexer, 48, translate=True), slots.int())


def test_the_longest_context_of_deepseek(indexer):
    """The daemon's scratch holds fewer rows than this batch has."""
    batch = Batch([1, 4], [3000, 163_840], 64)
    indices = batch.select(indexer, 2048)
    assert_selection(indices, batch.windows())
    assert_same(indices, chain(indexer, batch, 1, 2048))


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[3] / "docs/indexer.md").read_text()
    code, *_ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)  # The second needs a GPU.
    exec(code, variables := {})
    *inputs, prefill, decode = (
        torch.from_numpy(variables[name]) for name in ("q", "k", "weights", "prefill", "decode")
    )
    assert (prefill.shape, decode.shape) == ((200, 32), (1, 32))
    assert_selection(torch.cat([prefill, decode]), reference.causal_scores(*inputs))


def test_the_comparator_finds_a_wrong_key():
    windows = [randn(5000).double()]
    indices = reference.top_k(windows, 100)
    indices[0, windows[0][indices[0]].argmin()] = windows[0].argsort(descending=True)[110]
    with pytest.raises(AssertionError, match="from the cut"):
        assert_selection(indices.sort().values, windows)
