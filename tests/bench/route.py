"""Times Route beside torch, and on a GPU also beside vLLM's kernels and the floor.

docs/performance.md gives the method.
"""

import argparse
import ctypes as c
import functools
import math
import statistics
import time
from typing import NamedTuple

import torch
from gpu import vllm_kernels
from gpu.ceilings import ceilings
from harness import DEFAULT_MODULE_DIR, Device, Tensor, fields, summary, time_in_graph, view

OP_ROUTE = 0
SOFTMAX, SIGMOID = 0, 1
FLUSH_BYTES = 256 << 20  # Five times an H100's L2.
TOKENS = (1, 128, 4096, 65536)
# Keys this close, relatively, may be ranked either way in f32.
NEAR_TIE = 2e-6


class Shape(NamedTuple):
    """Softmax, or with groups DeepSeek-V3's sigmoid and bias. Both renormalise."""

    experts: int
    top_k: int
    groups: int = 0
    kept_groups: int = 0

    def __str__(self):
        grouping = f", {self.groups}/{self.kept_groups}" if self.groups else ""
        return f"{self.experts}, {self.top_k}{grouping}"


SHAPES = (
    Shape(8, 2),
    Shape(60, 4),
    Shape(128, 8),
    Shape(256, 8),
    Shape(512, 10),
    Shape(256, 8, 8, 4),
)


class Args(c.Structure):
    _fields_ = (
        *fields(Tensor, "logits bias expert_scale is_padding input_ids tid2eid"),
        *fields(Tensor, "topk_weights topk_ids token_expert_indices"),
        ("status", c.c_void_p),
        ("scoring", c.c_int32),
        *fields(c.c_float, "softcap scale epsilon"),
        *fields(c.c_int32, "n_group topk_group shared_slots"),
        *fields(c.c_uint8, "renormalize bias_on_logits rank_by_logits group_top2 defer_scale"),
        ("propagate_nan", c.c_uint8),
    )


class Call:
    """Random normal logits, with outputs that start poisoned."""

    def __init__(self, device, shape, tokens, dtype):
        self.shape = shape
        self.logits = torch.randn(tokens, shape.experts, dtype=dtype, device=device.name)
        self.weights = torch.full((tokens, shape.top_k), math.nan, device=device.name)
        self.ids = torch.full_like(self.weights, -1, dtype=torch.int32)
        self.args = Args(
            logits=view(self.logits),
            topk_weights=view(self.weights),
            topk_ids=view(self.ids),
            status=device.status,
            scoring=SIGMOID if shape.groups else SOFTMAX,
            scale=1,
            n_group=shape.groups,
            topk_group=shape.kept_groups,
            renormalize=1,
        )
        if shape.groups:
            self.bias = 0.1 * torch.randn(shape.experts, device=device.name)
            self.args.bias, self.args.group_top2 = view(self.bias), 1

    def score(self, dtype):
        """The scores, the keys with dropped groups at -inf, and the groups' keys if any."""
        if not self.shape.groups:
            scores = self.logits.softmax(-1, dtype=dtype)
            return scores, scores, None
        scores = self.logits.to(dtype).sigmoid()
        keys = (scores + self.bias).unflatten(1, (self.shape.groups, -1))
        group_keys = keys.topk(2).values.sum(-1)
        kept = group_keys.topk(self.shape.kept_groups).indices
        dropped = torch.ones_like(group_keys, dtype=torch.bool).scatter_(1, kept, False)
        return scores, keys.masked_fill(dropped[..., None], -math.inf).flatten(1), group_keys

    def run_torch(self):
        """It is spared gathering and renormalising the weights."""
        return self.score(torch.float32)[1].topk(self.shape.top_k)

    def run_vllm(self, ops, places):
        """Returns its ids. It also writes `places`, which is like them."""
        _, top_k, groups, kept_groups = self.shape
        if groups:
            return ops.grouped_topk(
                self.logits, groups, kept_groups, top_k, True, 1.0, self.bias, SIGMOID
            )[1]
        ops.topk_softmax(self.weights, self.ids, places, self.logits, True, None, None)
        return self.ids

    def fault(self):
        """What is wrong with the outputs, if anything."""
        ids = self.ids.long()
        if ids.min() < 0 or ids.max() >= self.shape.experts or (ids.sort()[0].diff() == 0).any():
            return "an id is repeated or out of range"
        scores, keys, group_keys = self.score(torch.float64)
        best = keys.topk(self.shape.top_k).values
        right = ((keys.gather(1, ids) - best).abs() <= NEAR_TIE * best.abs()).all(1)
        if group_keys is not None:
            last, rival = group_keys.topk(self.shape.kept_groups + 1).values[:, -2:].unbind(1)
            right |= last - rival <= NEAR_TIE * last
        if not right.all():
            return f"{(~right).sum()} tokens have the wrong experts"
        expected = torch.nn.functional.normalize(scores.gather(1, ids), p=1)
        error = ((self.weights - expected).norm(dim=1) / expected.norm(dim=1)).max()
        return None if error < 1e-5 else f"a token's weights have a relative error of {error:.3g}"


