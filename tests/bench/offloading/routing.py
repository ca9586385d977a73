"""The experts that each step picks. A trace is an array [tokens, layers, K] of one text."""

import json
from pathlib import Path

import numpy as np

PREFILL, PREFILL_TOKENS = "prefill", 2048
WORKLOADS = ("1", "8", "8-unrelated", PREFILL)
"""They run in this order on one cache. The numbers are streams that decode."""
WARM_STEPS = {"1": 100, "8": 7, "8-unrelated": 7, PREFILL: 1}
_STREAMS, _TRACE_TOKENS, _BATCH_STEPS, _PREFILL_STEPS = 8, 300, 27, 4


def generated_trace(layers: int, experts: int, top_k: int) -> np.ndarray:
    """An expert's score is a lasting popularity, plus an interest that fades, plus noise.

    LRU hits about as often on it as on real traces.
    """
    random, kept = np.random.default_rng(0), 0.95
    popularity, interest = random.normal(size=(2, layers, experts))
    trace = []
    for _ in range(_TRACE_TOKENS):
        change, noise = random.normal(size=(2, layers, experts))
        interest = kept * interest + np.sqrt(1 - kept**2) * change
        trace.append(np.argsort(0.8 * popularity + interest + 1.02 * noise)[:, -top_k:])
    return np.stack(trace)


def read_trace(path: Path, layers: int, experts: int, top_k: int) -> np.ndarray:
    """Each line is a token's {"layers": [[expert, ...], ...]}. Layers are taken evenly."""
    trace = np.array([json.loads(line)["layers"] for line in path.read_text().splitlines()])
    if trace.ndim != 3 or len(trace) < _TRACE_TOKENS or trace.shape[2] != top_k:
        raise ValueError(f"it has shape {trace.shape}, not {_TRACE_TOKENS} tokens of {top_k} picks")
    if trace.shape[1] < layers:
        raise ValueError(f"it has {trace.shape[1]} layers, and --layers is {layers}")
    if trace.min() < 0 or trace.max() >= experts:
        raise ValueError(f"it has ids from {trace.min()} to {trace.max()}, for {experts} experts")
    return trace[:_TRACE_TOKENS, np.linspace(0, trace.shape[1] - 1, layers).round().astype(int)]


def workloads(trace: np.ndarray, experts: int, frontend: int = 0) -> dict[str, np.ndarray]:
    """Ids [steps, layers, tokens, K]. Each frontend starts elsewhere in the text."""
    random = np.random.default_rng(1 + frontend)
    trace = np.roll(trace, 131 * frontend, axis=0)
    stretches = [part[:_BATCH_STEPS] for part in np.array_split(trace, _STREAMS)]
    # With the experts renumbered for each, the streams have no favourites in common.
    unrelated = [random.permutation(experts)[stretch] for stretch in stretches]
    _, layers, top_k = trace.shape
    scores = random.random((PREFILL_TOKENS, experts), np.float32)
    prompt = np.argsort(scores)[:, :top_k]
    prompts = [[random.permutation(experts)[prompt] for _ in range(layers)]] * _PREFILL_STEPS
    ids = trace[:, :, None], np.stack(stretches, 2), np.stack(unrelated, 2), prompts
    return {name: np.array(each, np.int32) for name, each in zip(WORKLOADS, ids, strict=True)}
