"""What a layer costs a torch frontend's CUDA graph, over the same kernels in its own process.

The call is mapped, or else served on tensors in regions or on ordinary ones. All graphs have the
same tokens and routers, so they read as many experts. Run it through tests/python/mps.py for the
figures under MPS.
"""

import argparse
import ctypes as c
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import fused_moe
import route
import torch
from calls import idle_share
from experts import Experts
from harness import Device, Tensor, fields, time_in_graph, view
from random_model import QWEN3_30B, write_model
from safetensors import safe_open

import expertd

OP_PROJECT, OP_ROUTER = 1, 14
LAYERS, CALLS = 4, 48
HIDDEN, _, EXPERTS, TOP_K = QWEN3_30B

Layer = Callable[[int], torch.Tensor]


class ProjectArgs(c.Structure):
    _fields_ = (*fields(Tensor, "x weight bias addend out"), ("rms_epsilon", c.c_float))


class RouterArgs(c.Structure):
    _fields_ = (
        ("project", c.POINTER(ProjectArgs)),
        ("route", c.POINTER(route.Args)),
        ("next", c.c_void_p),
    )


class Linked:
    """The kernels of a layer, launched by this process."""

    def __init__(self, folder: Path) -> None:
        self.device = Device("cuda")
        self.weights = Experts(self.device, QWEN3_30B, "bf16", LAYERS)
        self.routers = []
        for layer in range(LAYERS):
            with safe_open(folder / f"{layer}.safetensors", "pt") as file:
                self.routers.append(file.get_tensor(f"model.layers.{layer}.mlp.gate.weight").cuda())

    def on(self, x: torch.Tensor) -> Layer:
        device, out = self.device, torch.empty_like(x)
        logits, scores = torch.empty(len(x), EXPERTS), torch.empty(len(x), TOP_K)
        ids = torch.empty_like(scores, dtype=torch.int32)
        scratch = torch.empty(64 << 20, dtype=torch.uint8)

        def run(layer: int) -> torch.Tensor:
            picks = {"topk_weights": view(scores), "topk_ids": view(ids), "status": device.status}
            segment = fused_moe.Segment(x=view(x), out=view(out), **picks)
            steps = {
                OP_PROJECT: ProjectArgs(
                    x=view(x), weight=view(self.routers[layer]), out=view(logits)
                ),
                route.OP_ROUTE: route.Args(logits=view(logits), scale=1, renormalize=1, **picks),
                fused_moe.OP_FUSED_MOE: fused_moe.Args(
                    experts=self.weights.handles[layer],
                    segments=c.pointer(c.pointer(segment)),
                    segment_count=1,
                    global_experts=EXPERTS,
                ),
            }
            # The daemon joins the first two where the module has a kernel for both.
            project, routing = steps[OP_PROJECT], steps[route.OP_ROUTE]
            router = RouterArgs(project=c.pointer(project), route=c.pointer(routing))
            if device.kernels(OP_ROUTER, router):
                steps = {OP_ROUTER: router, fused_moe.OP_FUSED_MOE: steps[fused_moe.OP_FUSED_MOE]}
            for op, args in steps.items():
                kernel = next(iter(device.kernels(op, args).values()))
                assert kernel.scratch_bytes(device.handle, c.byref(args)) <= len(scratch)
                device.launch(kernel, args, scratch)
            return out

        return run


def time_layers(layer: Layer, x: torch.Tensor, inputs: torch.Tensor) -> float:
    """A kernel of the frontend's own comes before each layer."""

    def call(index: int) -> None:
        torch.neg(inputs[index], out=x)
        layer(index % LAYERS)

    return time_in_graph([functools.partial(call, index) for index in range(CALLS)], replays=41)


def compare(
    client: expertd.Client, mapped: expertd.Client, linked: Linked, tokens: int, rounds: int
) -> None:
    inputs = torch.randn(CALLS, tokens, HIDDEN, dtype=torch.bfloat16)
    x, out, mapped_out = torch.empty_like(inputs[:3])
    shared_x, shared_out = client.empty((2, tokens, HIDDEN), x.dtype, "cuda")
    ways = {
        "in process": (linked.on(x), x),
        "mapped": (lambda layer: mapped.moe_layer(x, layer, out=mapped_out), x),
        "regions": (lambda layer: client.moe_layer(shared_x, layer, out=shared_out), shared_x),
        "ordinary": (lambda layer: client.moe_layer(x, layer, out=out), x),
    }
    times = [[time_layers(*way, inputs) for way in ways.values()] for _ in range(rounds)]
    client.check()
    mapped.check()
    expected = client.moe_layer(x, (CALLS - 1) % LAYERS)
    if not all(torch.equal(each, expected) for each in (out, mapped_out, shared_out)):
        raise SystemExit("a graph's result is not that of a plain call")
    own, *others = map(statistics.median, zip(*times, strict=True))
    print(f"{tokens:7}{own:12.1f}" + "".join(f"{time - own:+12.1f}" for time in others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no GPU to capture a graph on.")
        return
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), LAYERS)
        torch.set_default_device("cuda")
        linked = Linked(Path(folder))
        with (
            expertd.launch(devices="cuda:0", model=folder, timeout=20, launch="served") as client,
            expertd.connect(client.address, timeout=20, launch="mapped") as mapped,
        ):
            print(f"{'tokens':>7}{'in process':>12}{'mapped':>12}{'regions':>12}{'ordinary':>12}")
            for tokens in options.tokens:
                compare(client, mapped, linked, tokens, options.rounds)
            mapped.close()
            print(
                f"Idle with these rings open, the daemon uses {idle_share(client):.2%} of a core."
            )


if __name__ == "__main__":
    main()
