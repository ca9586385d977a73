"""Each family's layers, through the daemon, against transformers' own block in f32."""

import math

import pytest
import torch
import transformers
from families import (
    CASES,
    GRANITE,
    Case,
    layer_inputs,
    make_model,
    moe_blocks,
    run_block,
    save_as_in_memory,
    save_as_published,
)
from reference import assert_near

import expertd

TOLERANCE = 1e-2
QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 1,
}


@pytest.fixture
def check(request, capsys):
    """Compares blocks with the daemon's layers of the same numbers, and prints the worst error."""
    errors = []

    def compare(client, blocks, dtype=torch.bfloat16, batches=(1, 70)):
        (model,) = client.models()
        torch.manual_seed(1)
        for layer, block in blocks.items():
            x, router_input = torch.randn(2, sum(batches), model.layers[0].hidden).to(dtype)
            inputs = {"x": x}
            if model.family.startswith("gemma4"):
                inputs["router_input"] = router_input
            expected = run_block(block, **inputs)
            for rows in torch.arange(len(x)).split(batches):
                batch = {name: tensor[rows] for name, tensor in inputs.items()}
                out = client.moe_layer(layer=layer, **batch)
                errors.append((out.float() - expected[rows]).norm() / expected[rows].norm())
                assert errors[-1] <= TOLERANCE, f"layer {layer}, {len(rows)} tokens"

    yield compare
    if errors:
        with capsys.disabled():
            print(f" {request.node.name}: relative error {max(errors):.1e}")


@pytest.mark.parametrize("name", CASES)
def test_family(name, device, check, tmp_path):
    case = CASES[name]
    model = make_model(case)
    published = save_as_published(model, case, tmp_path / "published")
    with expertd.launch(devices=device, model=published) as client:
        (loaded,) = client.models()
        assert loaded.family == case.published.get("model_type", case.model_type)
        assert tuple(layer.layer for layer in loaded.layers) == case.layers
        check(client, moe_blocks(model))

    stacked = save_as_in_memory(model, tmp_path / "stacked")
    with expertd.launch(devices=device, model=stacked) as client:
        assert client.models()[0].fingerprint == loaded.fingerprint
        check(client, moe_blocks(model))


TEXT_CASES = [name for name, case in CASES.items() if not case.vision]


def last_block(model):
    return max(moe_blocks(model).items())


def router_matrix(block):
    (matrix,) = (
        tensor
        for name, tensor in block.state_dict().items()
        if name in ("gate.weight", "router.weight", "router.proj.weight")
    )
    return matrix


def assert_same_rows(out, expected):
    """The rows that are not finite are the same ones, and the rest are near."""
    finite = expected.isfinite().all(-1)
    assert out.isfinite().all(-1).tolist() == finite.tolist()
    assert not out[~finite].isfinite().any()
    assert_near(out[finite], expected[finite], TOLERANCE)


@pytest.mark.parametrize("name", TEXT_CASES)
def test_logits_near_minus_fifty(name, device, tmp_path):
    """Sigmoid scores then sum to less than the 1e-20 that some blocks add to their sum."""
    model = make_model(CASES[name])
    layer, block = last_block(model)
    router_matrix(block)[:, 0] = -50
    inputs = layer_inputs(name, 9)
    for tensor in inputs.values():
        tensor[:, 0] = 1
    model.save_pretrained(tmp_path)
    with expertd.launch(devices=device, model=tmp_path) as client:
        assert_near(client.moe_layer(layer=layer, **inputs), run_block(block, **inputs), TOLERANCE)


@pytest.mark.parametrize("name", TEXT_CASES)
def test_router_inputs_that_are_not_finite(name, device, tmp_path):
    model = make_model(CASES[name])
    layer, block = last_block(model)
    model.save_pretrained(tmp_path)
    inputs = layer_inputs(name, 9)
    x, routed = inputs["x"].clone(), inputs.get("router_input", inputs["x"])
    routed[[1, 4, 6], [5, 0, 9]] = torch.tensor([math.nan, math.inf, -math.inf], dtype=x.dtype)
    with expertd.launch(devices=device, model=tmp_path) as client:
        assert_same_rows(client.moe_layer(layer=layer, **inputs), run_block(block, **inputs))
        out, weights, _ = client.moe_layer(x, layer, router_input=routed, return_routing=True)
        assert out[1].isnan().all() and weights[1].isnan().all()


@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3", "llama-4-text"])
def test_one_nan_logit_spoils_its_token(name, device, tmp_path):
    model = make_model(CASES[name])
    layer, block = last_block(model)
    router_matrix(block)[7, 0] = math.nan
    model.save_pretrained(tmp_path)
    inputs = layer_inputs(name, 3)
    assert run_block(block, **inputs).isnan().all()
    with expertd.launch(devices=device, model=tmp_path) as client:
        assert client.moe_layer(layer=layer, **inputs).isnan().all()


def test_a_nan_router_input_reaches_the_sum_of_shards(tmp_path):
    model = make_model(CASES["gemma-4-text"])
    layer, block = last_block(model)
    model.save_pretrained(tmp_path)
    inputs = layer_inputs("gemma-4-text", 9)
    inputs["router_input"][3, 5] = math.nan
    with (
        expertd.launch(devices="cpu", model=tmp_path, flags=["--shard=0/2"]) as first,
        expertd.launch(devices="cpu", model=tmp_path, flags=["--shard=1/2"]) as second,
        expertd.connect([first.addresses[-1], second.addresses[-1]]) as client,
    ):
        assert_same_rows(client.moe_layer(layer=layer, **inputs), run_block(block, **inputs))


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek-v3"])
@pytest.mark.parametrize(
    ("stored", "served"), [(torch.float16, torch.float16), (torch.float32, torch.bfloat16)], ids=str
)
def test_other_stored_dtypes(name, stored, served, device, check, tmp_path):
    model = make_model(CASES[name], stored)
    model.save_pretrained(tmp_path)
    with expertd.launch(devices=device, model=tmp_path) as client:
        check(client, moe_blocks(model), served)


def test_published_granite(device, check, granite):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        granite, dtype=torch.bfloat16, experts_implementation="eager"
    )
    blocks = moe_blocks(model)
    with expertd.launch(devices=device, model=granite) as client:
        assert [(m.name, len(m.layers)) for m in client.models()] == [(GRANITE, 24)]
        check(client, {layer: blocks[layer] for layer in (0, 23)})


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), "cuda:0"], indirect=True
)
def test_qwen3_30b_shape(device, check, tmp_path):
    model = make_model(Case("qwen3_moe", QWEN3_30B))
    model.save_pretrained(tmp_path)
    with expertd.launch(devices=device, model=tmp_path) as client:
        for shard in tmp_path.glob("*.safetensors"):
            shard.unlink()  # pytest keeps its folders, and this is over a gigabyte.
        check(client, moe_blocks(model), batches=(1, 16, 128, 1024))
