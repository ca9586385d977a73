"""vllm_refusals.py SERVED OTHER: what the plugin refuses, in one process since vLLM starts slowly.

The daemon at $EXPERTD_ADDRESS serves the checkpoint SERVED. OTHER differs from it in one expert.
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import torch
from frontend import Vllm
from safetensors.torch import load_file, save_file
from vllm import EngineArgs
from vllm.model_executor.model_loader import get_model, get_model_loader

import expertd

served, other = sys.argv[1:]


@contextlib.contextmanager
def refused(message):
    try:
        yield
    except expertd.Error as error:
        assert message in error.message, error
    else:
        raise AssertionError(f"not refused: {message}")


def config(model=served, **options):
    return EngineArgs(str(model), skip_tokenizer_init=True, **options).create_engine_config()


# The loader refuses these before it needs any other rank.
for message, options in {
    "--all2all-backend": {"data_parallel_size": 2, "all2all_backend": "nixl_ep"},
    "names the experts": {"enable_lora": True, "lora_target_modules": ["o_proj", "experts"]},
    "load-strategy": {"safetensors_load_strategy": "eager"},
    "was overridden": {"hf_overrides": {"hidden_act": "gelu"}},
}.items():
    with refused(message):
        get_model(vllm_config=config(**options))

# The CPU build would turn this down itself.
on_a_gpu = config()
on_a_gpu.model_config.quantization = "fp8"
with refused("online quantisation"):
    get_model(vllm_config=on_a_gpu)

# The daemon would pick SERVED's weights in both of these folders, and vLLM picks OTHER's.
named, indexed = (Path(other, name) for name in ("named", "indexed"))
shards = json.loads(Path(served, "model.safetensors.index.json").read_text())["weight_map"]
tensors = {name: load_file(Path(served, file))[name] for name, file in shards.items()}
settings = json.loads(Path(served, "config.json").read_text())
for folder, ours, theirs in (named, "sub/a", "model"), (indexed, "model", "b"):
    (folder / "sub").mkdir(parents=True)
    save_file(tensors, folder / f"{ours}.safetensors")
    shutil.copy(Path(other, "model.safetensors"), folder / f"{theirs}.safetensors")
    naming = {"transformers_weights": "sub/a.safetensors"} if folder == named else {}
    (folder / "config.json").write_text(json.dumps(settings | naming))
    index = {"weight_map": dict.fromkeys(shards, f"{theirs}.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with refused(f"This frontend loads {theirs}.safetensors"):
        get_model(vllm_config=config(folder))

# A file is written while vLLM reads its part of them.
changing = config(shutil.copytree(served, Path(other, "changing")))
loader = get_model_loader(changing.load_config)
weights = loader.get_all_weights(changing.model_config, torch.nn.Module())
next(weights)
shard = Path(other, "changing", min(shards.values()))
with shard.open("r+b") as file:
    file.seek(-2, os.SEEK_END)
    file.write(b"\0\0")
with refused(f"{shard} was changed"):
    list(weights)

with refused("--load-format must be one of"):
    Vllm(served, {"load_format": "dummy"})
with refused("the weights differ"):
    Vllm(other, {})

engine = Vllm(served, {})
before = engine.logits([5, 6, 7])
with refused("the weights differ"):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": other})
assert torch.equal(engine.logits([5, 6, 7]), before)

os.environ["EXPERTD_ADDRESS"] = f"unix:{other}/absent.sock"
with refused("absent.sock"):
    get_model(vllm_config=config())
print("all refused")
