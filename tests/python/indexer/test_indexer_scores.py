"""The two logits ops and the two top-k ops."""

import math

import indexer_reference as reference
import numpy as np
import pytest
import torch
from indexer_reference import FN, FNUZ, assert_same, assert_scores, ints, sums
from reference import randn

pytest_plugins = ["indexer_fixtures"]

STARTS, ENDS = ints([0, 17, 300, 40, 299, 130]), ints([100, 18, 300, 30, 300, 260])


def dense_inputs(heads=32, format=FN):
    """q, keys, their scales and the weights, and then the clean result."""
    keys, scales = reference.quantize_keys(randn(300, 128), format)
    q = reference.quantize(randn(6, heads, 128), format)[0]
    inputs = q, keys, scales[:, 0], randn(6, heads)
    return inputs, reference.windowed(reference.scores(*inputs), STARTS, ENDS)


def test_the_worked_example(indexer):
    q = torch.tensor([[[1.0, 2], [-1, 1]]]).to(FN)
    keys = torch.tensor([[2.0, 0], [0, 1], [-2, 0], [1, 1], [0, -1], [4, 0]]).to(FN)
    scales, weights = torch.tensor([1, 2, 0.5, 4, 1, 0.25]), torch.tensor([[0.5, -2]])
    inputs, window = indexer.put(q, keys, scales, weights), indexer.put(ints([1]), ints([6]))
    whole = indexer.client.fp8_mqa_logits(*inputs, *indexer.put(ints([0]), ints([6])))
    assert whole.tolist() == [[1, -2, -2, 6, 0, 0.5]]
    logits = indexer.client.fp8_mqa_logits(*inputs, *window)
    assert logits.tolist() == [[-math.inf, -2, -2, 6, 0, 0.5]]
    for expected in [2, 3, 4], [0, 2, 3, 4], [0, 1, 2, 3, 4, -1]:
        indices = indexer.client.top_k_per_row_prefill(logits, *window, len(expected))
        assert indices.tolist() == [expected]


@pytest.mark.parametrize(("heads", "format"), [(32, FN), (64, FN), (5, FNUZ)])
def test_dense_logits(indexer, heads, format):
    inputs, expected = dense_inputs(heads, format)
    logits = indexer.client.fp8_mqa_logits(*indexer.put(*inputs, STARTS, ENDS))
    assert logits.device == torch.device(indexer.device)
    assert_scores(logits, expected)


def test_relative_logits(indexer):
    inputs, dense = dense_inputs()
    given = indexer.put(*inputs, STARTS, ENDS)
    logits = indexer.client.fp8_mqa_logits(*given, relative=True, max_keys=130)
    shifted = [row.roll(-start)[:130] for row, start in zip(dense, STARTS.tolist(), strict=True)]
    assert_scores(logits, reference.windowed(torch.stack(shifted), STARTS * 0, ENDS - STARTS))


@pytest.mark.parametrize("in_region", [False, True])
def test_unclean_logits_into_padded_rows(indexer, in_region):
    inputs, expected = dense_inputs()
    padded = indexer.full((6, 512), 7, torch.float32)
    if in_region:
        padded = indexer.client.empty(padded.shape, padded.dtype, padded.device).copy_(padded)
    out, given = padded[:, :300], indexer.put(*inputs, STARTS, ENDS)
    assert indexer.client.fp8_mqa_logits(*given, clean=False, out=out) is out
    assert_scores(out, expected, outside=7 if indexer.local else 0)
    assert (padded[:, 300:] == 7).all()


