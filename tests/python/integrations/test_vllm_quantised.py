"""Quantised checkpoints in the real vLLM, and in transformers beside compressed-tensors."""

from dataclasses import replace

import pytest
from quantised_checkpoints import (
    AWQ,
    BLOCKS,
    FORMATS,
    ROUTED,
    WHOLE_FP8,
    compressed_config,
    gptq_config,
)
from sharing import distance
from test_vllm import JOB, in_process, vllm  # noqa: F401

import expertd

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


def routed_only(name, config):
    return replace(
        FORMATS[name], case=WHOLE_FP8.case, config=config, matrices=ROUTED, exceptions={}
    )


NVFP4 = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None}
EXCLUDED = [*LOCAL_MODULES, "lm_head"]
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


def test_transformers_with_compressed_tensors(vllm, tmp_path):  # noqa: F811
    """Only vLLM's environment has that library."""
    check("int4", replace(vllm, name="transformers"), tmp_path)
