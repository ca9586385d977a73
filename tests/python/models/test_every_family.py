"""Walks transformers' MoE models. Those of `families.CASES` have tests of their own."""

import contextlib
import copy
import json
import shutil

import pytest
import torch
from families import (
    CASES,
    COMMON,
    HIDDEN,
    make_model,
    moe_blocks,
    run_block,
    save_as_in_memory,
    save_as_published,
)
from reference import assert_near
from safetensors.torch import load_file, save_file
from transformers_models import MORE_CASES, NOT_DECODER_ONLY, NOT_SERVED, folder_of, moe_models

import expertd
from expertd import _programs
from expertd.integrations._safetensors import is_of_routed_experts
from expertd.transformers import from_pretrained

TOLERANCE = 1e-2
TOKENS = torch.randint(3, 32, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@pytest.fixture(scope="module")
def daemon(root, device):
    with expertd.launch(devices=device, flags=[f"--model_root={root}"]) as client:
        yield client


@pytest.fixture(scope="module")
def exact_daemon(root):
    """It rounds nothing to bf16, so no token goes to another expert than in the stock model."""
    with expertd.launch(devices="cpu", flags=[f"--model_root={root}", "--dtype=f32"]) as client:
        yield client


@contextlib.contextmanager
def loaded(daemon, folder):
    model = daemon.load_model(folder.name)
    try:
        yield model
    finally:
        daemon.unload_model(folder.name)


def test_each_model_is_served_or_has_a_reason():
    served = {folder_of(case) for case in (CASES | MORE_CASES).values()}
    assert moe_models() == served | NOT_SERVED.keys() | NOT_DECODER_ONLY.keys()
    assert len(served) >= 0.9 * len(served | NOT_SERVED.keys())


@pytest.mark.parametrize("model_type", [*NOT_SERVED, *NOT_DECODER_ONLY])
def test_the_others_are_refused_by_name(model_type, root, daemon):
    folder = root / model_type
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(expertd.Error, match=rf'"{model_type}", but .* experts_implementation'):
        daemon.load_model(model_type)


@torch.no_grad()
def check_experts(daemon, ref, block, x, top_k):
    """For a router that stays in the frontend."""
    experts = copy.deepcopy(block.experts).float()
    weights, ids = torch.rand(len(x), len(experts.down_proj)).topk(top_k)
    assert_near(daemon.fused_moe(x, ref, weights, ids), experts(x.float(), ids, weights), TOLERANCE)
    with pytest.raises(expertd.Error, match="router stays in the frontend"):
        daemon.moe_layer(x, ref)


def check_layers(daemon, served, case, blocks):
    assert tuple(layer.layer for layer in served.layers) == case.layers == tuple(blocks)
    assert served.layers[-1].routing == case.routing
    torch.manual_seed(1)
    for layer in served.layers:
        ref, block = expertd.LayerRef(layer.layer, served.fingerprint), blocks[layer.layer]
        inputs = {"x": torch.randn(40, HIDDEN).bfloat16()}
        if layer.routing == "frontend":
            check_experts(daemon, ref, block, inputs["x"], layer.top_k)
            continue
        if layer.routing == "token_ids":
            inputs["input_ids"] = torch.randint(COMMON["vocab_size"], (40,))
        assert_near(daemon.moe_layer(layer=ref, **inputs), run_block(block, **inputs), TOLERANCE)


@torch.no_grad()
def logits_of(model):
    return model(TOKENS).logits.float()


def check_frontend(daemon, folder, stock):
    exact = logits_of(copy.deepcopy(stock).float())
    separable = all(hasattr(block, "experts") for block in moe_blocks(stock).values())
    for whole in (True, False) if separable else (True,):
        options = {"whole_layers": whole, "dtype": torch.float32, "output_loading_info": True}
        model, info = from_pretrained(folder, daemon, **options)
        assert not any(info.values()), info
        assert not [key for key in model.state_dict() if is_of_routed_experts(key)]
        assert_near(logits_of(model), exact, 1e-4)
        if whole:
            assert model.generate(TOKENS[:, :4], max_new_tokens=2, min_new_tokens=2).shape == (2, 6)


def check_what_frontends_skip(folder, served):
    """They skip the routed experts' tensors, and must skip no other."""
    tensors = {
        name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()
    }
    skipped = sum(tensor.numel() for name, tensor in tensors.items() if is_of_routed_experts(name))
    held = [layer.experts for layer in served.layers]
    unread = json.loads((folder / "config.json").read_text()).get("zero_expert_num", 0)
    assert skipped == sum((3 * e.experts + 2 * unread) * e.hidden * e.intermediate for e in held)

    rest = folder.with_name(f"{folder.name}-without-experts")
    rest.mkdir()
    shutil.copy(folder / "config.json", rest)
    kept = {name: tensor for name, tensor in tensors.items() if not is_of_routed_experts(name)}
    save_file(kept, rest / "model.safetensors")
    described = _programs.describe(rest, "--routers_only")
    assert described["router_fingerprint"] == served.router_fingerprint


@pytest.mark.parametrize("name", MORE_CASES)
def test_family(name, root, daemon, exact_daemon, device):
    case = MORE_CASES[name]
    stock = make_model(case, runnable=True)
    published = save_as_published(stock, case, root / f"{name}-{device[:3]}")
    for folder in save_as_in_memory(stock, root / f"{published.name}-stacked"), published:
        with loaded(daemon, folder) as served:
            check_layers(daemon, served, case, moe_blocks(stock))
    check_what_frontends_skip(published, served)
    with loaded(exact_daemon, published):
        check_frontend(exact_daemon, published, stock)
