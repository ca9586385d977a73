"""The engine's share of a GPU that also holds the daemon."""

import pytest

from expertd.integrations.vllm._memory import memory_taken

GIB = 1 << 30


@pytest.mark.parametrize(
    ("fraction", "used", "share"),
    [
        (0.92, 0, 92),
        (0.92, 60, 32),
        (None, 60, 32),
        (0.97, 60, 37),
        (0.5, 60, 32),
        (0.2, 60, 20),  # A small fraction is the engine's own, though the weights are larger.
        (0.04, 95, 4),
    ],
)
def test_the_share_of_a_card_of_100_gib(fraction, used, share):
    taken = memory_taken(fraction, (100 - used) * GIB, 100 * GIB)
    assert (fraction or 0.92) * 100 - taken / GIB == pytest.approx(share)


@pytest.mark.parametrize("card", [24, 80, 141])
def test_the_share_beside_an_expert_cache_of_the_default_size(card):
    """The cache leaves the frontend its weights and 30% of the card."""
    weights = 3
    taken = memory_taken(None, int((weights + 0.3 * card) * GIB), card * GIB)
    assert 0.92 * card - taken / GIB == pytest.approx(weights + 0.22 * card)
