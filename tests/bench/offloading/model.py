"""Random experts that every process can make for itself, their checkpoint, and the reference.

Each matrix is another window on one small pool of values, so nothing large is ever generated.
"""

import functools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from random_model import safetensors_header

NVFP4_GLOBAL_SCALE = 2.0**-7
_GROUP_COLUMNS = {"int4": 128, "nvfp4": 16}
_BITS = {"bf16": 16, "int4": 4.125, "nvfp4": 4.5}
_WINDOW_STEP = 1032  # In elements, from one expert's matrix to the next one's.
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_DTYPES = {
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int32: "I32",
    torch.uint8: "U8",
}
_QUANTISATION = {
    "int4": ("pack-quantized", {"type": "int", "strategy": "group"}),
    "nvfp4": ("nvfp4-pack-quantized", {"type": "float", "strategy": "tensor_group"}),
}


@functools.cache
def _pools(format: str, size: int, device: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Stored values and scales."""
    generator = torch.Generator().manual_seed(0)
    if format == "bf16":
        return (torch.randn(size, generator=generator) / 32).bfloat16().to(device), None
    codes = torch.randint(256, (size,), generator=generator, dtype=torch.uint8)
    factors = 0.5 + torch.rand(size, generator=generator)
    scales = (factors / 150).bfloat16() if format == "int4" else factors.to(torch.float8_e4m3fn)
    return codes.to(device), scales.to(device)


class Model(NamedTuple):
    format: str
    layers: int
    experts: int
    hidden: int
    intermediate: int
    top_k: int

    def expert_bytes(self) -> int:
        return int(3 * self.hidden * self.intermediate * _BITS[self.format] / 8)

    def bytes(self) -> int:
        return self.layers * self.experts * self.expert_bytes()

    def slots(self, percent: float) -> int:
        return int(self.layers * self.experts * percent / 100)

    def stored(
        self, layer: int, name: str, device: str = "cpu"
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The values and scales of "gate_up" or "down", as views [E, rows, ...]."""
        down, width = name == "down", self.intermediate
        rows, columns = (self.hidden, width) if down else (2 * width, self.hidden)
        span = self.experts * _WINDOW_STEP
        values, scales = _pools(self.format, 2 * (width * self.hidden + self.layers * span), device)

        def windows(pool: torch.Tensor, row: int) -> torch.Tensor:
            first = (2 * layer + down) * span
            return pool.as_strided((self.experts, rows, row), (_WINDOW_STEP, row, 1), first)

        if scales is None:
            return windows(values, columns), None
        groups = columns // _GROUP_COLUMNS[self.format]
        return windows(values, columns // 2), windows(scales, groups)

    def _matrix(self, layer: int, name: str, expert: int, device: str) -> torch.Tensor:
        """In f32."""
        values, scales = self.stored(layer, name, device)
        if scales is None:
            return values[expert].float()
        codes = torch.stack([values[expert] & 15, values[expert] >> 4], -1).flatten(1).long()
        factors = scales[expert].float().repeat_interleave(_GROUP_COLUMNS[self.format], 1)
        if self.format == "int4":
            return (codes - 8) * factors
        return torch.tensor(_E2M1, device=device)[codes] * factors * NVFP4_GLOBAL_SCALE

    def reference(
        self, layer: int, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        """The layer's routed experts in f32."""
        x, device = x.float(), x.device.type
        total = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            gate, up = (x @ self._matrix(layer, "gate_up", expert, device).T).chunk(2, -1)
            rows = torch.nn.functional.silu(gate) * up
            share = (weights * (ids == expert)).sum(-1, keepdim=True)
            total += share * (rows @ self._matrix(layer, "down", expert, device).T)
        return total

    def _tensors(self, layer: int) -> Iterator[tuple[str, torch.Tensor]]:
        block = f"model.layers.{layer}.mlp"
        yield f"{block}.gate.weight", torch.zeros(self.experts, self.hidden, dtype=torch.bfloat16)
        divisor, width = torch.tensor([1 / NVFP4_GLOBAL_SCALE]), self.intermediate
        for part, name, rows in (
            ("gate", "gate_up", slice(width)),
            ("up", "gate_up", slice(width, None)),
            ("down", "down", slice(None)),
        ):
            values, scales = self.stored(layer, name)
            if self.format == "int4":
                values = values.view(torch.int32)
            for expert in range(self.experts):
                key = f"{block}.experts.{expert}.{part}_proj.weight"
                yield key if scales is None else f"{key}_packed", values[expert, rows]
                if scales is not None:
                    yield f"{key}_scale", scales[expert, rows]
                if self.format == "nvfp4":
                    yield f"{key}_global_scale", divisor

    def write(self, folder: Path) -> None:
        """A Qwen3-MoE checkpoint of the MoE layers alone, with a thread for each file."""
        config = {
            "model_type": "qwen3_moe",
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "moe_intermediate_size": self.intermediate,
            "num_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "num_hidden_layers": self.layers,
        }
        if self.format in _QUANTISATION:
            storage, weights = _QUANTISATION[self.format]
            weights = weights | {"num_bits": 4, "group_size": _GROUP_COLUMNS[self.format]}
            config["quantization_config"] = {
                "quant_method": "compressed-tensors",
                "format": storage,
                "config_groups": {"experts": {"weights": weights}},
            }
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        index = {}
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            writes = []
            for layer in range(self.layers):
                tensors, file = dict(self._tensors(layer)), f"{layer}.safetensors"
                index |= dict.fromkeys(tensors, file)
                entries = {k: (_DTYPES[t.dtype], t.shape, t.nbytes) for k, t in tensors.items()}
                pieces = [t.view(torch.uint8).numpy().data for t in tensors.values()]
                writes.append(
                    threads.submit(_write, folder / file, [safetensors_header(entries), *pieces])
                )
        for write in writes:
            write.result()
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def _write(path: Path, pieces: list[bytes | memoryview]) -> None:
    with path.open("wb") as file:
        file.writelines(pieces)
