"""vllm_scenarios.py NAME ARGUMENT...: the tests that must look inside vLLM, in its environment."""

import functools
import json
import sys

import torch
from frontend import Vllm
from vllm import EngineArgs
from vllm.config import CUDAGraphMode
from vllm.lora.request import LoRARequest

import expertd

PROMPT = [5, 9, 3, 17, 22, 8, 30, 11]


def worker_of(engine):
    return engine.llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def lora(model, adapter, on_experts, texts, result):
    """Saves the logits of `texts` with `adapter`."""
    engine = Vllm(model, {"enable_lora": True, "max_lora_rank": 8})
    try:
        engine.llm.llm_engine.add_lora(LoRARequest("experts", 2, on_experts))
    except expertd.Error as error:
        assert "routed experts are the daemon's" in error.message, error
    else:
        raise AssertionError("an adapter of the experts was taken")
    request = LoRARequest("others", 1, adapter)
    engine.llm.generate = functools.partial(engine.llm.generate, lora_request=request)
    torch.save(torch.cat([engine.logits(text) for text in json.loads(texts)]), result)


def speculate(model, speculative_config):
    """Prints the tokens, and how many bytes of routed experts vLLM holds."""
    engine = Vllm(model, {"speculative_config": json.loads(speculative_config)})
    modules = worker_of(engine).vllm_config.compilation_config.static_forward_context.values()
    experts = [module.routed_experts for module in modules if hasattr(module, "routed_experts")]
    weights = [weight for module in experts for weight in module.parameters() if weight.ndim == 3]
    held = sum(weight.numel() for weight in weights)
    print("result:", json.dumps([engine.generate(PROMPT, 12), held]))


def graphs(model):
    """The CPU build has no CUDA graphs, so its settings are changed to a GPU's."""
    from expertd.integrations.vllm._graphs import fit_graphs
    from expertd.integrations.vllm._layers import SPLITTING_OP, ExpertdRunner

    def fitted(mode, runners, client, **options):
        config = EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config()
        compilation = config.compilation_config
        compilation.cudagraph_mode, compilation.splitting_ops = CUDAGraphMode[mode], ["attention"]
        fit_graphs(config, client, runners)
        return compilation.cudagraph_mode.name, SPLITTING_OP in compilation.splitting_ops

    ours, other = [object.__new__(ExpertdRunner)], [torch.nn.Module()]
    default = "FULL_AND_PIECEWISE"
    local = expertd.connect()
    with expertd.launch(devices="cpu", listen=["127.0.0.1:0"]) as daemon:
        remote = expertd.connect(daemon.addresses[1])
        assert fitted(default, [], remote) == (default, False)
        assert fitted(default, ours, local) == (default, True)
        assert fitted(default, ours, remote) == ("PIECEWISE", True)
        assert fitted(default, ours, local, pipeline_parallel_size=2) == ("PIECEWISE", True)
        assert fitted("FULL_DECODE_ONLY", ours, remote)[0] == "NONE"
        assert fitted(default, other, local)[0] == "FULL_DECODE_ONLY"
        assert fitted(default, other, remote)[0] == "NONE"


def padding(model):
    """Rows that only pad a graph's batch get no expert, and the others are as without them."""
    from vllm.forward_context import set_forward_context

    engine = Vllm(model, {})
    config = worker_of(engine).vllm_config
    modules = config.compilation_config.static_forward_context.values()
    runner = next(module for module in modules if getattr(module, "whole", False))
    runner._skips_padding = True
    x = torch.randn(4, runner.moe_config.hidden_dim).bfloat16()
    with set_forward_context(None, config):
        expected = runner(x, x)
    assert expected[3].any()
    with set_forward_context(None, config, is_padding=torch.zeros(2, dtype=torch.bool)):
        assert torch.equal(runner(x, x), expected)  # A mask of another batch is not used.
    x[3], expected[3] = torch.nan, 0
    with set_forward_context(None, config, is_padding=torch.arange(6) >= 3):
        torch.testing.assert_close(runner(x, x), expected)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
