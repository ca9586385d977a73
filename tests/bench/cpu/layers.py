"""A model's layer of random experts, calls on it, and the CPU module as one who runs them."""

import ctypes as c
import math
from typing import NamedTuple

import psutil
import torch
from cpu.ceilings import huge_pages
from cpu.peers import Tensors, time_each
from experts import (
    FORMATS,
    GLOBAL_SCALE,
    OP_FUSED_MOE,
    Args,
    Segment,
    Spec,
    random_matrix,
    source_of,
)
from harness import DTYPES, Device, view

import expertd

ACTIVATIONS = {"exact": 0, "int8": 2}  # As an ExpertdQuantising.
SWIGLUOAI = {"activation": 4, "limit": 7, "alpha": 1.702, "beta": 1}


class Shape(NamedTuple):
    hidden: int
    width: int
    experts: int
    top_k: int
    activation: str  # With swigluoai the experts have biases too.

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.width


SHAPES = {
    "qwen3-30b": Shape(2048, 768, 128, 8, "silu"),
    "olmoe": Shape(2048, 1024, 64, 8, "silu"),
    "granite-3b": Shape(1536, 512, 40, 8, "silu"),
    "deepseek-v2-lite": Shape(2048, 1408, 64, 6, "silu"),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4, "swigluoai"),
}


class Layer:
    """Expert e has the values of kind e mod KINDS, which are quick to make, in its own memory."""

    KINDS = 3

    def __init__(self, shape: Shape, format_name: str) -> None:
        self.shape, self.form, self.format = shape, format_name, FORMATS[format_name]
        self.biased = shape.activation == "swigluoai"
        self.stored: list[Tensors] = [{} for _ in range(self.KINDS)]
        self._values: list[Tensors] = [{} for _ in range(self.KINDS)]
        wide = shape.width, shape.hidden
        for stored, values in zip(self.stored, self._values, strict=True):
            for name, size in {"gate": wide, "up": wide, "down": wide[::-1]}.items():
                stored[name], scales, values[name] = random_matrix(format_name, *size)
                if scales is not None:
                    stored[f"{name}_scales"] = scales
                if self.biased:
                    stored[f"{name}_bias"] = (torch.randn(size[0]) / 4).bfloat16().float()

    def for_peer(self, who: str) -> Tensors:
        """Torch's ops take the weights stacked, with gate and up interleaved for swigluoai."""
        common = {
            "activation": self.shape.activation,
            "kinds": torch.arange(self.shape.experts) % self.KINDS,
        }
        if who in ("llama.cpp", "kt-kernel"):
            return common | {
                "form": self.form,
                "stored": self.stored,
                "global_scale": GLOBAL_SCALE,
                "sizes": (self.shape.width, self.shape.hidden),
                "top_k": self.shape.top_k,
            }

        def stack(*names: str) -> torch.Tensor:
            kinds = [
                torch.stack([stored[name] for name in names], int(self.biased)).flatten(0, 1)
                for stored in self.stored
            ]
            return torch.stack(kinds).bfloat16()

        return common | {
            "w13": stack("gate", "up"),
            "w2": stack("down"),
            "b13": stack("gate_bias", "up_bias") if self.biased else None,
            "b2": stack("down_bias") if self.biased else None,
        }

    def error(self, call: Tensors, out: torch.Tensor) -> float:
        """The largest relative error among some of the tokens."""
        sample = slice(None, None, math.ceil(len(out) / 16))
        x = call["x"][sample].float()
        expected = torch.zeros_like(x)
        for kind in range(self.KINDS):
            share = (call["scores"] * (call["ids"] % self.KINDS == kind))[sample].sum(1, True)
            expected += share * self._run_expert(kind, x)
        return ((out[sample] - expected).norm(dim=1) / expected.norm(dim=1)).max().item()

    def _run_expert(self, kind: int, x: torch.Tensor) -> torch.Tensor:
        def linear(name: str, rows: torch.Tensor) -> torch.Tensor:
            bias = self.stored[kind].get(f"{name}_bias")
            return torch.nn.functional.linear(rows, self._values[kind][name].float(), bias)

        gate, up = linear("gate", x), linear("up", x)
        if not self.biased:
            return linear("down", gate * gate.sigmoid() * up)
        gate, up = gate.clamp(max=7), up.clamp(-7, 7)
        return linear("down", gate * (1.702 * gate).sigmoid() * (up + 1))


def make_calls(shape: Shape, tokens: int) -> list[Tensors]:
    """Routed at random. Single tokens take turns among all the experts, so none is in cache."""
    if tokens == 1:
        routes = torch.randperm(shape.experts)[shape.experts % shape.top_k :].view(
            -1, 1, shape.top_k
        )
    else:
        routes = torch.randn(1, tokens, shape.experts).topk(shape.top_k).indices
    return [
        {
            "x": torch.randn(tokens, shape.hidden).bfloat16(),
            "scores": torch.randn(ids.shape).softmax(-1),
            "ids": ids.int(),
            "out": torch.full((tokens, shape.hidden), math.nan, dtype=torch.bfloat16),
        }
        for ids in routes
    ]


