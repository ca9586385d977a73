"""The indexer in plain torch, on the CPU."""

import itertools
import math

import numpy as np
import torch

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
SCORES_TOLERANCE = 1e-3


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def sums(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def quantize(x, format=FN, *, epsilon=1e-10, ue8m0=False, group=128):
    """Values like x, and a scale for each group of its last dimension."""
    largest = torch.tensor({FN: 448.0, FNUZ: 224.0}[format])
    groups = x.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1).clamp(min=epsilon) / largest
    if ue8m0:
        scales = scales.clamp(min=1e-10).double().log2().ceil().exp2().float()
    values = (groups / scales[..., None]).clamp(-largest, largest)
    return values.flatten(-2).to(format), scales


def quantize_keys(k, format=FN, ue8m0=False):
    return quantize(k, format, epsilon=1e-4, ue8m0=ue8m0)


def fold(raw_weights, q_scales):
    """The weights [T, H] that go with a quantised q, from its scales [T, H, 1]."""
    heads = raw_weights.shape[1]
    factors = torch.tensor([128**-0.5, heads**-0.5])
    return raw_weights.float() * q_scales[..., 0] * factors[0] * factors[1]


def store(blocks, slots, values, scales, preshuffled=False):
    """Puts keys [T, D] with distinct slots into the bytes [blocks, P, D + D / 32] of a cache."""
    block_size, size = blocks.shape[1], values.shape[1]
    kept = slots >= 0
    block, o = slots[kept, None].long() // block_size, slots[kept, None].long() % block_size
    d = torch.arange(size)
    if preshuffled:
        places = o // 16 * 16 * size + d // 16 * 256 + o % 16 * 16 + d % 16
    else:
        places = o * size + d
    flat, scale_bytes = blocks.view(len(blocks), -1), size // 32
    flat[block, places] = values.view(torch.uint8)[kept]
    places = block_size * size + o * scale_bytes + torch.arange(scale_bytes)
    flat[block, places] = scales.view(torch.uint8)[kept]
    return blocks


def block_table(lengths, block_size):
    """Gives the requests blocks in no order, and -1 where they need none. Also counts them."""
    needs = [-(-length // block_size) for length in lengths]
    order = torch.randperm(sum(needs) + 1, generator=torch.Generator().manual_seed(sum(needs)))
    table = torch.full((len(needs), max(needs) + 1), -1, dtype=torch.int32)
    for row, blocks in zip(table, order[:-1].split(needs), strict=True):
        row[: len(blocks)] = blocks
    return table, len(order)


def slots_of(table_row, positions, block_size):
    """-1 stays -1."""
    slots = table_row.long()[positions // block_size] * block_size + positions % block_size
    return slots.where(positions >= 0, -1)


def scores(q, keys, key_scales, weights):
    """Of all keys [N, D] for each query of q [T, H, D], in float64."""
    keys = keys.double()
    rows = [w.double() @ (h.double() @ keys.T).relu() for h, w in zip(q, weights, strict=True)]
    return torch.stack(rows) * key_scales.double().flatten()


def causal_scores(q, k, raw_weights):
    """Of one request's tokens, each for the keys up to its own, with power-of-two scales."""
    q, q_scales = quantize(q, ue8m0=True)
    rows = scores(q, *quantize_keys(k, ue8m0=True), fold(raw_weights, q_scales))
    return [row[: t + 1] for t, row in enumerate(rows)]


def windowed(rows, starts, ends):
    columns = torch.arange(rows.shape[1])
    return rows.where((columns >= starts[:, None]) & (columns < ends[:, None]), -math.inf)


def top_k(windows, k):
    """For each vector, the places of its k best values in ascending order, and then -1."""
    indices = torch.full((len(windows), k), -1, dtype=torch.int32)
    for row, window in zip(indices, windows, strict=True):
        values = np.asarray(window)
        best = np.argsort(-values, kind="stable")[:k]  # NaN sorts last.
        row[: len(best)] = torch.from_numpy(np.sort(best))
    return indices


def assert_same(actual, expected):
    """To the bit."""
    actual = torch.as_tensor(actual).cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.is_floating_point():
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[actual.itemsize]
        actual, expected = actual.view(bits), expected.view(bits)
    np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def assert_scores(actual, expected, outside=-math.inf):
    """`expected` is -inf outside the windows."""
    actual, inside = actual.cpu(), expected.isfinite()
    assert (actual.dtype, actual.shape) == (torch.float32, expected.shape)
    assert (actual[~inside] == outside).all(), "a column outside its window"
    error = (actual[inside] - expected[inside]).norm() / expected[inside].norm()
    assert error <= SCORES_TOLERANCE, f"the relative error is {error}"


def assert_selection(indices, windows):
    """Each row is the top-k of its window, but for keys that score all but the same as the cut."""
    k = indices.shape[1]
    for got, wanted, window in zip(indices.cpu(), top_k(windows, k), windows, strict=True):
        if len(window) <= k:
            assert_same(got, wanted)
            continue
        assert got[0] >= 0 and (got.diff() > 0).all() and got[-1] < len(window), got
        swapped = sorted(set(got.tolist()) ^ set(wanted.tolist()))
        distances = (window[swapped] - window[wanted].min()).abs()
        # Either of two keys that change places may be off by the tolerance.
        near = 2 * SCORES_TOLERANCE * window.square().mean().sqrt()
        assert (distances <= near).all(), f"keys {swapped} are {distances} from the cut"
