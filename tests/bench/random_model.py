"""A Qwen3-MoE checkpoint of any size, with random weights in bf16 or with FP8 experts.

Every matrix is a window on a pool of normal values, so that tens of gigabytes take seconds.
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
_FP8_BLOCK = 128

# The values that a tensor is cut from, and its shape.
Tensors = dict[str, tuple[np.ndarray, Shape]]
_DTYPES = {"uint16": "BF16", "uint8": "F8_E4M3", "float32": "F32"}


def _bf16(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _e4m3(values: np.ndarray) -> np.ndarray:
    """An f32's sign, exponent and first three bits. The exponents' biases are 127 and 7."""
    bits = values.view(np.int32)
    magnitude = np.clip((bits >> 20 & 0x7FF) - (120 << 3), 0, 0x7E)
    return (bits >> 24 & 0x80 | magnitude).astype(np.uint8)


def _block(layer: int, shape: Shape, plain: np.ndarray, fp8: list[np.ndarray]) -> Tensors:
    """`fp8` has the pools of codes and of scales, or nothing."""
    hidden, width, experts, _ = shape
    block = f"model.layers.{layer}.mlp"
    matrices = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    tensors: Tensors = {f"{block}.gate.weight": (plain, (experts, hidden))}
    for expert in range(experts):
        for name, sizes in matrices.items():
            weight = f"{block}.experts.{expert}.{name}_proj.weight"
            tensors[weight] = fp8[0] if fp8 else plain, sizes
            if fp8:
                tensors[f"{weight}_scale_inv"] = fp8[1], tuple(-(-n // _FP8_BLOCK) for n in sizes)
    return tensors


def dense_shapes(layers: int, hidden: int, vocabulary: int) -> dict[str, Shape]:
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
        "model.embed_tokens.weight": (vocabulary, hidden),
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
    } | {f"model.layers.{n}.{name}.weight": each[name] for n in range(layers) for name in each}


def safetensors_header(tensors: dict[str, tuple[str, Shape, int]]) -> bytes:
    """What comes before the values of tensors with these dtypes, shapes and sizes in bytes.

    The safetensors library would first need every tensor in memory of its own.
    """
    entries, end = {}, 0
    for name, (dtype, sizes, size) in tensors.items():
        entries[name] = {"dtype": dtype, "shape": sizes, "data_offsets": [end, end + size]}
        end += size
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header


def _write(path: Path, tensors: Tensors, seed: int) -> None:
    entries = {
        name: (_DTYPES[pool.dtype.name], sizes, pool.itemsize * math.prod(sizes))
        for name, (pool, sizes) in tensors.items()
    }
    random = np.random.default_rng(seed)
    with path.open("wb") as file:
        file.write(safetensors_header(entries))
        for pool, sizes in tensors.values():
            for left in range(math.prod(sizes), 0, -_WINDOW):
                file.write(pool[random.integers(_WINDOW) :][: min(left, _WINDOW)].data)


def write_model(
    folder: Path,
    layers: int,
    shape: Shape = QWEN3_30B,
    *,
    fp8: bool = False,
    runnable: bool = False,
    vocabulary: int = VOCABULARY,
    embedding_scale: float = 1,
) -> None:
    """With `runnable` it also has all that is not MoE, in Qwen3-30B's sizes, for a frontend.

    Unless the embeddings are scaled up, attention's output drowns them, and all the tokens of a
    sequence pick the same experts.
    """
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
        "vocab_size": vocabulary,
    }
    dense = dense_shapes(layers, hidden, vocabulary)
    if fp8:
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(layers)]
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [_FP8_BLOCK] * 2,
            "modules_to_not_convert": [name.removesuffix(".weight") for name in dense] + routers,
        }
    (folder / "config.json").write_text(json.dumps(config))
    values = np.random.default_rng(0).standard_normal(2 * _WINDOW, np.float32) / 32
    plain = _bf16(values)
    quantised = [_e4m3(2048 * values), (1 + 4 * values) / 2048] if fp8 else []
    files = {f"{n}.safetensors": _block(n, shape, plain, quantised) for n in range(layers)}
    if runnable:
        pools = {1: _bf16(np.ones_like(values)), 2: plain}  # By rank: norms, and matrices.
        tensors = {name: (pools[len(sizes)], sizes) for name, sizes in dense.items()}
        embeddings = _bf16(embedding_scale * values), (vocabulary, hidden)
        files["dense.safetensors"] = tensors | {"model.embed_tokens.weight": embeddings}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        writes = [
            threads.submit(_write, folder / name, tensors, seed)
            # The dense file is the largest, so it goes first.
            for seed, (name, tensors) in reversed(list(enumerate(files.items())))
        ]
    for write in writes:
        write.result()
    index = {tensor: name for name, tensors in files.items() for tensor in tensors}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
