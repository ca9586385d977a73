"""IndexerSelect on keys that are not FP8, and with its masks and sparse blocks, against torch."""

import math

import indexer_reference as reference
import pytest
import torch
from indexer_reference import assert_same, assert_selection, ints
from reference import randn

pytest_plugins = ["indexer_fixtures"]

KEYS, TOKENS = 150, 9
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def mxfp4(x):
    """The codes, the scales' exponents, and the values that they stand for."""
    groups = x.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    distances = ((groups / exponents.exp2()).abs()[..., None] - E2M1).abs()
    codes = (distances + 1e-6 * (torch.arange(8) % 2)).argmin(-1)  # Ties go to an even code.
    values = E2M1[codes].copysign(groups) * exponents.exp2()
    return (codes + 8 * groups.signbit()).flatten(-2), exponents[..., 0], values.flatten(-2)


def select(indexer, q, weights, k, top_k, format, **options):
    """For one request, whose last tokens are q's. Also returns the cache's bytes."""
    cache = indexer.client.indexer_cache(1, KEYS, format=format, device=indexer.device)
    lengths = ints([[0]]), ints([0, len(q)]), ints([KEYS])
    keys = {"k": indexer.put(k), "slot_mapping": torch.arange(KEYS)}
    indices = indexer.client.indexer_select(
        *indexer.put(q, weights), cache, *lengths, top_k, **keys, **options
    )
    return indices.cpu(), torch.from_numpy(cache.blocks.read()).flatten()


def causal(scores):
    return [row[: KEYS - TOKENS + t + 1] for t, row in enumerate(scores)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_unquantised_keys(indexer, dtype):
    q, k, weights = (
        randn(TOKENS, 5, 128, dtype=dtype),
        randn(KEYS, 128, dtype=dtype),
        randn(TOKENS, 5),
    )
    indices, stored = select(indexer, q, weights, k, 20, dtype)
    assert_same(stored, k.view(torch.uint8).flatten())
    assert_selection(indices, causal(reference.scores(q, k, torch.ones(KEYS), weights)))


def test_mxfp4_keys(indexer):
    q, k = randn(TOKENS, 9, 128, dtype=torch.bfloat16), randn(KEYS, 128, dtype=torch.bfloat16)
    weights = randn(TOKENS, 9)
    indices, stored = select(indexer, q, weights, k, 20, "mxfp4")
    codes, exponents, values = mxfp4(k)
    parts = codes[:, ::2] + 16 * codes[:, 1::2], exponents + 127
    assert_same(stored, torch.cat([part.flatten().to(torch.uint8) for part in parts]))
    scores = reference.scores(mxfp4(q)[2], values, torch.ones(KEYS), weights)
    assert_selection(indices, causal(scores))


def test_blocks_by_their_largest_dot_product(indexer):
    q, k = randn(TOKENS, 128, dtype=torch.bfloat16), randn(KEYS, 128, dtype=torch.bfloat16)
    ends, mask = torch.linspace(0, KEYS, TOKENS).int(), randn(TOKENS, KEYS) > -1
    options = {"sparse_block_size": 8, "init_blocks": 1, "local_blocks": 2}
    heads, signs = torch.stack([q, -q], dim=1), torch.tensor([1.0, -1.0]).expand(TOKENS, 2)
    indices, _ = select(indexer, heads, signs, k, 6, k.dtype, row_ends=ends, mask=mask, **options)
    windows = []
    for row, end in zip((q.double() @ k.double().T).where(mask, -math.inf), ends, strict=True):
        blocks = torch.tensor([row[i : min(i + 8, end)].max() for i in range(0, end, 8)])
        blocks[:1] = blocks[-2:] = math.inf
        windows.append(blocks)
    assert_same(indices, reference.top_k(windows, 6))
