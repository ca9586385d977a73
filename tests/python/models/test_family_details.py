"""What the walk over transformers' models misses: published layouts that transformers does not
save, Kimi-K3, which it lacks, routing by token id, and the layers of multi-token prediction."""

import contextlib
import dataclasses
import json
import re

import pytest
import torch
from families import (
    CASES,
    COMMON,
    EXPERTS,
    HIDDEN,
    make_model,
    moe_blocks,
    run_block,
    save_as_published,
)
from reference import assert_near
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers_models import MORE_CASES

import expertd

TOLERANCE = 1e-2
X = torch.randn(40, HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16()
IDS = torch.randint(COMMON["vocab_size"], (40,), generator=torch.Generator().manual_seed(1))


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, folder / "model.safetensors")
    return folder


def saved(name, folder, **settings):
    """A case's blocks, and the config and tensors that it is published with."""
    case = (CASES | MORE_CASES)[name]
    case = dataclasses.replace(case, settings=case.settings | settings)
    model = make_model(case)
    save_as_published(model, case, folder / "saved")
    files = (folder / "saved").glob("*.safetensors")
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    return moe_blocks(model), json.loads((folder / "saved/config.json").read_text()), tensors


@contextlib.contextmanager
def shards(folder):
    with (
        expertd.launch(devices="cpu", model=folder, flags=["--shard=0/2"]) as first,
        expertd.launch(devices="cpu", model=folder, flags=["--shard=1/2"]) as second,
        expertd.connect([first.addresses[-1], second.addresses[-1]]) as client,
    ):
        yield client


def refusal(folder):
    with pytest.raises(expertd.Error) as raised:
        expertd.launch(devices="cpu", model=folder).close()
    return raised.value.message


KIMI_K3 = {
    "model_type": "kimi_linear",
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "num_experts": EXPERTS,
    "num_experts_per_token": 3,
    "top_k": 50,  # Of sampling.
    "num_shared_experts": 2,
    "moe_intermediate_size": 48,
    "routed_expert_hidden_size": 64,
    "latent_moe_use_norm": True,
    "rms_norm_eps": 0.5,
    "hidden_act": "situ",
    "activation_situ_beta": 0.75,
    "activation_situ_linear_beta": 1.5,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 1.5,
    "topk_method": "noaux_tc",
    "use_grouped_topk": True,
    "num_expert_group": 1,
    "topk_group": 1,
}


def kimi_k3_weights():
    shapes = {
        "gate.weight": (EXPERTS, HIDDEN),
        "routed_expert_down_proj.weight": (64, HIDDEN),
        "routed_expert_up_proj.weight": (HIDDEN, 64),
        **{f"shared_experts.{m}_proj.weight": (96, HIDDEN) for m in ("gate", "up")},
        "shared_experts.down_proj.weight": (HIDDEN, 96),
        **{f"experts.{e}.{m}.weight": (48, 64) for e in range(EXPERTS) for m in ("w1", "w3")},
        **{f"experts.{e}.w2.weight": (64, 48) for e in range(EXPERTS)},
    }
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) * 1.5 / shape[1] ** 0.5 for name, shape in shapes.items()}
    weights["routed_expert_norm.weight"] = torch.rand(64) * 3
    weights = {name: tensor.bfloat16() for name, tensor in weights.items()}
    return weights | {"gate.e_score_correction_bias": torch.randn(EXPERTS) * 0.3}


