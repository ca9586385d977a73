"""Rewrites a checkpoint's matrices in each published quantised format."""

import json
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import transformers
from families import CASES, Case, make_model, save_as_in_memory, save_as_published
from packers import (
    awq,
    fp8,
    gptq,
    int8,
    mx,
    mxfp4_blocks,
    nvfp4,
    packed_int,
    transposed,
    with_scales_as,
)
from safetensors.torch import load_file, save_file
from transformers_models import MORE_CASES

ROUTED = r"\.experts\.\d+\.\w+\.weight$"
ALL_EXPERTS = r"\.(experts\.\d+|shared_experts?)\.\w+\.weight$"
SHARED = r"\.shared_experts?\.\w+\.weight$"
STACKED = r"\.experts\.(gate_up|down)_proj$"


def fp8_config(**settings):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"} | settings


def compressed_config(kind, ignore=(), storage=None, **weights):
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": storage or {"int": "pack-quantized", "float": "float-quantized"}[kind],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {"type": kind, "num_bits": 4 if kind == "int" else 8} | weights,
            }
        },
        "ignore": ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.(gate|\w+_proj)$", *ignore],
        "transform_config": {},
    }


def modelopt_config(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | settings


def gptq_config(**settings):
    common = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
    return common | settings


@dataclass
class Quantised:
    case: Case
    config: dict
    quantise: Callable
    matrices: str = ALL_EXPERTS  # Finds the names of those to quantise.
    stacked: bool = False
    exceptions: dict = field(default_factory=dict)  # Other packers, by what finds their matrices.
    ordered: str | None = None  # Finds the matrices that have activation order.
    up_ordered_as_gate: bool = True  # As in GPTQ, where the order follows from a matrix's input.

    def order_of(self, name, matrix):
        """As keywords for the packer."""
        if not self.ordered or not re.search(self.ordered, name):
            return {}
        key = name.replace("up_proj", "gate_proj") if self.up_ordered_as_gate else name
        random = torch.Generator().manual_seed(zlib.crc32(key.encode()))
        return {"order": torch.randperm(matrix.shape[-1], generator=random)}

    def save(self, folder, runnable=False):
        """Writes the checkpoint, and returns a model in f32 of the values that it stands for."""
        model, plain = make_model(self.case, runnable=runnable), folder / "dequantised"
        if self.stacked:
            save_as_in_memory(model, plain)
        else:
            save_as_published(model, self.case, plain)
        exact = {}
        for file in plain.glob("*.safetensors*"):
            exact |= load_file(file) if file.suffix == ".safetensors" else {}
            file.unlink()

        stored = dict(exact)
        packers = [*self.exceptions.items(), (self.matrices, self.quantise)]
        for name in sorted(exact):
            pack = next((pack for pattern, pack in packers if re.search(pattern, name)), None)
            if pack is None:
                continue
            matrix = stored.pop(name).float()
            tensors, exact[name] = pack(matrix, **self.order_of(name, matrix))
            for key, tensor in tensors.items():
                start = name.removesuffix(".weight") if key.startswith(".") else name
                stored[start + key] = tensor.contiguous()
            if self.config.get("activation_scheme") == "static":
                stored[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.02)
        assert stored.keys() != exact.keys()
        save_file(stored, folder / "model.safetensors")
        config = json.loads((plain / "config.json").read_text())
        if "quantization" in self.config:
            (folder / "hf_quant_config.json").write_text(json.dumps(self.config))
        else:
            config["quantization_config"] = self.config
        (folder / "config.json").write_text(json.dumps(config))

        save_file({name: t.contiguous() for name, t in exact.items()}, plain / "model.safetensors")
        model.config.save_pretrained(plain)
        return load_dequantised(folder)


def load_dequantised(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(
        folder / "dequantised", dtype=torch.float32, experts_implementation="eager"
    )


def sized(name, hidden=160, width=192, **settings):
    """By default with partial blocks, both ways."""
    case = (CASES | MORE_CASES)[name]
    key = (
        "moe_intermediate_size" if "moe_intermediate_size" in case.settings else "intermediate_size"
    )
    return replace(case, settings=case.settings | {"hidden_size": hidden, key: width} | settings)


BLOCKS = fp8_config(weight_block_size=[128, 128])
UE8M0 = BLOCKS | {"scale_fmt": "ue8m0"}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
scaled_fp8 = partial(fp8, suffix="_scale", dtype=torch.bfloat16)

# As published FP8 checkpoints are: attention and dense layers too, all in whole blocks.
WHOLE_FP8 = Quantised(
    sized("glm-4.5", 256, 128, intermediate_size=256, head_dim=64), BLOCKS, fp8, r"_proj\.weight$"
)

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
tensor_fp8 = partial(fp8, rows=0, columns=0, suffix="_scale")
channel_fp8 = partial(scaled_fp8, rows=1, columns=0)
mxfp8 = partial(mx, bits=8, suffixes=("", "_scale"))
asymmetric_gptq = partial(gptq, zero_points=True)
deepseek_v4_fp8 = partial(fp8, suffix=".scale", powers=True, dtype=torch.float8_e8m0fnu)
DEEPSEEK_V4 = replace(
    sized("deepseek-v4", intermediate_size=192, mlp_layer_types=["moe"] * 3),
    published={"expert_dtype": "fp4"},
)


def mixed_config(**algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return modelopt_config("MIXED_PRECISION", quantized_layers=layers)


# Each name has the format in which the routed experts are served among its words.
FORMATS = {
    "fp8-blocks": Quantised(sized("deepseek-v3"), BLOCKS, fp8),
    "fp8-ue8m0": Quantised(sized("deepseek-v3.2"), UE8M0, partial(fp8, powers=True)),
    "fp8-ue8m0-bytes": Quantised(
        sized("glm-4.5"), UE8M0, partial(fp8, powers=True, dtype=torch.float8_e8m0fnu)
    ),
    "fp8-one-layer": Quantised(
        sized("qwen3"),
        BLOCKS | {"modules_to_not_convert": ["model.layers.0"]},
        partial(fp8, dtype=torch.bfloat16),
        r"layers\.2\.mlp" + ROUTED,
    ),
    "fp8-stacked": Quantised(sized("qwen3", width=256), BLOCKS, fp8, STACKED, stacked=True),
    "fp8-stacked-tensor": Quantised(
        sized("qwen3"),
        fp8_config(weight_block_size=None),
        partial(fp8, rows=192, columns=0),
        STACKED,
        stacked=True,
    ),
    "fp8-tensor": Quantised(
        sized("mixtral"),
        fp8_config(activation_scheme="static"),
        tensor_fp8,
    ),
    "mxfp4": Quantised(sized("gpt-oss"), MXFP4, mxfp4_blocks, STACKED),
    "compressed-fp8-blocks": Quantised(
        sized("qwen1.5"),
        compressed_config("float", strategy="block", block_structure=[128, 128]),
        scaled_fp8,
    ),
    "compressed-fp8-channel": Quantised(
        sized("glm-4.5"),
        compressed_config("float", strategy="channel"),
        channel_fp8,
    ),
    "compressed-fp8-tensor": Quantised(
        sized("nemotron-3-nano"),
        compressed_config("float", strategy="tensor"),
        partial(scaled_fp8, rows=0, columns=0),
    ),
    "int4": Quantised(
        sized("kimi-k2"),
        compressed_config("int", ["re:.*shared_experts.*"], strategy="group", group_size=32),
        packed_int,
        ROUTED,
    ),
    "int4-zero-points": Quantised(
        sized("deepseek-v3", hidden=128),
        compressed_config("int", strategy="group", group_size=64, symmetric=False),
        partial(packed_int, columns=64, zero_points=True),
    ),
    "int4-channel": Quantised(
        sized("qwen3"),
        compressed_config("int", strategy="channel", symmetric=False),
        partial(packed_int, columns=0, zero_points=True),
    ),
    "int4-stacked": Quantised(
        sized("qwen3"),
        compressed_config("int", strategy="group", group_size=32, symmetric=False),
        partial(packed_int, zero_points=True),
        STACKED,
        stacked=True,
    ),
    "fp8-blocks-across-gate-and-up": Quantised(
        sized("qwen3"), BLOCKS | {"fmt": "float8_e4m3fn"}, fp8, STACKED, stacked=True
    ),
    "fp8-transposed": Quantised(sized("llama-4-text"), BLOCKS, transposed(fp8), STACKED),
    "fp8-latent-flat-channels": Quantised(
        sized("nemotron-3-super"),
        modelopt_config("FP8_PER_CHANNEL_PER_TOKEN"),
        with_scales_as(lambda rows, _: [rows], channel_fp8),
        ALL_EXPERTS + r"|latent_proj\.weight$",
    ),
    "fp8-modelopt-blocks": Quantised(
        sized("qwen3"),
        modelopt_config("fp8_pb_wo"),
        with_scales_as(lambda down, across: [down, 1, across, 1], scaled_fp8),
    ),
    "nvfp4": Quantised(
        sized("deepseek-v3"), {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, nvfp4
    ),
    "nvfp4-compressed": Quantised(
        sized("qwen3"),
        compressed_config(
            "float",
            storage="nvfp4-pack-quantized",
            num_bits=4,
            strategy="tensor_group",
            group_size=16,
        ),
        partial(nvfp4, suffixes=("_packed", "_scale", "_global_scale")),
    ),
    "nvfp4-transposed": Quantised(
        sized("llama-4-text"),
        modelopt_config("NVFP4"),
        transposed(partial(nvfp4, suffixes=("", "_weight_scale", "_weight_scale_2"))),
        STACKED,
    ),
    # The shared expert's two matrices have no format in common.
    "nvfp4-mixed": Quantised(
        sized("nemotron-3-super", moe_shared_expert_intermediate_size=96),
        mixed_config(experts="W4A16_NVFP4", up_proj="FP8", latent="MXFP8"),
        nvfp4,
        exceptions={r"shared_experts\.up_proj": tensor_fp8, "latent_proj": mxfp8},
    ),
    "mxfp8": Quantised(
        sized("glm-4.5"),
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        partial(mxfp8, suffixes=("", "_scale_inv")),
    ),
    "mxfp4-compressed": Quantised(
        sized("qwen3"),
        compressed_config("float", storage="mxfp4-pack-quantized", num_bits=4, group_size=32),
        mx,
    ),
    "fp8-step": Quantised(sized("step-3.7"), BLOCKS, fp8, r"\.moe\.\w+_proj\.weight$"),
    "mxfp4-beside-fp8": Quantised(
        DEEPSEEK_V4,
        UE8M0,
        partial(mx, suffixes=("", ".scale"), dtypes=(torch.int8, torch.float8_e8m0fnu)),
        exceptions={SHARED: deepseek_v4_fp8},
    ),
    # NVIDIA's DeepSeek-V4 adds ModelOpt's settings to those of the FP8 checkpoint.
    "nvfp4-beside-fp8": Quantised(
        DEEPSEEK_V4,
        mixed_config(experts="NVFP4") | UE8M0 | {"moe_quant_algo": "NVFP4"},
        nvfp4,
        exceptions={SHARED: deepseek_v4_fp8},
    ),
    "int8": Quantised(
        sized("mixtral"),
        compressed_config("int", storage="int-quantized", num_bits=8, strategy="channel"),
        int8,
    ),
    "int8-packed": Quantised(
        sized("qwen3"),
        compressed_config("int", num_bits=8, group_size=64),
        partial(packed_int, columns=64, bits=8),
    ),
    # Routed experts in two sizes of group, and shared ones of 8 bits.
    "int4-gptq": Quantised(
        sized("deepseek-v3"),
        gptq_config(dynamic={"+:.*down_proj": {"group_size": 64}, ".*shared.*": {"bits": 8}}),
        gptq,
        exceptions={
            SHARED: partial(gptq, bits=8),
            r"experts\.\d+\.down": partial(gptq, columns=64),
        },
    ),
    "int4-gptq-ordered-down": Quantised(
        sized("qwen3"),
        gptq_config(sym=False, desc_act=True),
        asymmetric_gptq,
        ordered="down_proj",
    ),
    # With partial groups, and an expert that is in no order, as one without calibration data is.
    "int4-gptq-ordered": Quantised(
        sized("deepseek-v3"),
        gptq_config(sym=False, desc_act=True, group_size=64),
        partial(asymmetric_gptq, columns=64),
        ordered=r"experts\.(?!1\.)",
    ),
    "int8-compressed-ordered": Quantised(
        sized("nemotron-3-nano"),
        compressed_config("int", num_bits=8, strategy="group", group_size=32, actorder="group"),
        partial(packed_int, bits=8),
        ordered="_proj",
    ),
    "plain-gptq-v2-ordered-apart": Quantised(
        sized("qwen3"),
        gptq_config(sym=False, desc_act=True, group_size=64, checkpoint_format="gptq_v2"),
        partial(asymmetric_gptq, columns=64, version=2),
        ordered="_proj",
        up_ordered_as_gate=False,
    ),
    "plain-8-bit-zero-points": Quantised(
        sized("qwen3"), gptq_config(sym=False, bits=8), partial(asymmetric_gptq, bits=8)
    ),
    "int4-with-routers": Quantised(
        sized("qwen1.5", shared_expert_intermediate_size=96),
        AUTO_ROUND | {"extra_config": {"model.layers.1.mlp.gate": {"bits": 8}}},
        gptq,
        exceptions={
            r"mlp\.gate\.weight": partial(gptq, bits=8),
            "shared_expert_gate": partial(gptq, bits=8),
        },
    ),
    "int4-awq": Quantised(sized("mixtral"), AWQ, awq),
    "int4-auto-round": Quantised(
        sized("qwen3"),
        AUTO_ROUND | {"sym": False, "packing_format": "auto_round"},
        partial(asymmetric_gptq, version=2),
    ),
    "plain-beside-bitsandbytes": Quantised(
        sized("qwen3"),
        {"quant_method": "bitsandbytes", "load_in_8bit": True},
        int8,
        r"q_proj\.weight$",
    ),
}
