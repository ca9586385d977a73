"""Times the CUDA module's indexer ops beside the floor, and its top-k beside vLLM's and torch's.

docs/performance.md gives the method.
"""

import argparse
import ctypes as c
import functools
import math
import time

import torch
from gpu import mma_rate, vllm_kernels
from gpu.ceilings import ceilings
from harness import DEFAULT_MODULE_DIR, Device, Tensor, fields, summary, time_in_graph, view

OP_LOGITS, OP_PAGED_LOGITS, OP_TOP_K, OP_SELECT = 10, 11, 12, 13
K, DIM, BLOCK = 2048, 128, 64
FP8 = torch.float8_e4m3fn
# Rows and keys.
TOP_K_SHAPES = ((1, 131072), (64, 32768), (64, 131072), (4096, 16384))
PREFILL, DECODE = (4096, 16384), (64, 32768)
# The op, its shape, and its requests.
LOGITS = (("Fp8MqaLogits", PREFILL, 1), ("Fp8PagedMqaLogits", DECODE, DECODE[0]))
STATUS = ("status", c.c_void_p)


class Cache(c.Structure):
    _fields_ = (("blocks", Tensor), *fields(c.c_int32, "format preshuffled"))


class LogitsArgs(c.Structure):
    _fields_ = (
        *fields(Tensor, "q keys key_scales weights row_starts row_ends logits"),
        STATUS,
        *fields(c.c_uint8, "relative clean"),
    )


class PagedLogitsArgs(c.Structure):
    _fields_ = (
        ("q", Tensor),
        ("cache", Cache),
        *fields(Tensor, "weights seq_lens block_table logits"),
        STATUS,
        ("clean", c.c_uint8),
    )


class TopKArgs(c.Structure):
    _fields_ = (
        *fields(Tensor, "logits row_starts row_ends seq_lens index_offsets block_table"),
        *fields(Tensor, "cu_seq_lens indices raw_indices"),
        STATUS,
        *fields(c.c_int64, "next_n block_size"),
    )


class SelectArgs(c.Structure):
    _fields_ = (
        *fields(Tensor, "k slot_mapping q weights"),
        ("cache", Cache),
        *fields(Tensor, "block_table cu_seq_lens seq_lens row_ends mask indices"),
        STATUS,
        *fields(c.c_int64, "tokens_per_key max_keys sparse_block_size init_blocks local_blocks"),
        ("scratch_budget", c.c_uint64),
        *fields(c.c_uint8, "ue8m0 translate"),
    )


def ints(shape, value):
    return torch.full(shape, value, dtype=torch.int32)


def measure(device, op, all_args):
    kernel = next(iter(device.kernels(op, all_args[0]).values()))
    scratch = device.scratch(kernel, all_args[0])
    time.sleep(0.2)  # So that no case starts on a card that the last one heated.
    return time_in_graph(
        [functools.partial(device.launch, kernel, args, scratch) for args in all_args], replays=7
    )


def report(name, shape, micros, floor, note=""):
    case = f"{shape[0]} x {shape[1]}"
    print(f"{name:24}{case:>13}{micros:9.1f}{floor:8.1f}  {note}", flush=True)


def time_top_k(device, inputs):
    rows, keys = inputs[0].shape
    lengths, out = ints((rows,), keys), ints((rows, K), -2)
    common = dict(seq_lens=view(lengths), indices=view(out), status=device.status, next_n=1)
    micros = measure(device, OP_TOP_K, [TopKArgs(logits=view(x), **common) for x in inputs])
    expected = inputs[-1].sort(descending=True, stable=True).indices[:, :K].sort().values
    if not torch.equal(out.long(), expected):
        raise SystemExit(f"top-k of {rows} x {keys} is wrong")
    return micros


def time_vllm_top_k(ops, inputs):
    """The time and the name of the fastest of its kernels that vLLM would use for so many rows."""
    rows, keys = inputs[0].shape
    starts, ends, out = ints((rows,), 0), ints((rows,), keys), ints((rows, K), -2)
    lengths, workspace = ends[:, None], torch.zeros(1 << 20, dtype=torch.uint8)
    kernels = {
        "prefill": lambda x: ops.top_k_per_row_prefill(x, starts, ends, out, rows, keys, 1, K),
        "decode": lambda x: ops.top_k_per_row_decode(x, 1, lengths, out, rows, keys, 1, K),
        "persistent": lambda x: ops.persistent_topk(x, lengths, out, workspace, K, keys),
    }
    if rows <= 64 and torch.cuda.get_device_capability()[0] in (9, 10):
        kernels["cooperative"] = lambda x: ops.cooperative_topk(x, lengths, out, workspace, K, keys)
    expected, times = inputs[-1].topk(K).values, []
    for name, kernel in kernels.items():
        out.fill_(0)
        try:
            kernel(inputs[-1])
        except RuntimeError as error:
            print(f"vLLM's {name} kernel is left out: {str(error).splitlines()[0]}")
            continue
        picked = inputs[-1].gather(1, out.long().clamp(0, keys - 1)).sort(descending=True).values
        if not torch.equal(picked, expected):
            print(f"vLLM's {name} kernel is left out: it is wrong for {rows} x {keys}")
            continue
        time.sleep(0.2)
        times.append((time_in_graph([functools.partial(kernel, x) for x in inputs], 7), name))
    if not times:
        raise SystemExit("none of vLLM's top-k kernels works here; pass --no-vllm")
    return min(times)


