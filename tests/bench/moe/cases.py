"""The shapes, token counts and routings that FusedMoe is timed on, and each one's floor."""

from typing import NamedTuple

import torch
from experts import FORMATS
from gpu.ceilings import ceilings

# Hidden, intermediate, experts, top-k. No kernel was tuned on the last four.
SHAPES = {
    "qwen3-30b": (2048, 768, 128, 8),
    "mixtral": (4096, 14336, 8, 2),
    "deepseek-v3/8": (7168, 256, 256, 8),
    "gpt-oss-120b": (2880, 2880, 128, 4),
    "qwen3-235b": (4096, 1536, 128, 8),
    "glm-4.5-air": (4096, 1408, 128, 8),
    "gemma-4": (2816, 704, 128, 8),
    "deepseek-v3-32": (7168, 2048, 32, 8),
}


class Cell(NamedTuple):
    tokens: int
    routing: str = "random"  # Or "balanced", or "skewed".


def cells(tokens=(1, 16, 128, 1024, 8192), routing="random"):
    return [Cell(count, routing) for count in tokens]


_SKEWED = cells((128, 1024, 8192), "skewed")
CASES = {
    "qwen3-30b:bf16": cells() + _SKEWED,
    "mixtral:bf16": cells(),
    "deepseek-v3/8:bf16": cells(),
    "qwen3-30b:fp8": cells() + _SKEWED,
    "deepseek-v3/8:fp8": cells(),
    "gpt-oss-120b:mxfp4": cells((1, 16, 256, 4096, 16384), "balanced"),
    "qwen3-30b:int4": cells(),
    "qwen3-235b:bf16": cells(),
    "glm-4.5-air:bf16": cells(),
    "gemma-4:bf16": cells(),
    "deepseek-v3-32:fp8": [Cell(65536)],  # For its scratch.
}


class Call:
    """Random tokens and their picks. Skewed ones go to the n-th expert in proportion to 1 / n."""

    def __init__(self, shape, cell):
        hidden, self._width, self.experts, top_k = shape
        self.x = torch.randn(cell.tokens, hidden, dtype=torch.bfloat16)
        self.out = torch.empty_like(self.x)
        self.scores = torch.randn(cell.tokens, top_k).softmax(-1)
        if cell.routing == "balanced":
            ranks = (torch.arange(self.scores.numel()) % self.experts).view_as(self.scores)
        else:
            odds = torch.arange(1.0, self.experts + 1) ** (-1 if cell.routing == "skewed" else 0)
            ranks = torch.multinomial(odds.expand(cell.tokens, -1), top_k)
        self.ids = torch.randperm(self.experts, dtype=torch.int32)[ranks]
        self.padded_rows = int(((self.ids.flatten().bincount() + 127) // 128).sum()) * 128

    def floor(self, format_name):
        elements = 3 * self.x.shape[1] * self._width
        reading = FORMATS[format_name].bits / 8 * elements * len(self.ids.unique())
        return ceilings().floor(reading, 2 * elements * self.ids.numel(), format_name == "fp8")
