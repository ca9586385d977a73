"""Estimates what a vLLM engine needs of each GPU, from its arguments and the model's config.json.

The daemon starts before vLLM has been imported, so vLLM cannot be asked. An engine takes whatever
the daemon leaves, so an estimate that is too high only moves memory to the KV cache.
"""

from __future__ import annotations

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expertd.serve._ranks import Ranks

ARGUMENTS = (
    "dtype",
    "gpu_memory_utilization",
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "performance_mode",
)
"""Those of vLLM that `estimate` reads."""

_GIB = 1 << 30
MOST_TOKENS = 1 << 20  # Of one call to the daemon.
_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "moe", "mlp")  # Kinds of layer.


@dataclass(frozen=True)
class EngineNeeds:
    """Sizes are in bytes."""

    weights: int
    activations: int
    batch_tokens: int
    sequence_kv: int
    """The KV cache of one sequence of the model's length."""
    length_is_given: bool = False
    given_kv: int | None = None
    utilisation: float | None = None


def _number(text: str | None) -> float | None:
    """A positive number in vLLM's notation, where 8k is 8000 and 8K is 8192.

    None for anything else: "auto", or a bad value, which vLLM will refuse.
    """
    match = re.fullmatch(r"(\d*\.?\d+)([kmgtKMGT]?)", (text or "").strip())
    if match is None:
        return None
    digits, suffix = match.groups()
    power = "kmgt".index(suffix.lower()) + 1 if suffix else 0
    return float(digits) * int((1024 if suffix.isupper() else 1000) ** power) or None


def _default_batch(card_bytes: int, performance_mode: str | None) -> tuple[int, int]:
    """The tokens and the sequences that `vllm serve` allows a step on a card of this size."""
    large = card_bytes >= 70 * _GIB
    tokens = 16384 if card_bytes >= 160 * _GIB else 8192 if large else 2048
    factor = 2 if performance_mode == "throughput" else 1
    return factor * tokens, factor * (1024 if large else 256)


def _model_length(config: dict[str, Any]) -> int:
    length = config.get("max_position_embeddings") or config.get("model_max_length") or 0
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaled = (rope.get("original_max_position_embeddings") or 0) * (rope.get("factor") or 1)
    return int(max(length, scaled))


def _kept_tokens(config: dict[str, Any], length: int, batch_tokens: int) -> int:
    """The tokens of one sequence whose keys are kept, summed over the layers."""
    if pattern := config.get("hybrid_override_pattern"):
        return length * int(pattern.count("*"))
    if full := (config.get("linear_attn_config") or {}).get("full_attn_layers"):
        return length * len(full)
    layers = config.get("num_hidden_layers") or 0
    kinds = config.get("layer_types") or config.get("layers_block_type")
    if not kinds:
        return length * int(layers // (config.get("full_attention_interval") or 1))
    window = min(length, (config.get("sliding_window") or length) + batch_tokens)
    attending = (kind for kind in kinds if kind not in _WITHOUT_KEYS)
    return sum(window if kind == "sliding_attention" else length for kind in attending)


def _kv_values(config: dict[str, Any], hidden: int, tensor_ranks: int) -> int:
    """The values that one rank's layer keeps for a token."""
    if rank := config.get("kv_lora_rank"):
        others = (config.get(key) or 0 for key in ("qk_rope_head_dim", "index_head_dim"))
        return int(rank + sum(others))
    heads = config.get("num_attention_heads") or 1
    width = config.get("head_dim") or hidden // heads
    return int(2 * max(1, (config.get("num_key_value_heads") or heads) // tensor_ranks) * width)


def _text_config(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_bytes())
    config = config.get("thinker_config") or config
    return dict(config.get("text_config") or config)


def layer_count(folder: Path, described: dict[str, Any]) -> int:
    return int(_text_config(folder).get("num_hidden_layers") or described["layers"][-1] + 1)


def estimate(
    folder: Path, described: dict[str, Any], vllm: argparse.Namespace, card_bytes: int, ranks: Ranks
) -> EngineNeeds:
    """`described` is the daemon's description of the checkpoint, and `vllm` has ARGUMENTS."""
    config = _text_config(folder)
    tokens, sequences = _default_batch(card_bytes, vllm.performance_mode)
    tokens = min(max(int(_number(vllm.max_num_batched_tokens) or tokens), 1), MOST_TOKENS)
    sequences = min(int(_number(vllm.max_num_seqs) or sequences), tokens)
    value_bytes = 4 if vllm.dtype in ("float", "float32") else 2
    hidden = described["hidden"]
    # A layer has rows of its own for each pick, and sampling makes several copies of the logits.
    activations = tokens * hidden * value_bytes * (16 + 4 * described["top_k"] * ranks.engines)
    activations += sequences * (config.get("vocab_size") or 0) * 4 * 8

    length, given_kv = _number(vllm.max_model_len), _number(vllm.kv_cache_memory_bytes)
    kept = _kept_tokens(config, int(length or _model_length(config)), tokens)
    kv_bytes = 1 if (vllm.kv_cache_dtype or "").startswith("fp8") else value_bytes
    return EngineNeeds(
        # Some weights are not split, such as routers and latent projections: a tenth, at a guess.
        weights=described["dense_bytes"] * (ranks.tensor + 9) // (10 * ranks.tensor * ranks.stages),
        activations=activations,
        batch_tokens=tokens,
        sequence_kv=kept * _kv_values(config, hidden, ranks.tensor) * kv_bytes // ranks.stages,
        length_is_given=length is not None,
        given_kv=int(given_kv) if given_kv else None,
        utilisation=_number(vllm.gpu_memory_utilization),
    )
