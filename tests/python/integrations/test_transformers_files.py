"""The daemon and from_pretrained read the files that transformers reads, and only as they were."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from families import CASES, make_model, moe_blocks
from safetensors.torch import load_file, save_file
from test_transformers import logits_of, typical_distance

import expertd
from expertd.transformers import from_pretrained

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A model, with a fine-tune of its experts in the subfolder "tuned"."""
    folder = tmp_path_factory.mktemp("base")
    model = make_model(CASES["olmoe"], runnable=True)
    model.save_pretrained(folder)
    for block in moe_blocks(model).values():
        block.experts.down_proj.data.neg_()
    model.save_pretrained(folder / "tuned")
    return folder


@pytest.fixture
def folder(saved: Path, tmp_path: Path) -> Path:
    return shutil.copytree(saved, tmp_path / "model")


def name_weights(folder: Path, name: str) -> None:
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))


def write_index(folder: Path, name: str, weight_map: dict[str, str]) -> None:
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def a_named_file(folder: Path) -> None:
    name_weights(folder, "tuned/model.safetensors")


def a_stale_index(folder: Path) -> None:
    names = load_file(folder / "model.safetensors")
    write_index(folder, INDEX, dict.fromkeys(names, "tuned/model.safetensors"))


def a_named_index(folder: Path) -> None:
    a_stale_index(folder)
    (folder / INDEX).rename(folder / "tuned" / INDEX)
    name_weights(folder, f"tuned/{INDEX}")


def an_index_that_omits_the_experts(folder: Path) -> None:
    (folder / "model.safetensors").unlink()
    write_index(folder, INDEX, {"lm_head.weight": "tuned/model.safetensors"})


@pytest.mark.parametrize(
    "arrange", [a_named_file, a_named_index, a_stale_index, an_index_that_omits_the_experts]
)
def test_the_files_are_those_of_transformers(arrange: Callable[[Path], None], folder: Path) -> None:
    arrange(folder)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with expertd.launch(devices="cpu", model=folder) as client:
        model = from_pretrained(folder, client, dtype=torch.float32)
        assert typical_distance(logits_of(model), logits_of(stock)) <= 1e-2


def test_a_frontend_that_would_load_other_files_is_refused(saved: Path, folder: Path) -> None:
    with expertd.launch(devices="cpu", model=saved) as client:
        torch.save(load_file(folder / "tuned/model.safetensors"), folder / "pytorch_model.bin")
        with pytest.raises(expertd.Error, match=r"would load .*pytorch_model\.bin"):
            from_pretrained(folder, client, use_safetensors=False)

        config = transformers.AutoConfig.from_pretrained(folder)
        config.transformers_weights = "tuned/model.safetensors"
        with pytest.raises(expertd.Error, match=r"weights differ.* loads tuned/model\.safetensors"):
            from_pretrained(folder, client, config=config)

        # The index puts every expert in the first shard, but transformers keeps the second's.
        weight_map = dict.fromkeys(load_file(folder / "model.safetensors"), "a.safetensors")
        (folder / "model.safetensors").rename(folder / "a.safetensors")
        write_index(folder, INDEX, weight_map | {"lm_head.weight": "tuned/model.safetensors"})
        with pytest.raises(expertd.Error, match="weights differ"):
            from_pretrained(folder, client)

        shutil.move(folder / "a.safetensors", folder.parent)
        write_index(folder, INDEX, dict.fromkeys(weight_map, "../a.safetensors"))
        with pytest.raises(expertd.Error, match=r"a\.safetensors is outside"):
            from_pretrained(folder, client)


def test_a_file_that_changes_after_its_fingerprint_was_taken(folder: Path) -> None:
    weights = folder / "model.safetensors"
    newer = {name: -tensor for name, tensor in load_file(weights).items()}

    class Overwriting(transformers.OlmoeForCausalLM):
        def __init__(self, config: Any) -> None:
            super().__init__(config)
            save_file(newer, weights)

    with (
        expertd.launch(devices="cpu", model=folder) as client,
        pytest.raises(expertd.Error, match=r"model\.safetensors was changed while it was read"),
    ):
        from_pretrained(folder, client, model_class=Overwriting)