class Resident:
    """A layer in the module, with the methods of a Peer. `images` are what a GPU's cache has."""

    def __init__(self, device: Device, layer: Layer, *, images: bool, activations: str) -> None:
        self._device, self._shape = device, layer.shape
        self._allowed = ACTIVATIONS["exact"], ACTIVATIONS[activations]
        hidden, width, experts, *_ = layer.shape
        spec = Spec(
            experts=experts,
            hidden=hidden,
            intermediate=width,
            dtype=DTYPES[torch.bfloat16],
            gated=1,
            biased=layer.biased,
            **(SWIGLUOAI if layer.biased else {"limit": math.inf}),
        )
        spec.format, spec.group_rows, spec.group_columns, _ = layer.format
        self._handle, size = c.c_void_p(), c.c_uint64()
        before = psutil.Process().memory_info().rss
        device.call("create_experts", device.handle, *map(c.byref, (spec, self._handle, size)))
        if images:
            self.close()
            self._images = huge_pages(2 * size.value)  # Pages past the last image stay untouched.
            memory = c.c_void_p(self._images.data_ptr())
            device.call(
                "place_experts", device.handle, c.byref(spec), memory, c.byref(self._handle)
            )
        for expert in range(experts):
            source = source_of(layer.stored[expert % layer.KINDS])
            device.call("store_expert", self._handle, c.c_int64(expert), c.byref(source))
        # The size that the module reports is before it compacts bf16 weights.
        grown = psutil.Process().memory_info().rss - before
        self.bytes = size.value if images else min(size.value, grown)

    def prepare(self, calls: list[Tensors]) -> None:
        self._outputs = [call["out"].clone() for call in calls]
        self._args = []
        for call, out in zip(calls, self._outputs, strict=True):
            segment = Segment(
                x=view(call["x"]),
                topk_weights=view(call["scores"]),
                topk_ids=view(call["ids"]),
                out=view(out),
                status=self._device.status,
            )
            self._args.append(
                Args(
                    experts=self._handle,
                    segments=c.pointer(c.pointer(segment)),
                    segment_count=1,
                    global_experts=self._shape.experts,
                )
            )
        kernels = self._device.kernels(OP_FUSED_MOE, self._args[0])
        self.name, self._kernel = next(
            item for item in kernels.items() if item[1].quantises_activations in self._allowed
        )
        self._scratch = self._device.scratch(self._kernel, self._args[0])

    def _run(self, args: Args) -> None:
        self._device.launch(self._kernel, args, self._scratch)
        self._device.synchronize()

    def time(self) -> list[float]:
        return time_each(self._run, self._args)

    def last_output(self) -> torch.Tensor:
        return self._outputs[-1]

    def close(self) -> None:
        self._device.function("destroy_experts", None)(self._handle)


class Served:
    """A layer in a daemon, called from Python on tensors in regions, with the methods of a Peer."""

    FORMATS = ("bf16", "fp8")

    def __init__(self, client: expertd.Client, layer: Layer) -> None:
        if layer.form not in self.FORMATS or layer.biased:
            raise SystemExit(f"--daemon takes {' and '.join(self.FORMATS)} experts without biases")
        kinds = torch.arange(layer.shape.experts) % layer.KINDS

        def stack(*names: str) -> torch.Tensor:
            return torch.stack([torch.cat([kind[n] for n in names]) for kind in layer.stored])[
                kinds
            ]

        tensors = {"w13": stack("gate", "up"), "w2": stack("down")}
        if layer.form == "fp8":
            tensors |= {
                "w13_scale": stack("gate_scales", "up_scales"),
                "w2_scale": stack("down_scales"),
            }
        self._client, self._experts = client, client.load_experts(**tensors)
        self.name = "through the daemon"
        self.bytes = sum(tensor.nbytes for tensor in tensors.values())

    def prepare(self, calls: list[Tensors]) -> None:
        def share(tensor: torch.Tensor) -> torch.Tensor:
            return self._client.empty(tensor.shape, tensor.dtype, "cpu").copy_(tensor)

        self._calls = [{name: share(tensor) for name, tensor in call.items()} for call in calls]

    def _run(self, call: Tensors) -> None:
        self._client.fused_moe(
            call["x"], self._experts, call["scores"], call["ids"], out=call["out"]
        )

    def time(self) -> list[float]:
        return time_each(self._run, self._calls)

    def last_output(self) -> torch.Tensor:
        return self._calls[-1]["out"]

    def close(self) -> None:
        self._experts.release()
