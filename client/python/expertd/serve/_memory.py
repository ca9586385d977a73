"""How the daemon and the engines share a device's memory."""

import math
from dataclasses import dataclass
from typing import Any

from expertd._core._types import Device, Error
from expertd.integrations.vllm._memory import UTILISATION, room
from expertd.serve._engine_needs import EngineNeeds

_GIB = 1 << 30
_CONTEXT = _GIB // 2  # What the driver takes for a process.
_GRAPHS = _GIB
_WORKSPACE_OF_A_TOKEN = _GIB // 8192  # The daemon's, at most, for the usual shapes.
_LEAST_ENGINE = 4 * _GIB  # Beside its weights: a context, activations, graphs and a small KV cache.


@dataclass(frozen=True)
class Shares:
    """Of a GPU, in bytes."""

    daemon: int
    engine: int
    """What each is left at least. The engines get all that the daemon does not use."""
    experts_fit: bool


def share_bytes(described: dict[str, Any], layers: range, shares: int) -> int:
    """About what the daemon holds of these layers for one of so many ranks."""
    own = sum(layer in layers for layer in described["layers"]) / len(described["layers"])
    # Each rank's share has the shared experts.
    experts = described["experts"]
    shared = described["shared_intermediate"] / described["intermediate"]
    return int(
        described["bytes"] * own * (math.ceil(experts / shares) + shared) / (experts + shared)
    )


def _kv_bytes(needs: EngineNeeds, spare: int) -> int:
    """`spare` is an engine's part of what the KV caches and the expert cache have between them."""
    if needs.given_kv is not None:
        return needs.given_kv
    # Blocks are rounded up. However short the model's length is, there is room for a batch.
    wanted = max(needs.sequence_kv * 21 // 20, spare // 8)
    return wanted if needs.length_is_given else max(0, min(wanted, spare // 3))


def share_gpu(gpu: Device, experts: int, needs: EngineNeeds, replicas: int) -> Shares:
    """Misses slow every token. So experts that can all stay on the card do, even if that leaves
    little KV cache, unless a size or a length was asked for.
    """
    usable = int(room(gpu.free_bytes, gpu.total_bytes, needs.utilisation or UTILISATION))
    if usable < replicas * (needs.weights + _CONTEXT):
        raise Error(
            "RESOURCE_EXHAUSTED",
            f"{gpu.name} has {gpu.free_bytes / _GIB:.1f} GiB free, which is too little for "
            f"{replicas} engine(s) with {needs.weights / _GIB:.1f} GiB of weights besides the "
            "experts; free the GPU, lower --replicas, or give a budget in "
            "--daemon-flags=--budget_mib=N",
        )
    working = needs.weights + needs.activations + _CONTEXT + _GRAPHS
    engine = working + _kv_bytes(needs, usable // replicas - working)
    if needs.utilisation is not None and needs.given_kv is None:
        engine = min(engine, int(needs.utilisation * gpu.total_bytes) // replicas)

    least = needs.weights + _LEAST_ENGINE
    if needs.given_kv is not None:
        least = engine
    elif needs.length_is_given:
        least = max(least, working + needs.sequence_kv)
    least = min(least, engine)
    fit = experts + needs.batch_tokens * _WORKSPACE_OF_A_TOKEN <= usable - replicas * least
    if fit:
        engine = least
    return Shares(max(0, usable - replicas * engine), engine, fit)


def engine_fraction(device: Device, utilisation: float | None, replicas: int) -> float:
    """Each engine's --gpu-memory-utilization, on a device where the daemon has loaded.

    Together they get `utilisation`, but fill the device no further than one stock engine would.
    """
    wanted = utilisation or UTILISATION
    together = min(wanted * device.total_bytes, room(device.free_bytes, device.total_bytes, wanted))
    each = together / replicas - (0 if device.name == "cpu" else _CONTEXT)
    if each <= 0:
        raise Error(
            "RESOURCE_EXHAUSTED",
            f"{device.name} has {device.free_bytes / _GIB:.1f} GiB free beside the daemon, and "
            f"at a utilisation of {wanted} none of it is left for {replicas} engine(s)",
        )
    return each / device.total_bytes
