"""What the fingerprints see of matrices that are too large to be read whole."""

import json

import fingerprints
import pytest
import torch
from safetensors.torch import save_file

import expertd
from expertd import _programs

# So many experts that each matrix gets the fewest samples: an eighth of it.
EXPERTS, HIDDEN, INNER = 128, 256, 64
BLOCK = "model.layers.1.mlp"


def save(folder, gate_up, down, router, hidden=HIDDEN):
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 2,
        "mlp_only_layers": [0],
        "hidden_size": hidden,
        "moe_intermediate_size": INNER,
        "num_experts": len(router),
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {"experts.gate_up_proj": gate_up, "experts.down_proj": down, "gate.weight": router}
    save_file({f"{BLOCK}.{n}": t for n, t in tensors.items()}, folder / "model.safetensors")
    return _programs.describe(folder)


def random_layer(experts, hidden):
    generator = torch.Generator().manual_seed(0)
    shapes = (experts, 2 * INNER, hidden), (experts, hidden, INNER), (experts, hidden)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    layer = random_layer(EXPERTS, HIDDEN)
    return layer, save(tmp_path_factory.mktemp("base"), *layer)


@pytest.mark.parametrize(("experts", "hidden"), [(EXPERTS, HIDDEN), (12, 512)])
def test_both_are_as_documented(experts, hidden, tmp_path):
    gate_up, down, router = random_layer(experts, hidden)
    described = save(tmp_path, gate_up, down, router, hidden)
    pieces = [router, *gate_up.view(-1, INNER, hidden), *down]
    expected = fingerprints.documented(hidden, INNER, experts, 2, {1: pieces})
    assert (described["router_fingerprint"], described["fingerprint"]) == expected
    assert _programs.describe(tmp_path, "--routers_only") == {"router_fingerprint": expected[0]}
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        (model,) = client.models()
        assert (model.router_fingerprint, model.fingerprint) == expected


# Which of gate_up and down, and the part of it that is zeroed.
CHANGES = {
    "even neurons": (0, (..., slice(0, None, 2), slice(None))),
    "odd neurons": (0, (..., slice(1, None, 2), slice(None))),
    "every 16th neuron": (0, (..., slice(5, None, 16), slice(None))),
    "one neuron of each expert": (0, (..., 77, slice(None))),
    "one input of each expert": (0, (..., 200)),
    "every other column of down": (1, (..., slice(1, None, 2))),
    "a band of rows of down": (1, (..., slice(40, 48), slice(None))),
    "every other neuron of one expert": (0, (93, slice(1, None, 2))),
    "a quarter of one matrix": (1, (17, slice(150, 214))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_regular_changes_to_the_experts_are_seen(change, base, tmp_path):
    (which, part), (layer, before) = CHANGES[change], base
    changed = [tensor.clone() for tensor in layer]
    changed[which][part] = 0
    after = save(tmp_path, *changed)
    assert after["fingerprint"] != before["fingerprint"]
    assert after["router_fingerprint"] == before["router_fingerprint"]


def test_one_weight_of_a_router_changes_both(base, tmp_path):
    (gate_up, down, router), before = base
    router = router.clone()
    router[70, 3] += 1
    after = save(tmp_path, gate_up, down, router)
    assert all(after[kind] != before[kind] for kind in ("fingerprint", "router_fingerprint"))
