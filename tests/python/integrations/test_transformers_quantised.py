"""Both ways into transformers, with quantised weights."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from families import EXPERTS, moe_blocks
from packers import fp8, gptq
from quantised_checkpoints import (
    AUTO_ROUND,
    BLOCKS,
    FORMATS,
    WHOLE_FP8,
    asymmetric_gptq,
    fp8_config,
    mixed_config,
    mxfp8,
    sized,
    tensor_fp8,
)
from reference import assert_near, randn
from test_transformers import TOKENS, logits_of, typical_distance
from transformers.integrations.finegrained_fp8 import FP8Experts, replace_with_fp8_linear

import expertd
import expertd.transformers
from expertd.transformers import from_pretrained

# What transformers does by itself without a GPU. With one it would fetch kernels for attention.
DEQUANTISE = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}


# A GPU may run FP8 as W8A8, for which f32 logits are no reference.
@pytest.mark.parametrize(
    ("checkpoint", "options", "device"),
    [
        (FORMATS["mxfp4"], {}, "cpu"),
        (FORMATS["mxfp4"], {}, "cuda:0"),
        (WHOLE_FP8, DEQUANTISE, "cpu"),
        (replace(FORMATS["mxfp8"], case=WHOLE_FP8.case, matrices=WHOLE_FP8.matrices), {}, "cpu"),
    ],
    ids=["mxfp4-cpu", "mxfp4-cuda:0", "fp8-cpu", "mxfp8-cpu"],
    indirect=["device"],
)
def test_a_checkpoint(checkpoint, options, device, tmp_path):
    exact = logits_of(checkpoint.save(tmp_path, runnable=True))
    with expertd.launch(devices=device, model=tmp_path) as client:
        for whole in True, False:
            model, info = from_pretrained(
                tmp_path,
                client,
                whole_layers=whole,
                dtype=torch.float32,
                output_loading_info=True,
                **options,
            )
            assert not any(info.values()), info
            assert not [key for key in model.state_dict() if ".experts." in key]
            assert typical_distance(logits_of(model), exact) <= 1e-2
            assert model.generate(TOKENS[:1, :5], max_new_tokens=2, min_new_tokens=2).numel() == 7


def all_in(name, **changes):
    """With attention, dense layers and shared experts quantised too."""
    return replace(FORMATS[name], case=WHOLE_FP8.case, matrices=WHOLE_FP8.matrices, **changes)


WHOLE = {
    "modelopt": all_in(
        "nvfp4",
        config={"quantization": mixed_config(a="NVFP4", b="FP8", c="MXFP8", d="FP8_PB_WO")},
        exceptions={
            "q_proj.weight": tensor_fp8,
            "k_proj.weight": mxfp8,
            "v_proj.weight": FORMATS["fp8-modelopt-blocks"].quantise,
            "o_proj.weight": FORMATS["fp8-latent-flat-channels"].quantise,
        },
    ),
    "modelopt-scale-inv": all_in(
        "nvfp4",
        config=mixed_config(experts="NVFP4", self_attn="FP8_BLOCK_SCALES"),
        exceptions={"self_attn.*_proj.weight": fp8},
    ),
    # Like the daemon and vLLM, the adapter must ignore the zero points of symmetric weights.
    "gptq-symmetric": all_in("int4-gptq", quantise=partial(gptq, version=2)),
    # The adapter cannot dequantise this format, and need not: only routed experts have it.
    "auto-round-experts": replace(
        FORMATS["mxfp4-compressed"], config=AUTO_ROUND | {"data_type": "mx_fp"}
    ),
    "gptq": all_in(
        "int4-gptq-ordered-down",
        exceptions={"o_proj.weight": partial(asymmetric_gptq, bits=8)},
        ordered=r"q_proj|mlp\.",
    ),
    "awq": all_in("int4-awq"),
    "auto-round": all_in("int4-auto-round"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_the_adapter_dequantises_what_transformers_cannot_run(name, tmp_path):
    exact = logits_of(WHOLE[name].save(tmp_path, runnable=True))
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        model, info = from_pretrained(
            tmp_path,
            client,
            whole_layers=name != "awq",
            dtype=torch.float32,
            output_loading_info=True,
        )
        # AutoGPTQ gives every matrix a bias of zeros.
        assert all(key.endswith(".bias") for key in info.pop("unexpected_keys"))
        assert not any(info.values()), info
        assert typical_distance(logits_of(model), exact) <= 1e-2


def smoothed(matrix):
    tensors, values = tensor_fp8(matrix)
    return tensors | {".pre_quant_scale": torch.ones(matrix.shape[1])}, values


@pytest.mark.parametrize(
    ("pack", "cause"),
    [
        (smoothed, "it has a pre_quant_scale"),
        (partial(fp8, suffix=".factor"), "it has a factor"),
        (partial(fp8, suffix="_scale_2"), "it has no weight_scale"),
    ],
    ids=["a further tensor", "scales by another name", "no scales"],
)
def test_a_module_that_the_adapter_cannot_dequantise(pack, cause, tmp_path):
    all_in("nvfp4", exceptions={"q_proj.weight": pack}).save(tmp_path)
    with (
        expertd.launch(devices="cpu", model=tmp_path) as client,
        pytest.raises(expertd.Error, match=f"q_proj cannot be dequantised.*: {cause}"),
    ):
        from_pretrained(tmp_path, client)


def test_the_fp8_quantiser_leaves_the_experts_to_the_daemon(tmp_path, monkeypatch):
    """As on a GPU, where transformers keeps the other modules in FP8."""
    WHOLE_FP8.save(tmp_path)
    quantiser = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantiser, "validate_environment", lambda *args, **kwargs: None)
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        model, info = from_pretrained(
            tmp_path, client, whole_layers=False, output_loading_info=True
        )
    assert not any(info.values()), info
    assert not [key for key in model.state_dict() if ".experts." in key]
    assert moe_blocks(model)[1].shared_experts.up_proj.weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"case": sized("glm-4.5", 192, 128)}, "cannot dequantise with .*_proj.weight_scale_inv"),
        (
            {"config": fp8_config(), "quantise": partial(fp8, rows=0, columns=0, suffix="_scale")},
            "would ignore .*_proj.weight_scale:",
        ),
    ],
    ids=["partial blocks", "weight_scale"],
)
def test_scales_that_transformers_would_misread(changes, message, tmp_path):
    replace(WHOLE_FP8, **changes).save(tmp_path)
    with (
        expertd.launch(devices="cpu", model=tmp_path) as client,
        pytest.raises(expertd.Error, match=message),
    ):
        from_pretrained(tmp_path, client, **DEQUANTISE)


def test_a_config_must_be_quantised_if_the_checkpoint_is(tmp_path, client):
    config = WHOLE_FP8.save(tmp_path).config
    with pytest.raises(expertd.Error, match="a quantization_config was removed"):
        from_pretrained(tmp_path, client, config=config)
    config.quantization_config = BLOCKS
    with pytest.raises(expertd.Error, match="a quantization_config was added"):
        from_pretrained(tmp_path / "dequantised", client, config=config)


@torch.no_grad()
@pytest.mark.parametrize("block", [128, None, 64])
def test_the_interface_copies_fp8_experts(block, tmp_path, client):
    model = WHOLE_FP8.save(tmp_path)
    plain = moe_blocks(model)[1].experts
    settings = transformers.FineGrainedFP8Config(weight_block_size=block and (block, block))
    experts = moe_blocks(replace_with_fp8_linear(model, None, settings))[1].experts
    assert isinstance(experts, FP8Experts)
    experts.to_empty(device="cpu").eval()
    for name in "gate_up_proj", "down_proj":
        weight, scales = getattr(plain, name), getattr(experts, f"{name}_scale_inv")
        rows = weight.shape[1] // scales.shape[1]
        tensors, values = fp8(weight, rows, block or 0)
        weight.copy_(values)
        getattr(experts, name).copy_(tensors[""])
        scales.copy_(tensors["_scale_inv"])

    arguments = randn(9, 256, dtype=torch.bfloat16), torch.arange(27).view(9, 3) % EXPERTS
    weights = randn(9, 3, dtype=torch.float32)
    expected = plain(arguments[0].float(), arguments[1], weights)
    experts.config._experts_implementation = "expertd"
    expertd.transformers.set_client(client)
    try:
        if block == 64:
            with pytest.raises(expertd.Error, match=r"in blocks of \(64, 64\)"):
                experts(*arguments, weights)
        else:
            assert_near(experts(*arguments, weights), expected, 1e-2)
    finally:
        expertd.transformers.set_client(None)
