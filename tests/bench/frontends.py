"""Three transformers frontends that generate at once: on one daemon, and then as stock models.

The model has random weights in Qwen3-30B's layer shape. Run it through tests/python/mps.py for the
figures under MPS.
"""

import argparse
import gc
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier, BrokenBarrierError
from typing import Any

from random_model import QWEN3_30B, write_model

import expertd

FRONTENDS = 3
PROMPT_TOKENS = 32
MIB = 1 << 20

Generate = Callable[[], object]


def start() -> None:
    import transformers

    import expertd.transformers  # noqa: F401

    transformers.logging.disable_progress_bar()


def eagerly(model: Any, prompts: Any, count: int) -> Generate:
    return lambda: model.generate(prompts, max_new_tokens=count, min_new_tokens=count).cpu()


def in_a_graph(model: Any, prompts: Any, count: int, check: Callable[[], None]) -> Generate:
    """Greedy decoding, in which each step is a replay and its token goes to the host."""
    import torch
    from transformers import StaticCache

    cache = StaticCache(model.config, max_cache_len=PROMPT_TOKENS + count + 1)
    token = prompts[:, :1].clone()

    def step(tokens: Any) -> None:
        logits = model(tokens, past_key_values=cache, logits_to_keep=1).logits
        token.copy_(logits.argmax(-1))

    step(prompts)
    step(token)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(token)

    def generate() -> None:
        cache.reset()
        step(prompts)
        for _ in range(count - 1):
            graph.replay()
            token.cpu()
            check()

    return generate


def frontend(
    options: argparse.Namespace, address: str | None, seed: int, barrier: Barrier
) -> dict[tuple[str, int], tuple[float, float, int, int]]:
    """By way and batch: when it began and ended, its tensors' bytes, and the GPU's in use."""
    import torch
    import transformers

    from expertd.transformers import from_pretrained

    gpu = options.device != "cpu"
    client = expertd.connect(address, timeout=30) if address else None
    if client:
        model = from_pretrained(options.model, client, device_map=options.device)
    else:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(options.model, device_map=options.device)
    torch.manual_seed(seed)
    results = {}
    for way in ("generate", "graph") if gpu else ("generate",):
        for batch in options.batch:
            prompts = torch.randint(1000, (batch, PROMPT_TOKENS), device=options.device)
            with torch.no_grad():
                if way == "generate":
                    generate = eagerly(model, prompts, options.tokens)
                else:
                    check = client.check if client else lambda: None
                    generate = in_a_graph(model, prompts, options.tokens, check)
                generate()  # Attention makes a plan for each new length.
                barrier.wait(300)
                began = time.monotonic()
                generate()
                ended = time.monotonic()
            barrier.wait(300)
            free, total = torch.cuda.mem_get_info() if gpu else (0, 0)
            results[way, batch] = began, ended, torch.cuda.memory_allocated(), total - free
            barrier.wait(300)
    del model, generate
    gc.collect()
    if client:
        client.close()
    torch.cuda.empty_cache()
    return results


def guarded(options: argparse.Namespace, address: str | None, seed: int, barrier: Barrier) -> Any:
    try:
        return frontend(options, address, seed, barrier)
    except BaseException:
        barrier.abort()
        raise


def race(pool: ProcessPoolExecutor, options: argparse.Namespace, address: str | None) -> None:
    with multiprocessing.get_context("spawn").Manager() as manager:
        barrier = manager.Barrier(FRONTENDS)
        runs = [pool.submit(guarded, options, address, seed, barrier) for seed in range(FRONTENDS)]
        failures = [failure for run in runs if (failure := run.exception())]
    if failures:
        raise min(failures, key=lambda failure: isinstance(failure, BrokenBarrierError))
    results = [run.result() for run in runs]
    for way, batch in results[0]:
        began, ended, own, used = zip(*(result[way, batch] for result in results), strict=True)
        rate = FRONTENDS * batch * options.tokens / (max(ended) - min(began))
        name = "expertd" if address else "stock"
        print(f"{name:9}{way:9}{batch:6}{rate:10.0f}{max(own) / MIB:12.0f}{max(used) / MIB:10.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--layers", type=int, default=12, help="the stock models must all fit")
    parser.add_argument("--shape", type=int, nargs=4, default=QWEN3_30B, help="H I E K")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=32, help="that each sequence generates")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(FRONTENDS, spawn) as pool:
        for _ in range(FRONTENDS):
            pool.submit(start)
        options.model = folder
        write_model(Path(folder), options.layers, options.shape, runnable=True)
        print(f"{'':18}{'batch':>6}{'tokens/s':>10}{'each, MiB':>12}{'GPU, MiB':>10}")
        with expertd.launch(devices=options.device, model=folder) as daemon:
            race(pool, options, daemon.address)
        race(pool, options, None)


if __name__ == "__main__":
    main()