@pytest.mark.parametrize(
    ("seq_lens", "row_lengths"),
    [
        ([200, 0, 65], [200, 0, 65]),
        ([5, 0, 65], [4, 5, 0, 0, 64, 65]),
        ([200, 1, 3], [198, 199, 200, 0, 0, 1, 1, 2, 3]),
        ([[200, 3], [1, -4], [0, 65]], [200, 3, 1, 0, 0, 65]),
    ],
)
@pytest.mark.parametrize("layout", [(64, FN, False), (7, FN, False), (16, FNUZ, True)])
def test_paged_logits(indexer, seq_lens, row_lengths, layout):
    pages, rows = indexer.pages([200, 1, 65], *layout), len(row_lengths)
    q = reference.quantize(randn(3, rows // 3, 64, 128), layout[1])[0]
    weights = randn(rows, 64)
    given, *rest = indexer.put(q, weights, ints(seq_lens), pages.table)
    logits = indexer.client.fp8_paged_mqa_logits(given, pages.cache, *rest)
    width = pages.table.shape[1] * layout[0]
    assert_scores(logits, pages.logits(q, weights, row_lengths, width))


def test_paged_logits_of_a_given_width(indexer):
    pages, weights = indexer.pages([100, 3]), randn(2, 32)
    q = reference.quantize(randn(2, 1, 32, 128))[0]
    expected = pages.logits(q, weights, [100, 3], 101)
    given, *rest = indexer.put(q, weights, ints([100, 3]), pages.table)
    op, out = indexer.client.fp8_paged_mqa_logits, indexer.full((2, 101), 7, torch.float32)
    assert_scores(op(given, pages.cache, *rest, max_keys=101), expected)
    assert op(given, pages.cache, *rest, clean=False, out=out) is out
    assert_scores(out, expected, outside=7 if indexer.local else 0)


def hard_logits(width):
    """Rows that are random, nearly equal, mostly zeros, and mostly not finite."""
    logits = randn(4, width)
    logits[1] = 1 + (logits[1] * 100).round() * 2**-23
    logits[2] *= logits[2].abs() > 2.5
    logits[3, logits[0] < 1] = -math.inf
    logits[3, logits[0] < 0.9] = math.nan
    return logits


@pytest.mark.parametrize("k", [1, 100, 2048, 8192])
def test_top_k_of_prefill(indexer, k):
    logits, starts, ends = hard_logits(9000), [3, 0, 1000, 1], [8999, 9000, 6001, 8500]
    indices = indexer.client.top_k_per_row_prefill(
        *indexer.put(logits, ints(starts), ints(ends)), k
    )
    assert indices.device == torch.device(indexer.device)
    windows = [row[start:end] for row, start, end in zip(logits, starts, ends, strict=True)]
    assert_same(indices, reference.top_k(windows, k))


@pytest.mark.parametrize(
    ("seq_lens", "next_n", "row_lengths"),
    [
        ([500, 0, -3, 64], 1, [500, 0, 0, 64]),
        ([500, 1], 2, [499, 500, 0, 1]),
        ([[20, 500], [65, -1]], 2, [20, 500, 65, 0]),
    ],
)
def test_top_k_of_decode(indexer, seq_lens, next_n, row_lengths):
    logits, out = hard_logits(500), indexer.full((4, 80), 7)
    given = indexer.put(logits, ints(seq_lens))
    indexer.client.top_k_per_row_decode(*given, 64, next_n=next_n, out=out[:, :64])
    windows = [row[:length] for row, length in zip(logits, row_lengths, strict=True)]
    assert_same(out[:, :64], reference.top_k(windows, 64))
    assert (out[:, 64:] == 7).all()


def test_top_k_translates(indexer):
    logits, ends = hard_logits(500), [500, 3, 200, 0]
    places = reference.top_k([row[:end] for row, end in zip(logits, ends, strict=True)], 16)
    table, offsets = reference.block_table([500, 0, 200], 7)[0], ints([10, -20, 30, 40])
    logits, ends, raw = *indexer.put(logits, ints(ends)), indexer.full((4, 16), 7)
    op = indexer.client.top_k_per_row_prefill

    shifted = op(logits, None, ends, 16, index_offsets=indexer.put(offsets))
    assert_same(shifted, (places + offsets[:, None]).where(places >= 0, -1))

    given, starts = indexer.put(table, sums([2, 0, 2]))
    slots = op(
        logits, None, ends, 16, block_table=given, block_size=7, cu_seq_lens=starts, raw_indices=raw
    )
    expected = [reference.slots_of(table[b], places[r], 7) for r, b in enumerate([0, 0, 2, 2])]
    assert_same(slots, torch.stack(expected).int())
    assert_same(raw, places)


def test_top_k_of_numpy(indexer):
    logits = hard_logits(300).numpy().T.copy().T
    indices = indexer.client.top_k_per_row_decode(logits, np.full(4, 300, np.int32), 20)
    assert isinstance(indices, np.ndarray)
    assert_same(indices, reference.top_k(logits, 20))


def test_no_tokens(indexer):
    client, pages = indexer.client, indexer.pages([3])
    q, weights, none = indexer.put(torch.empty(0, 32, 128, dtype=FN), randn(0, 32), ints([]))
    keys, scales, table, starts = indexer.put(pages.keys, pages.scales, pages.table, sums([0]))
    k = indexer.put(randn(0, 128))
    assert [part.shape for part in client.per_token_group_quant(k)] == [(0, 128), (0, 1)]
    client.indexer_k_quant_and_cache(k, pages.cache, none)
    assert client.gather_indexer_k_quant_cache(pages.cache, table, starts)[0].shape == (0, 128)
    logits = client.fp8_mqa_logits(q, keys, scales[:, 0], weights, none, none)
    assert logits.shape == (0, 3)
    paged = client.fp8_paged_mqa_logits(q[:, None], pages.cache, weights, none, table[:0])
    assert paged.shape == (0, 128)
    assert client.top_k_per_row_prefill(logits, none, none, 4).shape == (0, 4)
    assert client.top_k_per_row_decode(paged, none, 4).shape == (0, 4)
    selected = client.indexer_select(q, weights, pages.cache, table, starts, starts[1:], 4)
    assert selected.shape == (0, 4)