def run_top_k(device, vllm):
    """Returns the gains over the fastest peer."""
    gains = []
    for shape in TOP_K_SHAPES:
        copies = max(2, math.ceil(128e6 / (4 * math.prod(shape))))  # Past the L2 cache.
        inputs = torch.randn(copies, *shape)
        micros = time_top_k(device, inputs)
        peer = time_in_graph(
            [functools.partial(torch.topk, x, K, sorted=False) for x in inputs], replays=3
        )
        note = f"torch {peer:.1f}"
        if vllm is not None:
            theirs, name = time_vllm_top_k(vllm, inputs)
            peer, note = min(peer, theirs), f"{note}, vLLM {theirs:.1f} ({name})"
        gains.append(peer / micros)
        equal = time_top_k(device, inputs.fill_(1))
        inputs.view(torch.int32).add_(torch.randint_like(inputs, 1024, dtype=torch.int32))
        note += f", gain {gains[-1]:.2f}; all equal {equal:.1f}"
        note += f", clustered {time_top_k(device, inputs):.1f}"
        report("TopKPerRow", shape, micros, ceilings().floor(4 * shape[0] * (shape[1] + K)), note)
    return gains


class Batch:
    """Random queries and a random, scattered cache. Every request has `keys` keys."""

    def __init__(self, device, requests, shape, heads):
        rows, keys = shape
        self.status, self.shape, self.requests = device.status, shape, requests
        # These 16-bit values quantise to `q` again, with a scale of 1.
        self.raw_q = (100 * torch.randn(rows, heads, DIM)).clamp(-448, 448).to(FP8).bfloat16()
        self.raw_q[..., 0] = 448
        self.q = self.raw_q.to(FP8)
        self.raw_weights = torch.randn(rows, heads)
        self.weights = self.raw_weights * DIM**-0.5 * heads**-0.5
        self.keys = (
            (100 * torch.randn(requests, keys, DIM, dtype=torch.bfloat16)).clamp(-448, 448).to(FP8)
        )
        self.scales = torch.rand(requests, keys) + 0.5
        order = torch.randperm(requests * keys // BLOCK)
        self.table = order.int().view(requests, -1)
        parts = [part.view(torch.uint8).view(len(order), -1) for part in (self.keys, self.scales)]
        used = torch.cat(parts, 1)[order.argsort()].view(-1, BLOCK, DIM + 4)
        # New keys go to spare blocks, so that they do not change the expected scores.
        self.blocks = torch.cat([used, used[: rows // BLOCK]])
        self.cache = Cache(view(self.blocks), view(self.q).dtype)
        self.lengths = ints((requests,), keys)

    def sampled_scores(self):
        for row in range(0, self.shape[0], self.shape[0] // 16 + 1):
            request = row * self.requests // self.shape[0]
            dots = self.q[row].double() @ self.keys[request].double().T
            yield row, self.weights[row].double() @ dots.relu() * self.scales[request]

    def time_logits(self, device):
        logits = torch.full(self.shape, math.nan)
        common = dict(weights=view(self.weights), logits=view(logits), status=self.status)
        if self.requests == 1:
            starts, ends = ints(self.shape[:1], 0), ints(self.shape[:1], self.shape[1])
            op, args = (
                OP_LOGITS,
                LogitsArgs(
                    q=view(self.q),
                    keys=view(self.keys[0]),
                    key_scales=view(self.scales[0]),
                    row_starts=view(starts),
                    row_ends=view(ends),
                    **common,
                ),
            )
        else:
            op, args = (
                OP_PAGED_LOGITS,
                PagedLogitsArgs(
                    q=view(self.q[:, None]),
                    cache=self.cache,
                    seq_lens=view(self.lengths),
                    block_table=view(self.table),
                    **common,
                ),
            )
        micros = measure(device, op, [args] * 4)
        for row, expected in self.sampled_scores():
            if not (error := (logits[row] - expected).norm() / expected.norm()) < 1e-3:
                raise SystemExit(f"row {row} of the logits is off by {error:.3g}")
        return micros

    def time_select(self, device, whole_step):
        """With `whole_step` it also quantises q and stores each token's key."""
        rows, keys = self.shape
        out = ints((rows, K), -2)
        # A causal prefill would be less work than the logits' full windows. So it is made of
        # requests of a few tokens that share one row of the table.
        each = min(16, rows // self.requests)
        table = self.table.expand(rows // each, -1)
        starts, lengths = torch.arange(0, rows + 1, each).int(), ints((rows // each,), keys)
        args = SelectArgs(
            q=view(self.q),
            weights=view(self.weights),
            cache=self.cache,
            block_table=view(table),
            cu_seq_lens=view(starts),
            seq_lens=view(lengths),
            indices=view(out),
            status=self.status,
            tokens_per_key=1,
            max_keys=keys,
            scratch_budget=256 << 20,
            ue8m0=1,
        )
        if whole_step:
            new_keys = torch.randn(rows, DIM, dtype=torch.bfloat16)
            slots = torch.arange(rows) + self.requests * keys
            args.k, args.slot_mapping = view(new_keys), view(slots)
            args.q, args.weights = view(self.raw_q), view(self.raw_weights)
        micros = measure(device, OP_SELECT, [args] * 4)
        for row, scores in self.sampled_scores():
            scores = scores[: keys - (each - 1 - row % each)]
            cut = scores.topk(K).values[-1] - 1e-2 * scores.std()
            if len(out[row].unique()) != K or out[row].min() < 0 or scores[out[row]].min() < cut:
                raise SystemExit(f"IndexerSelect is wrong in row {row}")
        return micros

    def flops(self):
        return 2 * self.q.numel() * self.shape[1]

    def moved(self):
        return self.keys.numel() + 4 * (self.scales.numel() + math.prod(self.shape))

    def floor(self):
        return ceilings().floor(self.moved(), self.flops(), fp8=True)


def run_logits(device, heads):
    """Returns the line that sums it up."""
    ratios = []
    for name, shape, requests in LOGITS:
        batch = Batch(device, requests, shape, heads)
        floor = batch.floor()
        report(name, shape, batch.time_logits(device), floor, f"{heads} heads")
        select = batch.time_select(device, whole_step=False)
        report("IndexerSelect, FP8 q", shape, select, floor)
        report("IndexerSelect, whole", shape, batch.time_select(device, whole_step=True), floor)
        ratios.append(select / floor)
    return (
        f"IndexerSelect with {heads} heads over the floor of its scoring alone: "
        f"{ratios[0]:.2f}x the time in prefill, {ratios[1]:.2f}x in decode"
    )


def run_capped(module_dir, all_heads):
    """The scorer of the cards without wgmma. Returns the line that sums it up."""
    device = Device("cuda", module_dir, max_isa="sm_80")
    rate, shares = mma_rate.flops_per_us(), []
    print(f"Capped at sm_80, where mma.sync does {rate / 1e6:.0f} TFLOP/s in f16")
    for heads in all_heads:
        for name, shape, requests in LOGITS:
            batch = Batch(device, requests, shape, heads)
            micros, multiplying = batch.time_logits(device), batch.flops() / rate
            floor = max(multiplying, ceilings().floor(batch.moved()))
            report(name, shape, micros, floor, f"{heads} heads, {multiplying / micros:.0%} of it")
            if shape == PREFILL:
                shares.append(f"{multiplying / micros:.0%} with {heads} heads")
    return f"A prefill's logits on mma.sync, of that instruction's rate: {', '.join(shares)}"


def main(arguments=None):
    """Returns the lines that sum it up."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="*", type=int, default=[64, 32])
    parser.add_argument("--module-dir", default=DEFAULT_MODULE_DIR)
    vllm_kernels.add_option(parser)
    parser.add_argument("--no-vllm", action="store_true")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        return ["Indexer: skipped, as torch sees no CUDA device"]
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    device = Device("cuda", options.module_dir)
    print(
        f"Indexer, K = {K}, {torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds"
    )
    print(ceilings())
    print("op                        rows x keys  expertd   floor")
    scoring = [run_logits(device, heads) for heads in options.heads]
    vllm, rivals = vllm_kernels.peer(options, "_C")
    top_k = summary(f"TopKPerRow over {rivals}", run_top_k(device, vllm))
    return [top_k, *scoring, run_capped(options.module_dir, options.heads)]


if __name__ == "__main__":
    print(*main(), sep="\n")
