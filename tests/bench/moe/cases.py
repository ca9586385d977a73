"""The shapes, token counts and routings that FusedMoe is timed on, and each one's floor."""

from typing import NamedTuple

import torch
from experts import FORMATS
from gpu.ceilings import ceilings

# Hidden, intermediate, experts, top-k.
SHAPES = {
    "qwen3-30b": (2048, 768, 128, 8),
    "mixtral": (4096, 14336, 8, 2),
    "deepseek-v3/8": (7168, 256, 256, 8),
    "deepseek-v3-32": (7168, 2048, 32, 8),
    "deepseek-v3": (7168, 2048, 256, 8),
    "deepseek-v4-flash": (4096, 2048, 256, 6),
    "deepseek-v4-pro": (7168, 3072, 384, 6),
    "gemma-4": (2816, 704, 128, 8),
    "glm-4.5-air": (4096, 1408, 128, 8),
    "glm-4.7": (5120, 1536, 160, 8),
    "glm-5": (6144, 2048, 256, 8),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "gpt-oss-120b": (2880, 2880, 128, 4),
    "kimi-k2": (7168, 2048, 384, 8),
    "kimi-k3": (3584, 3072, 896, 16),
    "llama-4-maverick": (5120, 8192, 128, 1),
    "llama-4-scout": (5120, 8192, 16, 1),
    "mimo-v2-flash": (4096, 2048, 256, 8),
    "minimax-m2": (3072, 1536, 256, 8),
    "minimax-m3": (6144, 3072, 128, 4),
    "mixtral-8x22b": (6144, 16384, 8, 2),
    "nemotron-3-nano": (2688, 1856, 128, 6),
    "nemotron-3-super": (1024, 2688, 512, 22),
    "nemotron-3-ultra": (2048, 5120, 512, 22),
    "qwen3-235b": (4096, 1536, 128, 8),
    "qwen3-coder-480b": (6144, 2560, 160, 8),
    "qwen3-next": (2048, 512, 512, 10),
    "qwen3.5-35b": (2048, 512, 256, 8),
    "qwen3.5-122b": (3072, 1024, 256, 8),
    "qwen3.5-397b": (4096, 1024, 512, 10),
    "step-3.7-flash": (4096, 1280, 288, 8),
}
# Each model's shape, and a quarter of its width, which is a rank's share under tensor parallelism.
_WHOLE = [name for name in SHAPES if not name.startswith(("deepseek-v3/", "deepseek-v3-"))]
SHAPES |= {f"{n}/4": (SHAPES[n][0], SHAPES[n][1] // 4, *SHAPES[n][2:]) for n in _WHOLE}
SWEPT = [name + part for name in _WHOLE for part in ("", "/4")]
# The weights' format of each precision, and whether it lets activations be quantised.
PRECISIONS = {name: (name, name == "fp8") for name in FORMATS} | {
    f"{name}_a8": (name, True) for name in ("int4", "mxfp4")
}


class Case(NamedTuple):
    shape_name: str
    precision: str

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return SHAPES[self.shape_name]

    @property
    def format_name(self) -> str:
        return PRECISIONS[self.precision][0]

    @property
    def fp8_activations(self) -> bool:
        return PRECISIONS[self.precision][1]

    @property
    def oai(self) -> bool:
        """Whether it has gpt-oss's biases and activation."""
        return "oss" in self.shape_name and self.format_name == "mxfp4"

    @property
    def expert_bytes(self) -> float:
        return 3 * self.shape[0] * self.shape[1] * FORMATS[self.format_name].bits / 8

    def has_whole_groups(self) -> bool:
        group = FORMATS[self.format_name].group_columns
        return not group or all(side % max(group, 32) == 0 for side in self.shape[:2])

    def __str__(self) -> str:
        return f"{self.shape_name}:{self.precision}"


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
    **{
        case + activations: cells()
        for case in ("qwen3-30b:int4", "deepseek-v4-flash:mxfp4", "gpt-oss-120b:mxfp4")
        for activations in ("", "_a8")
    },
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

    def bytes_read(self, case: Case) -> float:
        return case.expert_bytes * len(self.ids.unique())

    def floor(self, case: Case) -> float:
        flops = 6 * self.x.shape[1] * self._width * self.ids.numel()
        return ceilings().floor(self.bytes_read(case), flops, case.fp8_activations)
