"""vllm_refusals.py SERVED OTHER: what the plugin refuses, in one process since vLLM starts slowly.

The daemon at $EXPERTD_ADDRESS serves the checkpoint SERVED. OTHER differs from it in one expert.
"""

import contextlib
import os
import sys

import torch
from frontend import Vllm
from vllm import EngineArgs
from vllm.config import CUDAGraphMode
from vllm.model_executor.model_loader import get_model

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


def config(**options):
    return EngineArgs(served, skip_tokenizer_init=True, **options).create_engine_config()


# The loader refuses these before it needs any other rank.
for message, options in {
    "tensor parallelism": {"tensor_parallel_size": 2},
    "expert parallelism": {"enable_expert_parallel": True},
    "data parallelism": {"data_parallel_size": 2},
    "LoRA": {"enable_lora": True},
    "load-strategy": {"safetensors_load_strategy": "eager"},
    "draft model": {"speculative_config": {"model": other, "num_speculative_tokens": 1}},
    "was overridden": {"hf_overrides": {"hidden_act": "gelu"}},
}.items():
    with refused(message):
        get_model(vllm_config=config(**options))

# The CPU build would turn these down itself.
on_a_gpu = config()
on_a_gpu.compilation_config.cudagraph_mode = CUDAGraphMode.PIECEWISE
on_a_gpu.model_config.quantization = "fp8"
with refused("online quantisation, piecewise CUDA graphs (pass"):
    get_model(vllm_config=on_a_gpu)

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
