"""Times Route beside torch: on a GPU against the baselines and the floor, or on the CPU.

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
from harness import DEFAULT_MODULE_DIR, Device, Tensor, fields, time_in_graph, view

OP_ROUTE = 0
SOFTMAX, SIGMOID = 0, 1
READ_BYTES_PER_US = 3.0e6  # An H100's.
FLUSH_BYTES = 256 << 20  # Five times its L2.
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


# The fastest peer on an H100, in microseconds, at each of TOKENS.
BASELINES = {
    Shape(8, 2): (2.2, 2.3, 2.4, 3.9),
    Shape(60, 4): (6.1, 6.6, 24.4, 266),
    Shape(128, 8): (4.2, 4.7, 9.6, 100),
    Shape(256, 8): (4.4, 5.0, 11.4, 121),
    Shape(512, 10): (5.7, 6.4, 17.8, 206),
    Shape(256, 8, 8, 4): (3.0, 3.2, 12.4, 158),
}


class Args(c.Structure):
    _fields_ = (
        *fields(Tensor, "logits bias expert_scale is_padding input_ids tid2eid"),
        *fields(Tensor, "topk_weights topk_ids token_expert_indices"),
        ("status", c.c_void_p),
        ("scoring", c.c_int32),
        *fields(c.c_float, "softcap scale"),
        *fields(c.c_int32, "n_group topk_group shared_slots"),
        *fields(c.c_uint8, "renormalize bias_on_logits rank_by_logits group_top2 defer_scale"),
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


def measure(device, shape, tokens, dtype):
    """Microseconds a call for the module and for torch, and the kernel's name."""
    on_gpu = device.name == "cuda"
    count = (200 if tokens <= 4096 else 24) if on_gpu else (20 if tokens <= 4096 else 2)
    calls = [Call(device, shape, tokens, dtype) for _ in range(count)]
    name, kernel = next(iter(device.kernels(OP_ROUTE, calls[0].args).items()))
    scratch = device.scratch(kernel, calls[0].args)
    launches = [functools.partial(device.launch, kernel, call.args, scratch) for call in calls]
    ours = time_on_gpu(launches) if on_gpu else time_on_cpu(launches, device.synchronize)
    if fault := calls[-1].fault():
        raise SystemExit(f"{name} is wrong for {shape} at {tokens} tokens: {fault}")
    peer = (time_on_gpu if on_gpu else time_on_cpu)([call.run_torch for call in calls[:24]])
    return ours, peer, name


def run_gpu(device, dtype):
    print("E, K, groups  tokens  expertd   floor   ratio    torch  baseline   gain  kernel")
    gains = []
    for shape, baselines in BASELINES.items():
        for tokens, baseline in zip(TOKENS, baselines, strict=True):
            ours, peer, name = measure(device, shape, tokens, dtype)
            floor = tokens * (shape.experts * dtype.itemsize + shape.top_k * 8) / READ_BYTES_PER_US
            # Under a microsecond, the floor is the launch and not the bytes.
            bound = f"{floor:8.1f}{ours / floor:8.2f}" if floor >= 1 else " " * 16
            gains.append(baseline / ours)
            print(
                f"{shape!s:13}{tokens:7}{ours:9.2f}{bound}{peer:9.1f}{baseline:10.1f}"
                f"{gains[-1]:7.2f}  {name}",
                flush=True,
            )
    summarize("the baselines (f32 logits)", gains)


def run_cpu(device, dtype):
    print("E, K, groups  tokens   expertd     torch   gain  kernel")
    gains = []
    for shape in BASELINES:
        for tokens in TOKENS[1:]:
            ours, peer, name = measure(device, shape, tokens, dtype)
            gains.append(peer / ours)
            print(f"{shape!s:13}{tokens:7}{ours:10.1f}{peer:10.1f}{gains[-1]:7.2f}  {name}")
    summarize("torch", gains)


def summarize(rival, gains):
    mean = statistics.geometric_mean(gains)
    print(f"Gain over {rival}: geometric mean {mean:.2f}, least {min(gains):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="on the CPU")
    parser.add_argument("--module-dir", default=DEFAULT_MODULE_DIR)
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        print("Route: skipped, as torch sees no CUDA device")
        return
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    device = Device(options.device, options.module_dir, options.threads)
    where = torch.cuda.get_device_name() if on_gpu else f"{options.threads} CPU threads"
    print(f"Route, {options.dtype} logits, {where}, torch {torch.__version__}; microseconds")
    (run_gpu if on_gpu else run_cpu)(device, getattr(torch, options.dtype))


if __name__ == "__main__":
    main()
