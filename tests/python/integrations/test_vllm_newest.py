"""The plugin in the newest vLLM: its own Python, over the CPU kernels of the older CPU build."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import pytest
import test_vllm
import test_vllm_restart
from test_vllm import ROOT, address, in_process, run_python, small, vllm  # noqa: F401

pytestmark = pytest.mark.slow

REQUIREMENTS = ROOT / "tests/requirements-vllm-newest.txt"


def install_newest(python):
    venv = python.parents[1]
    site = venv.with_name("vllm-newest")
    stamp = site / REQUIREMENTS.name
    if not stamp.exists() or stamp.read_text() != REQUIREMENTS.read_text():
        shutil.rmtree(site, ignore_errors=True)
        install = [python, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", site]
        subprocess.run([*install, "-r", REQUIREMENTS], check=True)
        for kernels in venv.glob("lib/*/site-packages/vllm/_C*.so"):
            (site / "vllm" / kernels.name).symlink_to(kernels)
        record = site / "vllm_cpu_platform-0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Name: vllm-cpu-platform\nVersion: 0\n")
        points = "[vllm.platform_plugins]\ncpu_without_triton = vllm_cpu_platform:activate\n"
        (record / "entry_points.txt").write_text(points)
        shutil.copy(REQUIREMENTS, stamp)
    return site


@pytest.fixture(scope="module")
def newest(in_process):  # noqa: F811
    site = install_newest(in_process.python)
    paths = [*in_process.paths, site, Path(__file__).parent]
    engine = dataclasses.replace(in_process, paths=paths)
    return test_vllm.with_variables(engine, VLLM_CACHE_ROOT=str(site / "cache"))


# OLMoE and Qwen1.5 go through vLLM's transformers backend, and gpt-oss has its own RoutedExperts.
@pytest.mark.parametrize(
    "name", ["olmoe", "qwen1.5", "qwen3", "glm-4.5", "gpt-oss", "gemma-4-text"]
)
def test_family(name, newest, tmp_path):
    test_vllm.test_family(name, newest, tmp_path)


def test_lora(newest, tmp_path):
    test_vllm.test_lora_on_attention_and_shared_experts(newest, tmp_path)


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
