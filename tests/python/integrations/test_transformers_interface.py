"""experts_implementation="expertd", against transformers' eager experts in f32."""

import copy
import os
import signal
import types

import pytest
import torch
import transformers
from families import CASES, EXPERTS, HIDDEN, Case, make_model, moe_blocks
from quantised_checkpoints import FORMATS
from reference import assert_near, randn
from transformers.integrations import hub_kernels
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

import expertd
import expertd.transformers

X = randn(9, HIDDEN, dtype=torch.bfloat16)
IDS = torch.arange(27).view(9, 3) % EXPERTS
WEIGHTS = randn(9, 3, dtype=torch.bfloat16)
PROMPT = torch.tensor([[5, 6, 7]])


@pytest.fixture(autouse=True)
def daemon(device):
    with expertd.launch(devices=device) as client:
        expertd.transformers.set_client(client)
        yield client
    expertd.transformers.set_client(None)


def experts_of(name, device, dtype=torch.bfloat16):
    model = make_model(CASES[name], dtype).to(device)
    model.set_experts_implementation("expertd")
    return moe_blocks(model)[1].experts


@torch.no_grad()
def check(experts, ids=IDS):
    eager = copy.deepcopy(experts).cpu().float()
    eager.config._experts_implementation = "eager"
    expected = eager(X.float(), ids % EXPERTS, WEIGHTS.float() * (ids < EXPERTS))
    like = experts.down_proj
    out = experts(X.to(like), ids.to(like.device), WEIGHTS.to(like))
    assert (out.dtype, out.device) == (like.dtype, like.device)
    assert_near(out, expected, 1e-2)


@pytest.mark.parametrize(
    "name", ["mixtral", "granite", "gemma-4-text", "gpt-oss", "nemotron-3-nano"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_layouts_activations_and_dtypes(name, dtype, device):
    check(experts_of(name, device, dtype))


def test_lfm2(device):
    settings = {"num_experts": EXPERTS, "num_dense_layers": 1, "moe_intermediate_size": 64}
    case = Case("lfm2_moe", settings | {"layer_types": ["full_attention"] * 3})
    model = make_model(case, runnable=True).to(device)
    model.set_experts_implementation("expertd")
    check(moe_blocks(model)[1].experts)
    assert model(PROMPT.to(device)).logits.isfinite().all()


def test_activations_as_functions_and_as_modules(device):
    experts = experts_of("mixtral", device)
    functional, named = torch.nn.functional, transformers.activations.ACT2FN
    for function in (
        functional.gelu,
        functional.silu,
        torch.nn.GELU(),
        torch.nn.GELU("tanh"),
        named["swish"],
        named["gelu_new"],
    ):
        del experts.act_fn
        experts.act_fn = function
        check(experts)


def test_an_id_past_the_last_expert_skips_its_slot(device):
    check(experts_of("mixtral", device), torch.arange(27).view(9, 3) % (EXPERTS + 2))


def test_weights_are_copied_once_and_again_when_they_change(device, daemon, monkeypatch):
    copies, load = [], daemon.load_experts
    monkeypatch.setattr(daemon, "load_experts", lambda *a, **k: copies.append(1) or load(*a, **k))
    experts = experts_of("mixtral", device)
    check(experts)
    check(experts)
    assert len(copies) == 1
    experts.load_state_dict({key: -2 * value for key, value in experts.state_dict().items()})
    check(experts)
    experts.down_proj = torch.nn.Parameter(experts.down_proj.flip(0))
    check(experts)
    assert len(copies) == 3


@torch.no_grad()
def test_a_cuda_graph_captures_it(device):
    if device == "cpu":
        pytest.skip("only a GPU has graphs")
    experts = experts_of("mixtral", device)
    inputs = X.to(experts.down_proj), IDS.to(device), WEIGHTS.to(experts.down_proj)
    expected = experts(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = experts(*inputs)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("inference", [False, True], ids=["through data", "in inference mode"])
def test_writes_that_torch_does_not_count(inference, device):
    with torch.inference_mode(inference):
        experts = experts_of("gpt-oss", device)
        check(experts)
        for tensor in experts.gate_up_proj, experts.down_proj_bias:
            tensor.data[EXPERTS - 1].mul_(-2)
            check(experts)


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("call_between", [False, True])
def test_the_weights_are_copied_again_after_a_restart(end, call_between, device, tmp_path):
    address, experts = f"unix:{tmp_path}/s", experts_of("mixtral", device)
    with expertd.launch(devices=device, listen=address) as first:
        expertd.transformers.set_client(expertd.connect(address))
        check(experts)
        os.kill(first.pid, end)
    if call_between:
        with pytest.raises(expertd.Error, match="UNAVAILABLE"):
            check(experts)
    with expertd.launch(devices=device, listen=address):
        check(experts)


def test_the_default_daemon_may_come_back_with_another_model(checkpoint, tmp_path, monkeypatch):
    address, experts = f"unix:{tmp_path}/s", experts_of("mixtral", "cpu")
    monkeypatch.setenv("EXPERTD_ADDRESS", address)
    expertd.transformers.set_client(None)
    for model in checkpoint, None:
        with expertd.launch(devices="cpu", model=model, listen=address):
            check(experts)


def test_it_is_picked_at_load_and_finds_the_default_daemon(daemon, tmp_path, monkeypatch):
    stock = make_model(CASES["olmoe"], torch.float32, runnable=True)
    stock.save_pretrained(tmp_path)
    expertd.transformers.set_client(None)
    monkeypatch.setenv("EXPERTD_ADDRESS", daemon.address)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path, experts_implementation="expertd")
    prompt, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 4, "min_new_tokens": 4}
    assert model.generate(prompt, **options).tolist() == stock.generate(prompt, **options).tolist()
    daemon.close()
    with pytest.raises(expertd.Error):
        model(prompt)


def test_refusals(device):
    experts = experts_of("mixtral", device)
    with pytest.raises(expertd.Error, match="cannot be trained"):
        experts.train()(X, IDS, WEIGHTS)
    experts.eval().act_fn = torch.nn.Tanh()
    with pytest.raises(expertd.Error, match="MixtralExperts applies Tanh"):
        experts(X, IDS, WEIGHTS)
    experts.__class__ = type("Clamped", (type(experts),), {"_apply_gate": lambda self, x: x})
    with pytest.raises(expertd.Error, match="Clamped has a gate of its own"):
        experts(X, IDS, WEIGHTS)


def test_quantised_tensors_that_it_would_misread(device):
    class Packed(torch.Tensor):
        pass

    experts = experts_of("mixtral", device)
    plain = experts.down_proj.detach()
    for weight, kind in (plain.to(torch.int8), "torch.int8"), (plain.as_subclass(Packed), "Packed"):
        experts.down_proj = torch.nn.Parameter(weight, requires_grad=False)
        with pytest.raises(expertd.Error, match=f"MixtralExperts.down_proj is {kind}"):
            experts(X, IDS, WEIGHTS)


def test_mxfp4_is_refused_unless_it_is_dequantised(daemon, tmp_path, monkeypatch):
    exact = FORMATS["mxfp4"].save(tmp_path, runnable=True)

    def load(**options):
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, experts_implementation="expertd", **options
        )

    with monkeypatch.context() as as_on_a_gpu:
        as_on_a_gpu.setattr(Mxfp4HfQuantizer, "validate_environment", lambda *_, **__: None)
        as_on_a_gpu.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        as_on_a_gpu.setattr(hub_kernels, "get_kernel", lambda *_, **__: None)
        with pytest.raises(expertd.Error, match=r"Mxfp4GptOssExperts.*dequantize=True"):
            load()

    model = load(quantization_config=transformers.Mxfp4Config(dequantize=True)).float()
    assert_near(model(PROMPT).logits.detach(), exact(PROMPT).logits.detach(), 2e-2)
    daemon.close()
    with pytest.raises(expertd.Error, match="closed"):
        model(PROMPT)


