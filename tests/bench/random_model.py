"""A Qwen3-MoE checkpoint of any size, with random bf16 weights.

Every matrix is a window on one pool of normal values, so that tens of gigabytes take seconds.
"""

import json
import math
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

Shape = tuple[int, ...]  # H, I, E, K
QWEN3_30B: Shape = (2048, 768, 128, 8)
HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 32, 4, 128, 151936
_WINDOW = 1 << 22
_BF16_ONE = 0x3F80


def _block(layer: int, shape: Shape) -> dict[str, Shape]:
    hidden, width, experts, _ = shape
    block = f"model.layers.{layer}.mlp"
    matrices = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"{block}.gate.weight": (experts, hidden)} | {
        f"{block}.experts.{expert}.{name}_proj.weight": sizes
        for expert in range(experts)
        for name, sizes in matrices.items()
    }


def _dense(layers: int, hidden: int) -> dict[str, Shape]:
    each: dict[str, Shape] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_norm": (HEAD_SIZE,),
        "self_attn.k_norm": (HEAD_SIZE,),
        "self_attn.q_proj": (HEADS * HEAD_SIZE, hidden),
        "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, hidden),
        "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, hidden),
        "self_attn.o_proj": (hidden, HEADS * HEAD_SIZE),
    }
    return {
        "model.embed_tokens.weight": (VOCABULARY, hidden),
        "model.norm.weight": (hidden,),
        "lm_head.weight": (VOCABULARY, hidden),
    } | {f"model.layers.{n}.{name}.weight": each[name] for n in range(layers) for name in each}


def _write(path: Path, tensors: dict[str, Shape], pool: np.ndarray, seed: int) -> None:
    """The safetensors library would first need every tensor in memory of its own."""
    entries, end = {}, 0
    for name, sizes in tensors.items():
        begin, end = end, end + 2 * math.prod(sizes)
        entries[name] = {"dtype": "BF16", "shape": sizes, "data_offsets": [begin, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    random = np.random.default_rng(seed)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for sizes in tensors.values():
            if len(sizes) == 1:
                file.write(np.full(sizes, _BF16_ONE, np.uint16).data)
                continue
            for left in range(math.prod(sizes), 0, -_WINDOW):
                file.write(pool[random.integers(_WINDOW) :][: min(left, _WINDOW)].data)


def write_model(
    folder: Path, layers: int, shape: Shape = QWEN3_30B, *, runnable: bool = False
) -> None:
    """With `runnable` it also has all that is not MoE, in Qwen3-30B's sizes, for a frontend."""
    hidden, intermediate, experts, k = shape
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "moe_intermediate_size": intermediate,
        "num_experts": experts,
        "num_experts_per_tok": k,
        "num_hidden_layers": layers,
        "norm_topk_prob": True,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "vocab_size": VOCABULARY,
    }
    (folder / "config.json").write_text(json.dumps(config))
    values = np.random.default_rng(0).standard_normal(2 * _WINDOW, np.float32) / 32
    pool = (values.view(np.uint32) >> 16).astype(np.uint16)
    files = {f"{layer}.safetensors": _block(layer, shape) for layer in range(layers)}
    if runnable:
        files["dense.safetensors"] = _dense(layers, hidden)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        writes = [
            threads.submit(_write, folder / name, tensors, pool, seed)
            for seed, (name, tensors) in enumerate(files.items())
        ]
    for write in writes:
        write.result()
    index = {tensor: name for name, tensors in files.items() for tensor in tensors}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
