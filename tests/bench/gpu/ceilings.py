"""The fastest that torch reads and multiplies on this card, from which floors are computed."""

import functools
import time
from typing import NamedTuple

import torch
from harness import time_in_graph

READ_SHAPE = (1 << 16, 1 << 13)  # 2 GiB of f32, far more than any L2 cache.
SIDE = 8192


class Ceilings(NamedTuple):
    bytes_per_us: float
    flops_per_us: float  # In bf16.
    fp8_flops_per_us: float  # The same on a card that has no FP8 products.

    def floor(self, moved: float, flops: float = 0, fp8: bool = False) -> float:
        """Microseconds for so many bytes and operations, if they overlap fully."""
        rate = self.fp8_flops_per_us if fp8 else self.flops_per_us
        return max(moved / self.bytes_per_us, flops / rate)

    def __str__(self) -> str:
        return (
            f"Ceilings: {self.bytes_per_us / 1e6:.2f} TB/s, {self.flops_per_us / 1e6:.0f} TFLOP/s "
            f"in bf16 and {self.fp8_flops_per_us / 1e6:.0f} in FP8"
        )


def _fastest(*ways) -> float:
    torch.cuda.synchronize()
    time.sleep(0.2)  # As for the contenders: a hot card is slower.
    return min(time_in_graph([way] * 2, replays=5) for way in ways)


@functools.cache
def ceilings() -> Ceilings:
    """Measured once. A harness.Device on the GPU must be open."""
    data = torch.randn(READ_SHAPE, device="cuda")
    vector = data[0].clone()
    reading = _fastest(data.sum, lambda: data.sum(1), lambda: data @ vector)

    a, b = data[:SIDE].bfloat16(), data[SIDE : 2 * SIDE].bfloat16()
    plain = fp8 = _fastest(lambda: a @ b.T)
    if torch.cuda.get_device_capability() >= (8, 9):
        a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        one = torch.ones((), device="cuda")
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
        fp8 = _fastest(lambda: torch._scaled_mm(a8, b8.T, one, one, **options))
    return Ceilings(data.nbytes / reading, 2 * SIDE**3 / plain, 2 * SIDE**3 / fp8)
