"""The CPU's integer products on a trained model's activations, which have outliers."""

import platform

import pytest
import torch
import transformers

import expertd

LAYERS = (5, 18, 21)  # One that makes a huge output, and the two that rounding hurts most.
TEXT = (
    "A mixture of experts sends each token to a few of many small networks.\n\n"
    "def route(x): return softmax(x @ w).topk(8)  # 1,024 -> 32. Voilà, c'est tout."
)


@pytest.fixture(scope="module")
def calls(granite):
    """Some layers' experts and their inputs. The first token has the worst outliers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        granite, dtype=torch.bfloat16, experts_implementation="eager"
    )
    seen = []
    for layer in model.model.layers:
        layer.block_sparse_moe.experts.register_forward_hook(lambda *call: seen.append(call))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(granite)(TEXT, return_tensors="pt"))

    x = seen[LAYERS[-1]][1][0][0].abs()
    assert x.max() > 1000 * x.median()
    return [seen[layer][:2] for layer in LAYERS]


def to_int4(matrix):
    """In groups of 128, which give the activations their longest chunks."""
    groups = matrix.detach().float().unflatten(-1, (-1, 128))
    scales = (groups.abs().amax(-1, True) / 7).clamp(min=1e-9).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    nibbles = (codes + 8).byte().flatten(-2)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales[..., 0], (codes * scales).flatten(-2)


def worst_error(calls, flags, kernel):
    """Of any token in INT4 experts, against f32 on the same weights."""
    errors = []
    with expertd.launch(devices="cpu", flags=flags) as client:
        for module, (x, ids, weights) in calls:
            w13, w13_scale, gate_up = to_int4(module.gate_up_proj)
            w2, w2_scale, down = to_int4(module.down_proj)
            experts = client.load_experts(
                w13, w2, format="int4", w13_scale=w13_scale, w2_scale=w2_scale
            )
            out, report = torch.empty(x.shape), expertd.Report()
            client.fused_moe(x, experts, weights.float(), ids, out=out, report=report)
            assert list(report.kernels) == [f"cpu.fused_moe.{kernel}"]
            rounded = {"gate_up_proj": gate_up, "down_proj": down}
            inputs = x.float(), ids, weights.float()
            expected = torch.func.functional_call(module, rounded, inputs)
            errors.append(((out - expected).norm(dim=1) / expected.norm(dim=1)).max().item())
    return max(errors)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it asks for AVX2")
def test_every_token_is_well_within_the_bound(calls):
    assert worst_error(calls, ["--cpu_isa=avx2"], "avx2") < 1e-3


@pytest.mark.slow
def test_on_amx_only_int8_activations_exceed_the_bound(calls, amx_flags):
    assert worst_error(calls, amx_flags, "amx_terms") < 5e-3
    assert worst_error(calls, [*amx_flags, "--activations=int8"], "amx_int8") > 1e-2