def time_on_gpu(calls):
    """Every call has its own inputs, and none is in the L2 when a replay starts."""
    flush = torch.ones(FLUSH_BYTES // 4, device="cuda")
    return time_in_graph(calls, replays=9, before_replay=flush.sum)


def time_on_cpu(calls, finish=lambda: None):
    times = []
    for call in calls * 6:
        start = time.perf_counter()
        call()
        finish()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(calls) :]) * 1e6


def time_vllm(ops, calls):
    """The last call has the module's ids, with which vLLM's must agree but for near ties."""
    expected, places = calls[-1].ids.sort().values, torch.empty_like(calls[-1].ids)
    calls[-1].ids.fill_(-1)
    same = (calls[-1].run_vllm(ops, places).sort().values == expected).all(1).float().mean()
    if same < 0.9:
        raise SystemExit(f"for {calls[-1].shape}, vLLM agrees on only {same:.0%} of the tokens")
    return time_on_gpu([functools.partial(call.run_vllm, ops, places) for call in calls])


def measure(device, shape, tokens, dtype, vllm=None):
    """Microseconds a call for the module and for each peer, and the kernel's name."""
    on_gpu = device.name == "cuda"
    count = (200 if tokens <= 4096 else 24) if on_gpu else (20 if tokens <= 4096 else 2)
    calls = [Call(device, shape, tokens, dtype) for _ in range(count)]
    name, kernel = next(iter(device.kernels(OP_ROUTE, calls[0].args).items()))
    scratch = device.scratch(kernel, calls[0].args)
    launches = [functools.partial(device.launch, kernel, call.args, scratch) for call in calls]
    ours = time_on_gpu(launches) if on_gpu else time_on_cpu(launches, device.synchronize)
    if fault := calls[-1].fault():
        raise SystemExit(f"{name} is wrong for {shape} at {tokens} tokens: {fault}")
    timer = time_on_gpu if on_gpu else time_on_cpu
    peers = {"torch": timer([call.run_torch for call in calls[:24]])}
    if vllm is not None:
        peers["vLLM"] = time_vllm(vllm, calls)
    return ours, peers, name


def run_gpu(device, dtype, vllm):
    print(ceilings())
    print("E, K, groups  tokens  expertd   floor   ratio    torch     vLLM   gain  kernel")
    gains = []
    for shape in SHAPES:
        for tokens in TOKENS:
            ours, peers, name = measure(device, shape, tokens, dtype, vllm)
            floor = ceilings().floor(tokens * (shape.experts * dtype.itemsize + shape.top_k * 8))
            # Under a microsecond, the floor is the launch and not the bytes.
            bound = f"{floor:8.1f}{ours / floor:8.2f}" if floor >= 1 else " " * 16
            gains.append(min(peers.values()) / ours)
            print(
                f"{shape!s:13}{tokens:7}{ours:9.2f}{bound}{peers['torch']:9.1f}"
                f"{peers.get('vLLM', math.nan):9.2f}{gains[-1]:7.2f}  {name}",
                flush=True,
            )
    return gains


def run_cpu(device, dtype):
    print("E, K, groups  tokens   expertd     torch   gain  kernel")
    gains = []
    for shape in SHAPES:
        for tokens in TOKENS[1:]:
            ours, peers, name = measure(device, shape, tokens, dtype)
            peer = peers["torch"]
            gains.append(peer / ours)
            print(f"{shape!s:13}{tokens:7}{ours:10.1f}{peer:10.1f}{gains[-1]:7.2f}  {name}")
    return gains


def main(arguments=None):
    """Returns the lines that sum it up."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="on the CPU")
    parser.add_argument("--module-dir", default=DEFAULT_MODULE_DIR)
    vllm_kernels.add_option(parser)
    parser.add_argument("--no-vllm", action="store_true")
    options = parser.parse_args(arguments)
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        return ["Route: skipped, as torch sees no CUDA device"]
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    device = Device(options.device, options.module_dir, options.threads)
    where = torch.cuda.get_device_name() if on_gpu else f"{options.threads} CPU threads"
    print(f"Route, {options.dtype} logits, {where}, torch {torch.__version__}; microseconds")
    dtype = getattr(torch, options.dtype)
    if not on_gpu:
        return [summary("Route over torch", run_cpu(device, dtype))]
    vllm, rivals = vllm_kernels.peer(options, "_moe_C")
    return [summary(f"Route over {rivals}", run_gpu(device, dtype, vllm))]


if __name__ == "__main__":
    print(*main(), sep="\n")
