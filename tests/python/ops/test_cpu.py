"""What the CPU device adds to the others: f32 experts, and its choice of instruction set."""

import re
from pathlib import Path

import pytest
import reference
import torch
from reference import HIDDEN, assert_near, randn

import expertd


def run_experts(client: expertd.Client, dtype: torch.dtype, tolerance: float) -> str:
    """Checks one call on new experts, and returns the instruction set that it ran on."""
    w13, w2 = reference.weights(dtype)
    experts, x = client.load_experts(w13, w2), randn(5, HIDDEN, dtype=dtype)
    assert getattr(torch, experts.info.dtype) == dtype
    weights, ids = reference.topk_softmax(randn(5, 8), 2)
    report = expertd.Report()
    y = client.fused_moe(x, experts, weights.float(), ids, report=report)
    assert_near(y, reference.fused_moe(x, w13, w2, weights, ids), tolerance)
    return report.kernels[0].removeprefix("cpu.fused_moe.")


def test_f32_experts(client: expertd.Client) -> None:
    run_experts(client, torch.float32, 1e-5)


def test_a_model_served_in_f32(checkpoint: Path) -> None:
    with expertd.launch(devices="cpu", model=checkpoint, flags=["--dtype=f32"]) as client:
        x = randn(5, HIDDEN)
        assert_near(client.moe_layer(x, layer=0), reference.moe_layer(x)[0], 1e-5)


def test_each_layer_gets_the_best_instruction_set_for_its_dtype(tmp_path: Path) -> None:
    if not {"avx512_bf16", "avx512vbmi"} <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip("no AVX-512 BF16")
    log = tmp_path / "log"
    with expertd.launch(devices="cpu", flags=["--cpu_isa=avx512_bf16"], log_file=log) as client:
        for _ in range(2):
            assert run_experts(client, torch.bfloat16, 1e-2) == "avx512_bf16"
            assert run_experts(client, torch.float16, 1e-2) == "avx512"
    skipped = re.findall(r"passing over cpu\.fused_moe\.(\w+: [\w ,]+)", log.read_text())
    assert skipped == [
        "amx_terms: the instruction set is capped at avx512_bf16",
        "amx: the instruction set is capped at avx512_bf16",
        "avx512_bf16: it takes no f16 activations",
        "avx512_vnni: it takes no plain weights",
    ]


def test_no_instruction_set_fails_its_self_test(client: expertd.Client) -> None:
    (device,) = client.devices()
    assert "thread" in device.description and "self-test" not in device.description