@pytest.mark.parametrize("name", ["llama-4-text", "llama-4"])
def test_a_family_without_the_interface_is_refused(name):
    model = make_model(CASES[name])
    by_config = {"text_config" if CASES[name].vision else "": "expertd"}
    for request in "expertd", by_config:
        with pytest.raises(expertd.Error, match="cannot serve Llama4TextExperts"):
            model.set_experts_implementation(request)
    with pytest.raises(expertd.Error, match="cannot serve Llama4TextExperts"):
        type(model)._from_config(model.config, experts_implementation="expertd")


def test_a_bypass_that_comes_after_loading_is_refused():
    model = make_model(CASES["gpt-oss"], runnable=True)
    model.set_experts_implementation("expertd")
    model = copy.deepcopy(model)
    block = moe_blocks(model)[1]
    block.forward = types.MethodType(lambda self, x: (x, None), block)  # As a Hub kernel is set.
    with pytest.raises(expertd.Error, match="cannot serve GptOssMLP, which ran without"):
        model(PROMPT)
    block.experts = Mxfp4GptOssExperts(model.config)
    with pytest.raises(expertd.Error, match="cannot serve Mxfp4GptOssExperts"):
        model(PROMPT)
    model.set_experts_implementation("eager")
    assert model(PROMPT).logits.isfinite().all()


def test_a_model_that_transformers_does_not_switch_is_refused(monkeypatch):
    model = make_model(CASES["mixtral"])
    monkeypatch.setattr(type(model), "_can_set_experts_implementation", lambda self: False)
    with pytest.raises(expertd.Error, match="which transformers does not switch"):
        model.set_experts_implementation("expertd")


@pytest.mark.parametrize("name", [name for name in CASES if "llama" not in name])
@torch.no_grad()
def test_every_block_of_a_family_is_served(name, daemon, monkeypatch):
    calls, run = [], daemon.fused_moe
    monkeypatch.setattr(daemon, "fused_moe", lambda *a, **k: calls.append(1) or run(*a, **k))
    model = make_model(CASES[name], runnable=True)
    model.set_experts_implementation("expertd")
    model(PROMPT)
    assert len(calls) == len(moe_blocks(model))


@torch.no_grad()
def test_a_compiled_model():
    model = make_model(CASES["mixtral"], runnable=True)
    model.set_experts_implementation("expertd")
    compiled = torch.compile(model, backend="eager")
    assert torch.equal(compiled(PROMPT).logits, model(PROMPT).logits)
