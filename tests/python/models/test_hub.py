"""--model=ORG/NAME, and the other spellings that the command line takes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mock_hub import EXPERT_SHARDS, INDEX, OWN_SHARD, MockHub, shard_apart

import expertd
from expertd import _programs

PROGRAM = [_programs.path("expertd")]
PIP_COMMAND = [sys.executable, "-c", "from expertd._commands import expertd; expertd()"]
CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")


def run(command, *arguments, variables=None, cwd=None):
    env = {name: value for name, value in os.environ.items() if name not in CACHE_VARIABLES}
    env |= {"PYTHONPATH": str(Path(expertd.__file__).parents[1]), **(variables or {})}
    words = [*command, *arguments]
    return subprocess.run(words, env=env, cwd=cwd, capture_output=True, text=True, timeout=120)


def described(*arguments, **options):
    result = run(*arguments, "--describe", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def hub(checkpoint, tmp_path):
    sharded = shard_apart(shutil.copytree(checkpoint, tmp_path / "sharded"))
    (sharded / "original").mkdir()
    for unread in "consolidated.safetensors", "original/model.safetensors", "pytorch_model.bin":
        (sharded / unread).write_text(unread)
    with MockHub({"org/single": checkpoint, "org/sharded": sharded}, tmp_path / "cache") as hub:
        yield hub


def test_the_command_downloads_what_the_daemon_reads_once(hub, checkpoint):
    first = run(PIP_COMMAND, "--model", "org/sharded", "--describe", variables=hub.variables)
    assert first.returncode == 0 and "100%" in first.stderr, first.stderr
    assert sorted(hub.downloads) == sorted(["config.json", INDEX, OWN_SHARD, *EXPERT_SHARDS])
    description = json.loads(first.stdout)
    assert description == _programs.describe(checkpoint) | {"name": "org/sharded"}

    requests = hub.requests
    for command in PIP_COMMAND, PROGRAM:
        assert described(command, "--model=org/sharded", variables=hub.variables) == description
    assert hub.requests == requests

    # As a download that was interrupted, or a frontend's, would leave it.
    (shard,) = Path(hub.variables["HF_HUB_CACHE"]).glob(f"*/snapshots/*/{EXPERT_SHARDS[0]}")
    shard.resolve().unlink()
    shard.unlink()
    hub.downloads.clear()
    both = described(
        PIP_COMMAND, "--model=org/sharded", "-model=org/single", variables=hub.variables
    )
    assert [model["name"] for model in both] == ["org/sharded", "org/single"]
    assert hub.downloads == [EXPERT_SHARDS[0], "config.json", "model.safetensors"]


def test_a_folder_comes_before_the_hub(hub, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "org/single")
    found = described(PIP_COMMAND, "--model=org/single", variables=hub.variables, cwd=tmp_path)
    assert found["name"] == "single" and hub.requests == 0


def test_what_cannot_be_served_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    (tmp_path / "sharded/config.json").write_text('{"model_type": "llama"}')
    hub.repositories["org/gguf"] = tmp_path / "sharded/original"
    for name, message in {
        "org/sharded": "org/sharded cannot be served: ",
        "org/gguf": "org/gguf has no config.json",
        "org/absent": "'org/absent' is no folder, and could not be had from the Hub",
    }.items():
        result = run(PIP_COMMAND, f"--model={name}", "--describe", variables=hub.variables)
        assert result.returncode == 1 and f"expertd: {message}" in result.stderr
        assert "Traceback" not in result.stderr
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("quantised", ["experts", "attention"])
def test_an_unsupported_quantisation_stops_a_download_only_if_experts_have_it(
    quantised, hub, tmp_path
):
    config_file, index_file = tmp_path / "sharded/config.json", tmp_path / "sharded" / INDEX
    config, index = json.loads(config_file.read_text()), json.loads(index_file.read_text())
    config_file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "hqq"}}))
    module = {"experts": "mlp.experts.0.up_proj", "attention": "self_attn.q_proj"}[quantised]
    index["weight_map"][f"model.layers.0.{module}.scale"] = OWN_SHARD
    index_file.write_text(json.dumps(index))
    for _ in "with an empty cache", "with the index but no shard":
        result = run(PIP_COMMAND, "--model=org/sharded", "--describe", variables=hub.variables)
        if quantised == "experts":
            assert result.returncode == 1 and 'quant_method is "hqq"' in result.stderr
            assert "missing" not in result.stderr and hub.downloads == ["config.json", INDEX]
        else:
            assert result.returncode == 0, result.stderr
        for shard in Path(hub.variables["HF_HUB_CACHE"]).glob("*/snapshots/*/*.safetensors"):
            shard.unlink()


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CACHE_HOME": "~/x"},
        {"XDG_CACHE_HOME": "~/x", "HF_HOME": "${HOME}/$PART-$UNSET_PART/$"},
        {"HF_HOME": "~/h", "HUGGINGFACE_HUB_CACHE": "~/old"},
        {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "relative/${PART"},
        {"HF_HOME": ""},
    ],
    ids=str,
)
def test_the_cache_is_where_huggingface_hub_has_it(variables, checkpoint, tmp_path):
    options = {"variables": variables | {"HOME": str(tmp_path), "PART": "p"}, "cwd": tmp_path}
    script = "from huggingface_hub.constants import HF_HUB_CACHE; print(HF_HUB_CACHE)"
    cache = run([sys.executable, "-c", script], **options).stdout.strip()
    refusal = run(PROGRAM, "--model=org/tiny", "--describe", **options).stderr
    assert f"nor a model in the Hub's cache {cache}; `hf download org/tiny`" in refusal
    shutil.copytree(checkpoint, tmp_path / cache / "models--org--tiny/snapshots/0")
    assert described(PROGRAM, "--model=org/tiny", **options)["name"] == "org/tiny"


def test_a_daemon_serves_a_cached_model_under_its_name(checkpoint, tmp_path, monkeypatch):
    shutil.copytree(checkpoint, tmp_path / "models--org--tiny/snapshots/0")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    with expertd.launch(devices="cpu", model="org/tiny") as client:
        assert client.models()[0].name == "org/tiny"
    with pytest.raises(expertd.Error, match="org/other is not a folder, nor a model"):
        expertd.launch(devices="cpu", model="org/other")


def test_dtypes_by_torchs_names(checkpoint):
    for name, dtype in {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}.items():
        assert _programs.describe(checkpoint, f"--dtype={name}")["dtype"] == dtype


def test_dashes_in_the_names_of_flags_but_not_in_values(checkpoint, client):
    model = f"--model={checkpoint}"
    assert described(PROGRAM, model, "--model-name=a-b")["name"] == "a-b"
    assert described(PROGRAM, model, "--model-name", "--spin-us")["name"] == "--spin-us"
    repeated = run(PROGRAM, model, "--describe", "--spin-us=1", "--spin_us=2")
    assert "--spin_us is given more than once" in repeated.stderr
    assert "Unknown command line flag 'spin-ms'" in run(PROGRAM, "--spin-ms=1").stderr
    control = [_programs.path("expertctl"), f"--address={client.address}"]
    assert run(control, "--tls-ca=", "health").returncode == 0
