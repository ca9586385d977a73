"""The plugin in the newest vLLM."""

import pytest
import test_vllm
import test_vllm_restart
from test_vllm import address, in_process, run_python, small, vllm  # noqa: F401
from vllm_newest import with_newest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def newest(in_process):  # noqa: F811
    return with_newest(in_process)


# OLMoE and Qwen1.5 go through vLLM's transformers backend, and gpt-oss has its own RoutedExperts.
@pytest.mark.parametrize(
    "name", ["olmoe", "qwen1.5", "qwen3", "glm-4.5", "gpt-oss", "gemma-4-text"]
)
def test_family(name, newest, tmp_path):
    test_vllm.test_family(name, newest, tmp_path)


def test_lora(newest, tmp_path):
    test_vllm.test_lora_on_attention_and_shared_experts(newest, tmp_path)


@pytest.mark.parametrize("source", ["folder", "hub"])
def test_without_the_experts_shards(source, newest, small, address, tmp_path):  # noqa: F811
    test_vllm.test_without_the_experts_shards(source, newest, small, address, tmp_path)


def test_graphs_and_padding(newest, small, address):  # noqa: F811
    test_vllm.test_graphs_fit_served_layers(newest, small, address)
    test_vllm.test_padding_picks_no_other_experts(newest, small, address)


@pytest.mark.parametrize("overlapping", [False, True])
def test_restarts(overlapping, newest, small, tmp_path):  # noqa: F811
    test_vllm_restart.test_no_request_is_lost(overlapping, newest, small, tmp_path)


def test_what_only_a_gpu_reaches(newest, small, address):  # noqa: F811
    script = """
import sys, types, vllm, expertd
from vllm.model_executor.model_loader import get_model
config = vllm.EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_engine_config()

from expertd.integrations.vllm._check import _CheckedOutput
pending = types.SimpleNamespace(get_kv_connector_output=lambda: "salvaged")
print(vllm.__version__, _CheckedOutput(pending, None).get_kv_connector_output())

config.kernel_config.monokernel = True
try:
    get_model(vllm_config=config)
except expertd.Error as error:
    print(error)
"""
    output = run_python(newest, address, "-c", script, small.folder)
    assert "0.36.0 salvaged" in output and "does not support --monokernel" in output


def test_the_budget_beside_a_daemon_of_60_gib_on_a_card_of_100(newest, small, address):  # noqa: F811
    """With the extensible KV cache, and after vLLM has turned that off."""
    script = """
import sys, torch, vllm
from vllm.model_executor.model_loader import get_model_loader
from vllm.preload.utils import ExternalWeightCharges
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.utils import request_memory

config = vllm.EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_engine_config()
cache, free, total = config.cache_config, 40 << 30, 100 << 30
cache.enable_extensible_kv_cache, cache.gpu_memory_utilization = True, None
torch.cuda.mem_get_info = lambda: (free, total)

worker = Worker.__new__(Worker)
worker.cache_config, worker._external_weight_charges = cache, ExternalWeightCharges()
worker.init_snapshot = MemorySnapshot(
    free_memory=free, total_memory=total, device="cpu", auto_measure=False
)
with worker._external_weight_charges.track():
    external = get_model_loader(config.load_config).get_external_weight_memory(config)
extensible = request_memory(worker.init_snapshot, cache, external)
worker.disable_extensible_kv_cache()
print("budgets", round(extensible / 2**30), round(worker.requested_memory / 2**30))
"""
    assert "budgets 100 32" in run_python(newest, address, "-c", script, small.folder)
