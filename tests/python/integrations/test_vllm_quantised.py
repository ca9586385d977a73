"""Quantised checkpoints in the real vLLM, and in transformers beside compressed-tensors."""

from dataclasses import replace

import pytest
import torch
from families import make_model, save_as_published
from quantised_checkpoints import (
    AUTO_ROUND,
    AWQ,
    BLOCKS,
    FORMATS,
    ROUTED,
    WHOLE_FP8,
    asymmetric_gptq,
    compressed_config,
    gptq_config,
    mixed_config,
    modelopt_config,
    tensor_fp8,
)
from sharing import distance
from test_vllm import JOB, in_process, vllm  # noqa: F401

import expertd
from expertd.transformers import from_pretrained

pytestmark = pytest.mark.slow

# vLLM's CPU build runs these in FP8 only with AMX.
LOCAL_MODULES = [
    f"model.layers.{layer}.{module}_proj"
    for layer in range(3)
    for module in (
        *(f"self_attn.{part}" for part in "qkvo"),
        *(
            f"{mlp}.{part}"
            for mlp in ("mlp", "mlp.shared_experts")
            for part in ("gate", "up", "down")
        ),
    )
]
CHECKPOINTS = {
    "mxfp4": FORMATS["mxfp4"],
    "fp8": replace(WHOLE_FP8, config=BLOCKS | {"ignored_layers": LOCAL_MODULES}, matrices=ROUTED),
    "int4": replace(
        FORMATS["int4"],
        case=WHOLE_FP8.case,
        config=compressed_config("int", ["re:.*shared_experts.*"], strategy="group", group_size=32),
        matrices=ROUTED,
    ),
}


def routed_only(name, config, **changes):
    changes = {"exceptions": {}} | changes
    return replace(FORMATS[name], case=WHOLE_FP8.case, config=config, matrices=ROUTED, **changes)


NVFP4 = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None}
EXCLUDED = [*LOCAL_MODULES, "lm_head"]
MIXED = {"model.layers.1.mlp.experts": "FP8", "model.layers.2.mlp.experts": "NVFP4"}
W8A8 = compressed_config("int", EXCLUDED, "int-quantized", num_bits=8, strategy="channel")
W8A8["config_groups"]["group_0"]["input_activations"] = {
    "type": "int",
    "num_bits": 8,
    "strategy": "token",
    "dynamic": True,
}
CHECKPOINTS |= {
    "nvfp4-beside": routed_only(
        "nvfp4",
        {"producer": {"name": "modelopt"}, "quantization": NVFP4 | {"exclude_modules": EXCLUDED}},
    ),
    "nvfp4-compressed": routed_only(
        "nvfp4-compressed", FORMATS["nvfp4-compressed"].config | {"ignore": EXCLUDED}
    ),
    "mxfp8": routed_only("mxfp8", FORMATS["mxfp8"].config | {"ignored_layers": EXCLUDED}),
    "int8": routed_only("int8-packed", FORMATS["int8-packed"].config | {"ignore": EXCLUDED}),
    "gptq": routed_only("int4-gptq", gptq_config(dynamic={r"-:(?!.*\.experts\b).*": {}})),
    "awq": routed_only("int4-awq", AWQ | {"modules_to_not_convert": EXCLUDED}),
    "modelopt-fp8": routed_only("fp8-tensor", modelopt_config("FP8", ignore=EXCLUDED)),
    "modelopt-mixed": routed_only(
        "nvfp4", mixed_config(**MIXED), exceptions={r"layers\.1\.mlp" + ROUTED: tensor_fp8}
    ),
    "mxfp4-compressed": routed_only(
        "mxfp4-compressed", FORMATS["mxfp4-compressed"].config | {"ignore": EXCLUDED}
    ),
    "int8-w8a8": routed_only("int8", W8A8),
    "auto-round-zero-points": routed_only(
        "int4-auto-round",
        AUTO_ROUND
        | {"sym": False, "packing_format": "auto_round:auto_gptq"}
        | {"extra_config": {name: {"bits": 16} for name in EXCLUDED}},
        quantise=asymmetric_gptq,
    ),
}


def check(name, engine, folder):
    model = CHECKPOINTS[name].save(folder, runnable=True)
    exact, rounded = JOB.logits(model), JOB.logits(model.bfloat16())
    with expertd.launch(devices="cpu", model=folder) as client:
        (result,) = engine.run(folder, JOB, [client.address])
    assert ("layers run in expertd" in result["log"]) == (engine.name == "vllm")
    assert distance(result["logits"], exact) <= 1.5 * distance(rounded, exact)
    assert len(result["generated"]) == JOB.count


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_vllm(name, in_process, tmp_path):  # noqa: F811
    check(name, in_process, tmp_path)


def test_experts_that_the_daemon_quantised(in_process, tmp_path):  # noqa: F811
    """Only the daemon has their values, so transformers on that daemon is the reference."""
    stock = make_model(WHOLE_FP8.case, runnable=True)
    folder = save_as_published(stock, WHOLE_FP8.case, tmp_path)
    bound = 1.5 * distance(JOB.logits(stock), unquantised := JOB.logits(stock.float()))
    with expertd.launch(devices="cpu", model=folder, flags=["--quantize=int4"]) as client:
        expected = JOB.logits(from_pretrained(folder, client, dtype=torch.float32))
        (result,) = in_process.run(folder, JOB, [client.address])
    assert distance(result["logits"], expected) <= bound < distance(expected, unquantised)


def test_transformers_with_compressed_tensors(vllm, tmp_path):  # noqa: F811
    """Only vLLM's environment has that library."""
    check("int4", replace(vllm, name="transformers"), tmp_path)
