"""How the daemon and the engines share a device's memory."""

from expertd._core._types import Device, Error
from expertd.integrations.vllm._memory import UTILISATION, room

_GIB = 1 << 30
_CONTEXT = _GIB // 2  # What the driver takes for a process.
_WORKSPACE = _GIB  # The daemon's, at most, for the usual shapes.
_LEAST_ENGINE = 4 * _GIB  # Beside its weights: a context, activations, graphs and a small KV cache.


def daemon_budget(gpu: Device, experts: int, dense: int, replicas: int) -> int:
    """The bytes of a GPU that the daemon may take. The engines get all that it leaves.

    One layer in host memory slows every token, so experts that can stay on the card do, even if
    that leaves little KV cache. If some must go anyway, an eighth more of the card is kept for it.
    """
    engines = replicas * (dense + _LEAST_ENGINE)
    budget = int(room(gpu.free_bytes, gpu.total_bytes)) - engines
    if budget < _WORKSPACE:
        raise Error(
            "RESOURCE_EXHAUSTED",
            f"{gpu.name} has {gpu.free_bytes / _GIB:.1f} GiB free, which leaves no room for "
            f"experts beside {replicas} engine(s) of {(dense + _LEAST_ENGINE) / _GIB:.1f} GiB; "
            "free the GPU, lower --replicas, or give a budget in --daemon-flags=--budget_mib=N",
        )
    if experts + _WORKSPACE > budget:
        budget = max(_WORKSPACE, budget - gpu.total_bytes // 8)
    return budget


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
