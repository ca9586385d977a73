"""The engine's share of a GPU that also holds the daemon."""

import math

# vLLM's default --gpu-memory-utilization. The rest is for what its profiling run misses.
UTILISATION = 0.92


def room(free: int, total: int, fraction: float = UTILISATION) -> float:
    """The bytes that can be taken before the default fraction is in use, or a larger one."""
    return max(fraction, UTILISATION) * total - (total - free)


def memory_taken(fraction: float | None, free: int, total: int) -> int:
    """The bytes of the engine's budget that are already in use on its GPU.

    The engine gets its fraction of the card, but fills the card no further than it would alone by
    default, or than that fraction if it is larger. So the default leaves room for the daemon's
    weights, workspace and context, and a small fraction is the engine's own.
    """
    fraction = fraction or UTILISATION
    left = room(free, total, fraction)
    if left <= 0:
        return 0  # vLLM then starts only if the fraction is free.
    return max(0, math.ceil(fraction * total - left))
