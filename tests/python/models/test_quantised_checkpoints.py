"""Each quantised format, through the daemon, against transformers' block on what it stands for."""

import re
from dataclasses import replace

import fingerprints
import pytest
import torch
from families import EXPERTS, moe_blocks, run_block
from packers import nvfp4
from quantised_checkpoints import FORMATS, ROUTED
from safetensors.torch import load_file, save_file

import expertd

TOLERANCE = 1e-2
W8A8_TOLERANCE = 2e-2


class Fp8Activations(torch.overrides.TorchFunctionMode):
    """Quantises the input of each product but a router's or a gate's, as a W8A8 kernel does."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and len(args[1]) > EXPERTS:
            groups = []
            for group in args[0].bfloat16().float().split(128, dim=-1):
                scale = group.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
                groups.append((group / scale).to(torch.float8_e4m3fn).float() * scale)
            args = (torch.cat(groups, -1), *args[1:])
        return function(*args, **kwargs or {})


def error(out, expected):
    return float((out.float() - expected).norm() / expected.norm())


def check_layers(folder, reference, device="cpu", flags=()):
    """Returns the routed experts' formats."""
    blocks = moe_blocks(reference)
    with expertd.launch(devices=device, model=folder, flags=flags) as client:
        (model,) = client.models()
        assert [layer.layer for layer in model.layers] == list(blocks)
        torch.manual_seed(1)
        for layer in model.layers:
            for tokens in 1, 70:
                x = torch.randn(tokens, layer.hidden).bfloat16()
                out, block = client.moe_layer(x, layer.layer), blocks[layer.layer]
                exact = error(out, run_block(block, x))
                # A GPU's kernel may be W8A8, which has a reference and a tolerance of its own.
                if exact > TOLERANCE and device != "cpu" and layer.experts.format == "fp8":
                    with Fp8Activations():
                        expected = run_block(block, x)
                    assert error(out, expected) <= W8A8_TOLERANCE, (layer.layer, tokens)
                else:
                    assert exact <= TOLERANCE, (layer.layer, tokens)
    return [layer.experts.format for layer in model.layers]


@pytest.mark.parametrize("name", FORMATS)
def test_format(name, device, tmp_path):
    # This one declares W4A8, for which only the conformance cases have a reference.
    flags = ["--activations=exact"] * (name == "mxfp4-beside-fp8")
    first, *_, last = 2 * check_layers(tmp_path, FORMATS[name].save(tmp_path), device, flags)
    assert last in name.split("-") and first == ("plain" if name == "fp8-one-layer" else last)


def test_a_dead_expert_gives_zeros(tmp_path):
    """ModelOpt divides by the matrix's largest weight, which leaves scales of NaN."""

    def dead(matrix):
        tensors, values = nvfp4(matrix)
        tensors["_scale"].view(torch.uint8).fill_(0x7F)
        return tensors | {"_scale_2": torch.tensor(0.0)}, 0 * values

    checkpoint = replace(FORMATS["nvfp4"], exceptions={r"experts\.[0-5]\.": dead})
    check_layers(tmp_path, checkpoint.save(tmp_path))


def test_mixtral_takes_the_usual_names_too(tmp_path):
    reference = FORMATS["int8"].save(tmp_path)
    usual = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    tensors = {
        re.sub(r"\bw[123]\b", lambda match: usual[match[0]], name): tensor.clone()
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    check_layers(tmp_path, reference)


# Rounding a matrix of uniform weights errs by 2.6% in e4m3, and by 1/16 with sixteen levels. Three
# matrices and the slope of the activation make that about 1.9 times as much.
@pytest.mark.parametrize(
    ("name", "quantize", "served", "bound"),
    [
        ("plain-beside-bitsandbytes", "fp8", "fp8", 0.055),
        ("plain-beside-bitsandbytes", "int4", "int4", 0.12),
        ("plain-gptq-v2-ordered-apart", "fp8", "fp8", 0.055),
        ("fp8-stacked", "int4", "int4", 0.12),
        ("nvfp4-compressed", "fp8", "nvfp4", TOLERANCE),
    ],
)
def test_quantising_while_loading(name, quantize, served, bound, tmp_path):
    blocks = moe_blocks(FORMATS[name].save(tmp_path))
    x = torch.randn(200, 160, generator=torch.Generator().manual_seed(1)).bfloat16()
    with expertd.launch(devices="cpu", model=tmp_path, flags=[f"--quantize={quantize}"]) as client:
        (model,) = client.models()
        for layer in model.layers:
            assert layer.experts.format == served
            expected = run_block(blocks[layer.layer], x)
            assert error(client.moe_layer(x, layer.layer), expected) <= bound
    assert model.fingerprint == fingerprint(tmp_path)


def fingerprint(folder):
    with expertd.launch(devices="cpu", model=folder) as client:
        return client.models()[0].fingerprint


def test_fingerprint_is_as_documented(tmp_path):
    FORMATS["int4-channel"].save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")

    matrices = [f"experts.{e}.{part}_proj.weight" for e in range(12) for part in ("gate", "up")]
    matrices += [f"experts.{e}.down_proj.weight" for e in range(12)]
    names = ["gate.weight", *(f"{matrix}_packed" for matrix in matrices)]
    names += [matrix + suffix for matrix in matrices for suffix in ("_scale", "_zero_point")]
    layers = {n: [tensors[f"model.layers.{n}.mlp.{name}"] for name in names] for n in (0, 2)}
    assert fingerprint(tmp_path) == fingerprints.documented(160, 192, 12, 3, layers)[1]


def test_stacking_leaves_the_fingerprint_alone(tmp_path):
    FORMATS["fp8-stacked"].save(tmp_path)
    stacked, tensors = fingerprint(tmp_path), load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        prefix, rest = name.rsplit(".", 1)
        projections, suffix = rest.split("_proj")
        parts = projections.split("_")
        for e, expert in enumerate(tensors.pop(name)):
            for part, tensor in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{prefix}.{e}.{part}_proj.weight{suffix}"] = tensor.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    assert fingerprint(tmp_path) == stacked


def test_a_nan_stops_the_load(tmp_path):
    def spoil(matrix):
        tensors, values = FORMATS["fp8-blocks"].quantise(matrix)
        tensors[""].view(torch.uint8)[5, 9] = 0x7F
        return tensors, values

    replace(FORMATS["fp8-blocks"], quantise=spoil, matrices=ROUTED).save(tmp_path)
    with pytest.raises(expertd.Error, match=r"1\.mlp\.experts\.0\.gate_proj\.weight\[5,9\] is nan"):
        fingerprint(tmp_path)
