"""Times one indexer of a transformers model, as it is and in the daemon, and compares memory.

docs/performance.md gives the method.
"""

import argparse
import copy
import sys
import time

import torch
import transformers
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

import expertd
from expertd.integrations import _steps
from expertd.integrations.transformers._indexers import serve_indexers

# Each config's defaults are the published model's sizes.
FAMILIES = {
    "DeepSeek-V3.2": (
        transformers.DeepseekV32Config,
        deepseek.DeepseekV32Indexer,
        deepseek.DeepseekV32RotaryEmbedding,
    ),
    "GLM-5": (
        transformers.GlmMoeDsaConfig,
        glm.GlmMoeDsaIndexer,
        glm.GlmMoeDsaRotaryEmbedding,
    ),
}
DECODE_STEPS = 8
MIB = 1 << 20
HEADINGS = (
    "model          heads indexer pieces  prompt, ms   gain      MiB   share  decode, us  same keys"
)


class Layer:
    """One layer's random inputs, for a prompt and the decode steps after it."""

    def __init__(self, config, rotary, tokens):
        self.config, self.tokens = config, tokens
        total = tokens + DECODE_STEPS
        self.x = torch.randn(1, total, config.hidden_size, dtype=torch.bfloat16)
        self.q = torch.randn(1, total, config.q_lora_rank, dtype=torch.bfloat16)
        self.positions = torch.arange(total)[None]
        self.rotation = rotary(config)(self.x, self.positions)
        self.mask = self.positions[:, None] <= self.positions[..., None]

    def run(self, indexer, client, cache, first, end, step):
        """Returns the seconds taken and the last call's indices. Calls are ordered as a model's."""
        self.wait()
        began = time.perf_counter()
        _steps.begin(sys._getframe())
        for start in range(first, end, step):
            new = slice(start, min(start + step, end))
            rotation = tuple(each[:, new] for each in self.rotation)
            mask = self.mask[:, new, : new.stop]
            indices = indexer(self.x[:, new], self.q[:, new], rotation, mask, None, cache)
        _steps.end()
        self.wait()
        if client is not None:
            client.check()
        return time.perf_counter() - began, indices

    def wait(self):
        if self.x.is_cuda:
            torch.cuda.synchronize()

    def measure(self, indexer, client, pieces, outside):
        """Seconds for the prompt and for a step, the peak memory, and the last token's keys."""
        gpu, prefills, decodes = self.x.is_cuda, [], []
        if gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        for _ in range(3):
            cache = transformers.DynamicCache(config=self.config)
            seconds, indices = self.run(
                indexer, client, cache, 0, self.tokens, -(-self.tokens // pieces)
            )
            prefills.append(seconds)
            chosen = set(indices[0, -1].tolist())
            del indices
            decodes.append(self.run(indexer, client, cache, self.tokens, self.x.shape[1], 1)[0])
        peak = float("nan")
        if gpu:
            peak = torch.cuda.max_memory_allocated() - before + max(outside_torch() - outside, 0)
        return min(prefills), min(decodes) / DECODE_STEPS, peak, chosen


def outside_torch():
    """The GPU's memory that torch's allocator does not hold, which includes all the daemon's."""
    if not torch.cuda.is_initialized():
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def measure_stock(layer, indexer):
    """In the fewest equal pieces that fit the card. Also returns their number."""
    pieces = 1
    while True:
        try:
            return pieces, layer.measure(indexer, None, pieces, outside_torch())
        except torch.OutOfMemoryError:
            if pieces >= layer.tokens:
                raise
            pieces *= 2


def compare(name, options):
    configure, build, rotary = FAMILIES[name]
    config = configure(**({"index_topk": options.top_k} if options.top_k else {}))
    layer = Layer(config, rotary, options.tokens)
    stock = build(config, 0).to(torch.bfloat16)
    pieces, own = measure_stock(layer, stock)

    def report(mode, pieces, prefill, decode, peak, chosen):
        same = len(chosen & own[3]) / len(own[3])
        print(
            f"{name:15}{config.index_n_heads:5} {mode:7}{pieces:7}{prefill * 1e3:12.1f}"
            f"{own[0] / prefill:7.1f}{peak / MIB:9.0f}{peak / own[2]:8.3f}{decode * 1e6:12.0f}"
            f"{same:11.4f}",
            flush=True,
        )
        if mode == "exact" and same < 0.99:
            raise SystemExit("the daemon selects other keys than transformers")

    report("off", pieces, *own)
    torch.cuda.empty_cache()
    outside = outside_torch()  # So the whole daemon counts, with its CUDA context.
    with expertd.launch(devices=options.device) as client:
        for mode in options.modes:
            indexer = copy.deepcopy(stock)
            serve_indexers(indexer, client, mode)
            report(mode, 1, *layer.measure(indexer, client, 1, outside))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--top-k", type=int, help="by default the model's")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument(
        "--modes", nargs="+", choices=["exact", "fp8", "mxfp4"], default=["exact", "fp8"]
    )
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        print("The indexer in transformers: skipped, as torch sees no CUDA device")
        return
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_default_device(options.device)
    card = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"One indexer, {options.tokens} tokens, {card}, transformers {transformers.__version__}")
    print(HEADINGS)
    for name in options.families:
        compare(name, options)


if __name__ == "__main__":
    main()
