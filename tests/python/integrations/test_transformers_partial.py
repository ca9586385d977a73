"""A frontend whose files lack routed experts."""

import json
import shutil

import pytest
import torch
import transformers
from families import CASES, make_model
from mock_hub import EXPERT_SHARDS, INDEX, OWN_SHARD, MockHub, shard_apart
from quantised_checkpoints import FORMATS
from safetensors.torch import load_file, save_file
from test_transformers import logits_of, typical_distance
from transformers_models import MORE_CASES

import expertd
from expertd.integrations._checkpoint import Checkpoint
from expertd.transformers import from_pretrained

UNCHECKED = "The routed experts are unchecked"
ALL_CASES = CASES | MORE_CASES
LAYOUTS = ("granite", "gpt-oss", "gemma-4-text", "nemotron-3-super")


def save(name, folder):
    make_model(ALL_CASES[name], runnable=True).save_pretrained(folder)
    return shard_apart(folder)


def scale(file, part, factor):
    tensors = load_file(file)
    assert any(part in name for name in tensors)
    save_file({n: t * factor if part in n else t for n, t in tensors.items()}, file)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return save("qwen1.5", tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def daemon(whole):
    with expertd.launch(devices="cpu", model=whole) as client:
        yield client


@pytest.fixture
def folder(whole, tmp_path):
    """A copy without the experts' shards, which its index still names."""
    return shutil.copytree(whole, tmp_path / "own", ignore=lambda *_: EXPERT_SHARDS)


@pytest.mark.parametrize("whole_layers", [True, False])
@pytest.mark.parametrize("kept", [0, 1, 2])
def test_the_experts_are_checked_only_if_all_are_there(
    kept, whole_layers, whole, folder, daemon, caplog
):
    for shard in EXPERT_SHARDS[:kept]:
        shutil.copy(whole / shard, folder)
    model = from_pretrained(folder, daemon, whole_layers=whole_layers)
    assert caplog.text.count(UNCHECKED) == (kept < 2)
    expected = from_pretrained(whole, daemon, whole_layers=whole_layers)
    assert torch.equal(logits_of(model), logits_of(expected))


@pytest.mark.parametrize(
    "name", [n if n in LAYOUTS else pytest.param(n, marks=pytest.mark.slow) for n in ALL_CASES]
)
def test_other_families(name, tmp_path, caplog):
    with expertd.launch(devices="cpu", model=save(name, tmp_path)) as client:
        expected = logits_of(from_pretrained(tmp_path, client, dtype=torch.float32))
        for shard in EXPERT_SHARDS:
            (tmp_path / shard).unlink()
        assert torch.equal(
            logits_of(from_pretrained(tmp_path, client, dtype=torch.float32)), expected
        )
    assert caplog.text.count(UNCHECKED) == 1


@pytest.mark.parametrize(
    ("name", "kept"), [("fp8-blocks", 0), ("fp8-blocks", 1), ("plain-beside-bitsandbytes", 0)]
)
def test_quantised_experts(name, kept, tmp_path, caplog):
    FORMATS[name].save(tmp_path)
    with expertd.launch(devices="cpu", model=shard_apart(tmp_path)) as client:
        files = [tmp_path / shard for shard in [OWN_SHARD, *EXPERT_SHARDS[:kept]]]
        found = Checkpoint(tmp_path, files).find(client, (tmp_path / "config.json").read_text())
        assert found == client.models()[0] and UNCHECKED in caplog.text


def test_a_fine_tune_of_attention_in_one_file(whole, folder, daemon):
    scale(folder / OWN_SHARD, "o_proj", -2)
    tuned = shutil.copytree(folder, folder.parent / "tuned")
    for shard in EXPERT_SHARDS:
        shutil.copy(whole / shard, tuned)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tuned, dtype=torch.float32)
    (folder / INDEX).unlink()
    (folder / OWN_SHARD).rename(folder / "model.safetensors")
    model = from_pretrained(folder, daemon, dtype=torch.float32)
    assert typical_distance(logits_of(model), logits_of(stock)) <= 1e-2


@pytest.mark.parametrize("part", ["mlp.gate.", "shared_expert.down_proj", "shared_expert_gate"])
def test_other_routers_or_shared_experts_are_refused(part, folder, daemon):
    scale(folder / OWN_SHARD, part, -1)
    with pytest.raises(expertd.Error, match="the weights differ"):
        from_pretrained(folder, daemon)


def test_other_settings_are_refused(folder, daemon):
    with pytest.raises(expertd.Error, match="a setting of the MoE layers differs"):
        from_pretrained(folder, daemon, num_experts_per_tok=1)


def test_experts_that_are_there_must_be_right(whole, folder, daemon):
    tensors = load_file(whole / EXPERT_SHARDS[0])
    shutil.copy(whole / EXPERT_SHARDS[1], folder)
    save_file({name: t[:1].clone() for name, t in tensors.items()}, folder / EXPERT_SHARDS[0])
    with pytest.raises(expertd.Error, match="has shape"):
        from_pretrained(folder, daemon)


def test_a_shard_with_a_tensor_of_the_frontends_is_needed(folder, daemon):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["model.norm.weight"] = EXPERT_SHARDS[0]
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(expertd.Error, match=EXPERT_SHARDS[0]):
        from_pretrained(folder, daemon)


def test_a_stock_load_still_needs_every_shard(folder, daemon):
    from_pretrained(folder, daemon)
    with pytest.raises(FileNotFoundError, match=EXPERT_SHARDS[0]):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_two_models_that_differ_only_in_experts_cannot_be_told_apart(whole, folder, tmp_path):
    twin = shutil.copytree(whole, tmp_path / "twin")
    scale(twin / EXPERT_SHARDS[0], "experts", -1)
    with expertd.launch(devices="cpu", model=[whole, twin]) as client:
        from_pretrained(twin, client)
        with pytest.raises(expertd.Error, match="and twin, which differ only in the routed"):
            from_pretrained(folder, client)


def test_the_experts_shards_are_not_downloaded(whole, daemon, python, tmp_path):
    script = """
import sys, torch, expertd, expertd.transformers as adapter

client, text = expertd.connect(sys.argv[1]), torch.tensor([[3, 4, 5]])
logits = [adapter.from_pretrained(m, client)(text).logits for m in ("org/moe", sys.argv[2])]
assert torch.equal(*logits)
"""
    with MockHub({"org/moe": whole}, tmp_path) as hub:
        python("-c", script, daemon.address, whole, **hub.variables)
    assert [file for file in hub.downloads if file.endswith(".safetensors")] == [OWN_SHARD]
