"""Each quantised format, through the daemon, against transformers' block on what it stands for."""

import hashlib
import struct
from dataclasses import replace

import pytest
import torch
from families import EXPERTS, moe_blocks, run_block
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


@pytest.mark.parametrize("name", FORMATS)
def test_format(name, device, tmp_path):
    blocks = moe_blocks(FORMATS[name].save(tmp_path))
    with expertd.launch(devices=device, model=tmp_path) as client:
        (model,) = client.models()
        assert [layer.layer for layer in model.layers] == list(blocks)
        formats = [layer.experts.format for layer in model.layers]
        assert formats[-1] in name and (formats[0] == "plain") == (name == "fp8-one-layer")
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


def fingerprint(folder):
    with expertd.launch(devices="cpu", model=folder) as client:
        return client.models()[0].fingerprint


def test_fingerprint_is_as_documented(tmp_path):
    FORMATS["int4-channel"].save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")

    def sample(name):
        data = tensors[name].view(torch.uint8).numpy().tobytes()
        if len(data) <= 1536:
            return data
        return data[:512] + data[len(data) // 2 :][:512] + data[-512:]

    matrices = [f"experts.{e}.{part}_proj.weight" for e in range(12) for part in ("gate", "up")]
    matrices += [f"experts.{e}.down_proj.weight" for e in range(12)]
    names = ["gate.weight", *(f"{matrix}_packed" for matrix in matrices)]
    names += [matrix + suffix for matrix in matrices for suffix in ("_scale", "_zero_point")]
    summary = struct.pack("<13f", 160, 0, 192, 0, 12, 3, 0, 0, 1, 1, 0, 0, 0)
    for layer in 0, 2:
        samples = b"".join(sample(f"model.layers.{layer}.mlp.{name}") for name in names)
        summary += struct.pack("<f", layer) + hashlib.sha256(samples).digest()
    assert fingerprint(tmp_path) == hashlib.sha256(summary).hexdigest()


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