def kimi_k3_layer(config, weights, x):
    """The arithmetic of vLLM's KimiMoE, in f64."""

    def linear(name, values):
        return values @ weights[f"{name}.weight"].double().T

    def mlp(module, names, values):
        gate, up = (linear(f"{module}.{name}", values) for name in names[:2])
        beta, linear_beta = config["activation_situ_beta"], config["activation_situ_linear_beta"]
        if linear_beta is not None:
            up = linear_beta * (up / linear_beta).tanh()
        return linear(f"{module}.{names[2]}", beta * (gate / beta).tanh() * gate.sigmoid() * up)

    x = x.double()
    scores = linear("gate", x).sigmoid()
    picks = (scores + weights["gate.e_score_correction_bias"]).topk(3).indices
    shares = scores * functional.one_hot(picks, EXPERTS).sum(1)
    shares *= config["routed_scaling_factor"] / shares.sum(1, keepdim=True)
    latent = linear("routed_expert_down_proj", x)
    mixed = sum(
        shares[:, e, None] * mlp(f"experts.{e}", ("w1", "w3", "w2"), latent) for e in range(EXPERTS)
    )
    if config["latent_moe_use_norm"]:
        scale = weights["routed_expert_norm.weight"].double()
        mixed = functional.rms_norm(mixed, [64], scale, config["rms_norm_eps"])
    shared = mlp("shared_experts", ("gate_proj", "up_proj", "down_proj"), x)
    return (linear("routed_expert_up_proj", mixed) + shared).float()


def write_kimi_k3(folder, config, weights):
    block = "language_model.model.layers.1.block_sparse_moe."
    tensors = {block + name: tensor for name, tensor in weights.items()}
    return write(folder, {"model_type": "kimi_k3", "text_config": config}, tensors)


@pytest.mark.parametrize(
    "changes", [{}, {"latent_moe_use_norm": False, "activation_situ_linear_beta": None}]
)
def test_kimi_k3(changes, device, tmp_path):
    config, weights = KIMI_K3 | changes, kimi_k3_weights()
    if not config["latent_moe_use_norm"]:
        del weights["routed_expert_norm.weight"]
    with expertd.launch(devices=device, model=write_kimi_k3(tmp_path, config, weights)) as client:
        assert_near(client.moe_layer(X, 1), kimi_k3_layer(config, weights, X), TOLERANCE)


def test_shards_refuse_to_normalise_part_of_a_sum(tmp_path):
    with shards(write_kimi_k3(tmp_path, KIMI_K3, kimi_k3_weights())) as client:
        with pytest.raises(expertd.Error, match="normalises the sum of all its experts"):
            client.moe_layer(X, 1)
        assert client.fused_moe(X[:, :64], expertd.LayerRef(1), *client.route_layer(X, 1)).any()


