"""The plugin in a real SGLang engine on the CPU, which is installed on first use."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import pytest
from families import CASES, NOAUX, make_model, save_as_published
from mock_hub import EXPERT_SHARDS, shard_apart
from sharing import Engine, Job, distance
from vllm_environment import ROOT, install_over, install_vllm, record_entry_points

import expertd

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
JOB = Job.random()
ON_CPU = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "mem_fraction_static": 0.5,
}
# What SGLang's own models need, to compute what transformers does.
FOR_SGLANG = {
    "qwen3": {"mlp_only_layers": []},
    "glm-4.5": {"head_dim": 64, **NOAUX},
    "mixtral": {},
}


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    python = install_vllm()
    site = install_over(python, ROOT / "tests/requirements-sglang.txt")
    paths = [record_entry_points(tmp_path_factory.mktemp("site")), site, HERE / "without_kernels"]
    variables = {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    return Engine("sglang", python, paths, variables)


def save(name, folder):
    """Returns the model's log-probabilities in f32."""
    case = dataclasses.replace(CASES[name], settings=CASES[name].settings | FOR_SGLANG[name])
    model = make_model(case, runnable=True)
    save_as_published(model, case, folder)
    return JOB.logits(model.float()).log_softmax(-1)


@pytest.mark.parametrize("name", ["qwen3", "glm-4.5"])
def test_log_probabilities_are_as_near_to_stock_as_stock_is_to_itself(name, sglang, tmp_path):
    exact = save(name, tmp_path)
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        (served,) = sglang.run(tmp_path, JOB, [client.address], **ON_CPU)
    (stock,) = sglang.run(tmp_path, JOB, [None], **ON_CPU)
    (other,) = sglang.run(tmp_path, JOB, [None], **ON_CPU, dtype="float16")
    assert "layers run in expertd" in served["log"] and "in expertd" not in stock["log"]
    ours, own = (distance(each["logits"], stock["logits"]) for each in (served, other))
    errors = [distance(each["logits"], exact) for each in (served, stock)]
    print(f"{name}: {ours:.4f} from stock, which is {own:.4f} from itself in f16; errors {errors}")
    assert ours <= own
    assert errors[0] <= 1.5 * errors[1] < 0.1
    assert len(served["generated"]) == JOB.count


def test_cached_layers_without_the_experts_files(sglang, mock_modules, tmp_path):
    whole, partial = tmp_path / "whole", tmp_path / "partial"
    exact = save("mixtral", whole)
    shard_apart(whole)
    shutil.copytree(whole, partial, ignore=shutil.ignore_patterns(*EXPERT_SHARDS))
    flags = [mock_modules, "--reserve_tokens=32"]
    with expertd.launch(devices="cpu,mock:0", model=whole, flags=flags) as client:
        (result,) = sglang.run(partial, JOB, [client.address], **ON_CPU)
    assert "3 layers run in expertd: 0 mapped, 3 cached" in result["log"]
    assert distance(result["logits"], exact) < 0.02


def test_a_step_that_misses_the_daemon_gives_no_tokens(sglang, tmp_path):
    save("mixtral", tmp_path)
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        ended = subprocess.run(
            [sglang.python, HERE / "sglang_outage.py", tmp_path, str(client.pid), repr(ON_CPU)],
            env=sglang.environment(client.address),
            capture_output=True,
            text=True,
            timeout=900,
        )
    assert "before: " in ended.stdout and "after: " not in ended.stdout, ended.stderr
    assert "UNAVAILABLE" in ended.stderr


def test_a_refused_setting_is_named(sglang, tmp_path):
    save("mixtral", tmp_path)
    with pytest.raises(AssertionError, match="does not support --enable-torch-compile"):
        sglang.run(tmp_path, JOB, [f"unix:{tmp_path}/none"], **ON_CPU, enable_torch_compile=True)
