"""expertd.transformers.from_pretrained, against the stock model in f32."""

import copy
import json
import os
import pickle
import shutil
import signal
import time

import mps
import pytest
import torch
import transformers
from families import CASES, GRANITE, LARGE, make_model, moe_blocks, save_as_published
from sharing import Engine, Job, check_sharing, distance

import expertd
from expertd.integrations import _steps
from expertd.transformers import from_pretrained

TOKENS = torch.tensor(Job.random().texts)


@torch.no_grad()
def logits_of(model):
    return model(TOKENS.to(model.device)).logits.cpu().float()


def typical_distance(logits, exact):
    """The median over tokens, which ignores the few that rounding sends to another expert."""
    return ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median()


@pytest.fixture(scope="module")
def stock():
    return make_model(CASES["qwen1.5"], runnable=True)


@pytest.fixture(scope="module")
def exact(stock):
    return logits_of(copy.deepcopy(stock).float())


@pytest.fixture(scope="module")
def folder(stock, tmp_path_factory):
    return save_as_published(stock, CASES["qwen1.5"], tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def daemon(folder):
    with expertd.launch(devices="cpu", model=folder, listen=["127.0.0.1:0"]) as client:
        yield client


@pytest.fixture
def model(folder, daemon):
    return from_pretrained(folder, daemon, dtype=torch.float32)


@pytest.mark.parametrize("whole_layers", [True, False])
def test_cached_layers(whole_layers, folder, exact, mock_modules):
    with expertd.launch(devices="cpu,mock:0", model=folder, flags=[mock_modules]) as client:
        assert all(layer.stream_device == "mock:0" for layer in client.models()[0].layers)
        model = from_pretrained(folder, client, whole_layers=whole_layers, dtype=torch.float32)
        assert typical_distance(logits_of(model), exact) <= 1e-2


@pytest.mark.parametrize("name", CASES)
def test_family(name, device, tmp_path):
    stock = make_model(CASES[name], runnable=True)
    save_as_published(stock, CASES[name], tmp_path)
    exact = logits_of(copy.deepcopy(stock).float())
    rounded = distance(logits_of(stock.to(device)), exact)
    with expertd.launch(devices=device, model=tmp_path) as client:
        for whole in (True, False):
            model, info = from_pretrained(
                tmp_path, client, whole_layers=whole, device_map=device, output_loading_info=True
            )
            assert type(model) is type(stock)
            assert not any(info.values()), info
            assert not [key for key in model.state_dict() if ".experts." in key]
            assert distance(logits_of(model), exact) <= 1.5 * rounded
            prompts = TOKENS[:2, :5].to(device)
            assert model.generate(prompts, max_new_tokens=2, min_new_tokens=2).shape == (2, 7)
            assert typical_distance(logits_of(model.float()), exact) <= 1e-2


@pytest.mark.parametrize("name", ["qwen3.5", "llama-4"])
def test_the_text_model_of_a_multimodal_checkpoint(name, tmp_path):
    save_as_published(make_model(CASES[name], runnable=True), CASES[name], tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        model = from_pretrained(tmp_path, client, model_class=type(stock), dtype=torch.float32)
        assert typical_distance(logits_of(model), logits_of(stock)) <= 1e-2


def test_whole_layers_leave_no_router_or_shared_expert(stock, model):
    absent = {f"model.layers.1.mlp.{key}" for key in moe_blocks(stock)[1].state_dict()}
    assert model.state_dict().keys() == stock.state_dict().keys() - absent


def test_generate_picks_the_stock_tokens(stock, model):
    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    expected = copy.deepcopy(stock).float().generate(TOKENS[:2, :6], **options)
    assert model.generate(TOKENS[:2, :6], **options).tolist() == expected.tolist()


@pytest.mark.parametrize("served", ["bf16", "f16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_any_dtype_on_either_side(dtype, served, folder, exact):
    with expertd.launch(devices="cpu", model=folder, flags=[f"--dtype={served}"]) as client:
        model = from_pretrained(folder, client, dtype=dtype)
        assert model(TOKENS).logits.dtype == dtype
        assert typical_distance(logits_of(model), exact) <= 1e-2


@pytest.mark.parametrize(("here", "there"), [("cuda:0", "cpu"), ("cpu", "cuda:0")])
def test_the_experts_on_another_device(here, there, cuda, folder, exact):
    with expertd.launch(devices=there, model=folder) as client:
        model = from_pretrained(folder, client, dtype=torch.float32, device_map=here)
        assert typical_distance(logits_of(model), exact) <= 1e-2


def test_the_default_client_over_tcp(folder, daemon, model, monkeypatch):
    monkeypatch.setenv("EXPERTD_ADDRESS", daemon.addresses[1])
    assert torch.equal(logits_of(from_pretrained(folder, dtype=torch.float32)), logits_of(model))


def test_a_hub_name_is_found_in_the_cache(folder, daemon, model, tmp_path):
    revision = "0" * 40
    shutil.copytree(folder, tmp_path / f"models--org--tiny/snapshots/{revision}/text")
    options = {"cache_dir": tmp_path, "revision": revision, "subfolder": "text"}
    named = from_pretrained("org/tiny", daemon, local_files_only=True, dtype="float32", **options)
    assert torch.equal(logits_of(named), logits_of(model))


def test_a_model_without_a_head(folder, daemon, model):
    options = {"model_class": transformers.Qwen2MoeModel, "output_loading_info": True}
    body, info = from_pretrained(folder, daemon, dtype=torch.float32, **options)
    assert info["unexpected_keys"] == {"lm_head.weight"}
    assert torch.equal(body(TOKENS)[0], model.model(TOKENS)[0])


def test_router_logits(stock, folder, daemon, model):
    expected = copy.deepcopy(stock).float()(TOKENS, output_router_logits=True)
    routed = from_pretrained(folder, daemon, dtype=torch.float32, whole_layers=False)
    configured = from_pretrained(folder, daemon, dtype=torch.float32, output_router_logits=True)
    for out in routed(TOKENS, output_router_logits=True), configured(TOKENS):
        torch.testing.assert_close(out.router_logits, expected.router_logits)
        torch.testing.assert_close(out.aux_loss, expected.aux_loss)
    for part in model, model.model:
        with pytest.raises(expertd.Error, match=r"output_router_logits .* whole_layers=False"):
            part(TOKENS, output_router_logits=True)


def test_it_compiles_as_one_graph(model):
    with torch.no_grad():
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(TOKENS).logits, logits_of(model))


@pytest.mark.parametrize("compiled", [False, True])
def test_no_token_leaves_unchecked(model, daemon, compiled, monkeypatch):
    def fail():
        raise expertd.Error("UNAVAILABLE", "a call has failed")

    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    monkeypatch.setattr(daemon, "check", fail)
    for run in forward, model.model, lambda tokens: model.generate(tokens, max_new_tokens=1):
        with torch.no_grad(), pytest.raises(expertd.Error, match="a call has failed"):
            run(TOKENS)
        assert not _steps.within()


def test_an_interrupt_ends_the_step(model):
    def interrupt(*_):
        assert _steps.within()
        raise KeyboardInterrupt

    block = model.model.layers[1].mlp
    with block.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(TOKENS)
    assert not _steps.within()


@pytest.fixture
def on_gpu(request, cuda, folder):
    """A daemon, and a model on it."""
    launch = getattr(request, "param", "auto")
    with expertd.launch(devices=cuda, model=folder, timeout=20, launch=launch) as client:
        yield client, from_pretrained(folder, client, device_map=cuda)


@torch.no_grad()
def test_only_a_whole_models_layers_leave_the_host_free(on_gpu):
    _, model = on_gpu
    block, idle = model.model.layers[1].mlp, []
    expected = logits_of(model)
    block.register_forward_pre_hook(lambda *_: torch.cuda._sleep(500_000_000))
    block.register_forward_hook(lambda *_: idle.append(began.query()))
    block.register_forward_pre_hook(lambda *_: began.record())
    began = torch.cuda.Event()
    assert torch.equal(logits_of(model), expected)
    block(torch.zeros(1, 1, model.config.hidden_size, dtype=model.dtype, device=model.device))
    assert idle == [False, True]


@torch.no_grad()
def test_a_layer_in_a_cuda_graph(on_gpu):
    client, model = on_gpu
    block, graph = model.model.layers[1].mlp, torch.cuda.CUDAGraph()
    x = torch.zeros(1, 3, model.config.hidden_size, dtype=model.dtype, device=model.device)
    with torch.cuda.graph(graph):
        y = block(x)
    x.normal_()
    graph.replay()
    assert y.any() and torch.equal(y, block(x))
    client.check()


@pytest.mark.skipif(mps.active(), reason="under MPS this could harm other processes")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("on_gpu", ["mapped"], indirect=True)
@torch.no_grad()
def test_mapped_layers_outlive_the_daemon(on_gpu, compiled):
    client, model = on_gpu
    forward = torch.compile(model, mode="reduce-overhead", fullgraph=True) if compiled else model
    tokens = TOKENS.to(model.device)
    for _ in range(4):
        expected = forward(tokens, use_cache=False).logits.clone()
    assert typical_distance(expected.cpu().float(), logits_of(model)) <= 2e-2
    os.kill(client.pid, signal.SIGKILL)
    time.sleep(1)
    assert torch.equal(forward(tokens, use_cache=False).logits, expected)


@pytest.mark.skipif(mps.active(), reason="under MPS this could harm other processes")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("on_gpu", ["served"], indirect=True)
@torch.no_grad()
def test_a_dead_daemon_gives_no_logits(on_gpu, compiled):
    client, model = on_gpu
    tokens, expected = TOKENS.to(model.device), logits_of(model)
    forward = torch.compile(model, mode="reduce-overhead", fullgraph=True) if compiled else model
    for _ in range(4):
        logits = forward(tokens, use_cache=False).logits
        assert typical_distance(logits.cpu().float(), expected) <= 2e-2
    os.kill(client.pid, signal.SIGKILL)
    # Only a replay gets as far as the check once the daemon is known to have gone.
    time.sleep(1)
    cause = "capture it again" if compiled else "no answer"
    with pytest.raises(expertd.Error, match=cause):
        forward(tokens, use_cache=False)


def test_a_copy_shares_the_experts(folder, daemon, model):
    twin = copy.deepcopy(from_pretrained(folder, daemon, dtype=torch.float32))
    assert torch.equal(logits_of(twin), logits_of(model))


def test_it_cannot_be_saved_or_trained(model, tmp_path):
    for part in model, model.model:
        with pytest.raises(expertd.Error, match="cannot be saved"):
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(RuntimeError, match=r"backward through expertd\.moe_layer"):
        model(TOKENS, labels=TOKENS).loss.backward()


def test_a_fine_tune_is_refused(stock, daemon, tmp_path):
    tuned = copy.deepcopy(stock)
    moe_blocks(tuned)[1].experts.down_proj.data[7] *= 1.5
    tuned.save_pretrained(tmp_path)
    with pytest.raises(expertd.Error, match=rf"serves qwen.*, not {tmp_path} .* weights differ"):
        from_pretrained(tmp_path, daemon)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_experts_per_tok": 2}, "was overridden"),
        ({"norm_topk_prob": True}, "was overridden"),
        ({"hidden_act": "gelu"}, "was overridden"),
        ({"moe_intermediate_size": 32}, r"cannot serve .*qwen.* shape"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config cannot be used"),
        ({"tp_plan": "auto"}, "tp_plan cannot be used"),
        ({"variant": "fp16"}, "variant cannot be used"),
        ({"experts_implementation": "eager"}, "experts_implementation cannot be used"),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else "",
)
def test_keywords_that_the_daemon_would_not_follow(keywords, message, folder, daemon):
    with pytest.raises(expertd.Error, match=message):
        from_pretrained(folder, daemon, **keywords)


def test_other_refusals(folder, daemon, tmp_path):
    with pytest.raises(TypeError, match=r"of type str, not expertd\.Client"):
        from_pretrained(folder, daemon.address)
    with pytest.raises(TypeError, match="not a concrete class"):
        from_pretrained(folder, daemon, model_class=transformers.AutoModel)
    with pytest.raises(expertd.Error, match=r"has no config\.json"):
        from_pretrained(tmp_path, daemon)
    with expertd.launch(devices="cpu") as empty, pytest.raises(expertd.Error, match="has no model"):
        from_pretrained(folder, empty)

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["Mine"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(expertd.Error, match=r"Mine.* pass model_class"):
        from_pretrained(tmp_path, daemon)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(expertd.Error, match="PEFT adapter"):
        from_pretrained(tmp_path, daemon)


def test_a_closed_client_raises(folder, daemon):
    with expertd.connect(daemon.address) as client:
        model = from_pretrained(folder, client)
    with pytest.raises(expertd.Error, match="closed"):
        model(TOKENS)


def test_two_frontends_share_one_copy(device, tmp_path, capsys):
    # Stacked as in memory, so that the stock frontend holds them only once.
    make_model(LARGE, runnable=True).save_pretrained(tmp_path, save_original_format=False)
    engine = Engine("transformers")
    report, _ = check_sharing(engine, tmp_path, Job.random(), device, device_map=device)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders.
    with capsys.disabled():
        print(report)


@pytest.mark.slow
def test_two_frontends_share_granite(device, granite, capsys):
    engine, job = Engine("transformers"), Job.of_text(granite)
    report, generated = check_sharing(engine, granite, job, device, name=GRANITE, device_map=device)
    texts = transformers.AutoTokenizer.from_pretrained(granite).batch_decode(generated)
    with capsys.disabled():
        print(report, texts)
    assert all("Paris" in text for text in texts)