# Gate and up together are square at the first width, and down is at the second.
@pytest.mark.parametrize("width", [HIDDEN // 2, HIDDEN, 80])
def test_qwen3_vl_is_published_transposed(width, tmp_path):
    blocks, config, tensors = saved("qwen3-vl", tmp_path, moe_intermediate_size=width)
    for number, block in blocks.items():
        for name in "gate_up_proj", "down_proj":
            key = f"model.language_model.layers.{number}.mlp.experts.{name}"
            assert key in tensors
            tensors[key] = getattr(block.experts, name).detach().mT
    with expertd.launch(devices="cpu", model=write(tmp_path / "model", config, tensors)) as client:
        assert_near(client.moe_layer(X, 2), run_block(blocks[2], X), TOLERANCE)


@torch.no_grad()
def test_inkling_is_published_interleaved(tmp_path):
    blocks, config, _ = saved("inkling", tmp_path)
    tensors = {}
    for number, block in blocks.items():
        mlp = f"model.llm.layers.{number}.mlp."
        rows = torch.stack(block.experts.gate_up_proj.chunk(2, dim=1), dim=2).flatten(1, 2)
        tensors[mlp + "experts.w13_weight"] = rows
        tensors[mlp + "experts.w2_weight"] = block.experts.down_proj
        tensors[mlp + "gate.weight"] = block.gate.weight
    config = {"model_type": "inkling_mm_model", "text_config": config}
    weights, ids = torch.rand(len(X), EXPERTS).topk(3)
    with expertd.launch(devices="cpu", model=write(tmp_path / "model", config, tensors)) as client:
        out = client.fused_moe(X, expertd.LayerRef(2), weights, ids)
    assert_near(out, blocks[2].experts.float()(X.float(), ids, weights), TOLERANCE)


def test_an_omni_model_is_served_by_its_thinker(tmp_path):
    blocks, config, tensors = saved("qwen3-omni", tmp_path)
    both = {f"{part}.{name}": t for name, t in tensors.items() for part in ("thinker", "talker")}
    both |= {name: tensor * 2 for name, tensor in both.items() if name.startswith("talker")}
    config = {"model_type": "qwen3_omni_moe", "thinker_config": config}
    with expertd.launch(devices="cpu", model=write(tmp_path / "model", config, both)) as client:
        assert_near(client.moe_layer(X, 1), run_block(blocks[1], X), TOLERANCE)


def test_lfm2_adds_a_millionth_to_its_weights_sum(tmp_path):
    blocks, config, tensors = saved("lfm2", tmp_path)
    x = X.clone()
    x[:, 0] = 1
    blocks[1].gate.weight.data[:, 0] = -15
    tensors["model.layers.1.feed_forward.gate.weight"][:, 0] = -15
    with expertd.launch(devices="cpu", model=write(tmp_path / "model", config, tensors)) as client:
        out, weights, _ = client.moe_layer(x, 1, return_routing=True)
    assert weights.sum(1).median() < 0.9
    assert_near(out, run_block(blocks[1], x), TOLERANCE)


@pytest.fixture(scope="module")
def deepseek_v4(tmp_path_factory):
    """Under the names that DeepSeek's own code gives, which have no "model."."""
    blocks, config, tensors = saved("deepseek-v4", tmp_path_factory.mktemp("v4"))
    tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    block = {"gate.tid2eid", "experts.0.w1.weight", "shared_experts.w2.weight"}
    assert {f"layers.0.ffn.{name}" for name in block} | {"layers.1.ffn.gate.bias"} <= tensors.keys()
    return blocks, config, tensors


def test_token_ids_pick_the_experts(deepseek_v4, device, tmp_path):
    blocks, config, tensors = deepseek_v4
    expected = run_block(blocks[0], X, input_ids=IDS)
    with expertd.launch(devices=device, model=write(tmp_path, config, tensors)) as client:
        for ids in IDS, IDS.int():
            assert_near(client.moe_layer(X, 0, input_ids=ids), expected, TOLERANCE)
        picks = client.route_layer(X[:3], 0, input_ids=IDS[:3])[1]
        assert picks.tolist() == blocks[0].gate.tid2eid[IDS[:3]].tolist()
        assert torch.equal(client.moe_layer(X, 1, input_ids=IDS), client.moe_layer(X, 1))
        with pytest.raises(expertd.Error, match=r"input_ids is missing, but .* by token id"):
            client.moe_layer(X, 0)
        with pytest.raises(expertd.Error, match=r"input_ids\[1\] is 32, but tid2eid has 32 rows"):
            client.moe_layer(X[:2], 0, input_ids=torch.tensor([0, 32]))
    with shards(tmp_path) as client:
        assert_near(client.moe_layer(X, 0, input_ids=IDS), expected, TOLERANCE)
        with pytest.raises(expertd.Error, match="input_ids has shape"):
            client.moe_layer(X, 0, input_ids=IDS[:5])


def test_a_table_that_names_no_expert(deepseek_v4, tmp_path):
    _, config, tensors = deepseek_v4
    table = tensors["layers.0.ffn.gate.tid2eid"].clone()
    table[5, 2] = EXPERTS
    write(tmp_path, config, tensors | {"layers.0.ffn.gate.tid2eid": table})
    assert "tid2eid[5,2] is 12, but there are 12 experts" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"model_type": "deepseek_ref"}, "routed_scaling_factor is missing"),
        ({"model_type": "deepseek_v4", "norm_topk_prob": False}, "norm_topk_prob is false"),
        ({"model_type": "afmoe", "route_norm": False}, "route_norm is false, but only true"),
        ({"model_type": "afmoe", "n_group": 2}, "n_group is 2, but only 1"),
        ({"model_type": "hy_v3", "routed_scaling_factor": 2}, "but only 2.826"),
        ({"model_type": "hy_v4", "hidden_act": "gelu"}, "but only silu"),
        ({"model_type": "hy_v4", "swiglu_limit": 0}, "swiglu_limit is 0"),
        ({"model_type": "minimax_m2", "use_routing_bias": False}, "use_routing_bias is false"),
        ({"model_type": "ernie4_5_moe", "use_bias": True}, "use_bias is true"),
        ({"model_type": "hunyuan_v1_moe", "num_experts": [4, 8]}, "all layers must have the same"),
        ({"model_type": "step3p5", "moe_layers_enum": "3,x"}, "must be layer numbers"),
        ({"model_type": "step3p5", "swiglu_limits": [-1]}, "swiglu_limits is [-1]"),
        ({"model_type": "cohere2_moe", "norm_topk_prob": False}, "norm_topk_prob is false"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 0}, "describes a dense model"),
        (
            {"model_type": "dbrx", "ffn_config": {"moe_normalize_expert_weights": None}},
            "ffn_config.moe_normalize_expert_weights is null",
        ),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_settings_that_are_refused(config, error, tmp_path):
    assert error in refusal(write(tmp_path, config, {"unused": X}))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("laguna", {"moe_router_logit_softcapping": 2.0}),
        ("hy-v4", {"swiglu_limit": 2.0}),
        ("step-3.7", {"swiglu_limits": [0, 1, 1]}),
        ("step-3.7", {"swiglu_limits_shared": [0, 1, 3]}),
    ],
)
def test_the_fingerprint_covers_a_setting(name, change, tmp_path):
    _, config, tensors = saved(name, tmp_path)
    config.get("text_config", config).update(change)
    folders = [tmp_path / "saved", write(tmp_path / "changed", config, tensors)]
    with expertd.launch(devices="cpu", model=folders) as client:
        assert len({model.fingerprint for model in client.models()}) == 2


# A case, the layer that is copied, where the copy goes, and its number in the daemon.
MTP_LAYERS = [
    ("deepseek-v3", 2, "model.layers.3.", 3),
    ("qwen3-next", 1, "mtp.layers.0.", 3),
    ("deepseek-v4", 1, "mtp.0.", 3),
    ("minimax-m3", 2, "language_model.model.mtp.layers.0.transformer_layer.", 3),
    ("hy-v4", 2, "model.mtp_layers.0.", 3),
    ("nemotron-3-super", 1, "mtp.layers.1.", 4),
]


@pytest.mark.parametrize(("name", "source", "prefix", "number"), MTP_LAYERS)
def test_mtp_layers_are_a_model_of_their_own(name, source, prefix, number, tmp_path):
    blocks, config, tensors = saved(name, tmp_path)
    layer = re.compile(rf".*layers\.{source}\.")
    copied = {layer.sub(prefix, key): t for key, t in tensors.items() if layer.match(key)}
    folder = write(tmp_path / "model", config, tensors | copied)
    with expertd.launch(devices="cpu", model=folder, flags=[f"--mtp_model={folder}"]) as client:
        model, mtp = client.models()
        assert [each.layer for each in model.layers] == list(blocks)
        assert (mtp.name, [each.layer for each in mtp.layers]) == ("model:mtp", [number])
        out = client.moe_layer(X, expertd.LayerRef(number, mtp.name))
        assert_near(out, run_block(blocks[source], X), TOLERANCE)
    with pytest.raises(expertd.Error, match="no multi-token prediction layer with experts"):
        expertd.launch(devices="cpu", flags=[f"--mtp_model={tmp_path / 'saved'}"]).close()
