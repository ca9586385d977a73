"""The plugin in the real vLLM, which is installed in an environment of its own on first use."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from families import (
    CASES,
    COMMON,
    GRANITE,
    LARGE,
    NOAUX,
    make_model,
    save_as_published,
    save_tokenizer,
)
from sharing import Engine, Job, check_sharing, distance

import expertd

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
REQUIREMENTS = ROOT / "tests/requirements-vllm.txt"
JOB = Job.random()
# vLLM's CPU build has no sparse attention, and no experts without a gate.
NOT_ON_CPU = ("deepseek-v3.2", "glm-5", "nemotron-3-nano", "nemotron-3-super")
# What vLLM's own layers and routers need, to compute what transformers does without it.
FOR_VLLM = {
    "deepseek-v2-lite": {"n_group": 1, "topk_group": 1},
    "deepseek-v3": NOAUX,
    "glm-4.5": {"head_dim": 64},
    "glm-4.7-flash": {**NOAUX, "first_k_dense_replace": 1},
    "llama-4": {"moe_layers": [1], "interleave_moe_layer_step": 2},
}


def install_vllm():
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    venv = Path(os.environ.get("EXPERTD_TOOLS", cache / "expertd"), "vllm")
    stamp, python = venv / REQUIREMENTS.name, venv / "bin/python"
    if not stamp.exists() or stamp.read_text() != REQUIREMENTS.read_text():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        # pip cannot override a package's requirements.
        subprocess.run([python, "-m", "pip", "install", "--quiet", "uv==0.13.15"], check=True)
        install = [python, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode"]
        subprocess.run([*install, "-r", REQUIREMENTS, "--override", REQUIREMENTS], check=True)
        shutil.copy(REQUIREMENTS, stamp)
    return python


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """vLLM, and the package under test with the entry points that pip would record for it."""
    tomllib = pytest.importorskip("tomllib", reason="vLLM needs Python 3.11")
    python = install_vllm()
    site = tmp_path_factory.mktemp("site")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    record = site / f"expertd-{expertd.__version__}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: expertd\nVersion: {expertd.__version__}\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)
    variables = {
        "VLLM_CACHE_ROOT": str(python.parents[1] / "cache"),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }
    return Engine("vllm", python, [site], variables)


def with_variables(engine, **variables):
    return dataclasses.replace(engine, variables=engine.variables | variables)


@pytest.fixture(scope="module")
def in_process(vllm):
    """Starts sooner, without processes for the engine and its worker."""
    return with_variables(vllm, VLLM_ENABLE_V1_MULTIPROCESSING="0")


class Checkpoint:
    def __init__(self, case, folder):
        model = make_model(case, runnable=True)
        self.folder = save_as_published(model, case, folder)
        rounded, self.exact = JOB.logits(model), JOB.logits(model.float())
        self.bound = 1.5 * distance(rounded, self.exact)

    def check(self, engine, address, **options):
        (result,) = engine.run(self.folder, JOB, [address], **options)
        assert ("layers run in expertd" in result["log"]) == (address is not None)
        assert distance(result["logits"], self.exact) <= self.bound
        assert len(result["generated"]) == JOB.count


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Checkpoint(CASES["mixtral"], tmp_path_factory.mktemp("mixtral"))


@pytest.fixture(scope="module")
def address(small):
    with expertd.launch(devices="cpu", model=small.folder) as client:
        yield client.address


def run_python(engine, address, *arguments):
    command, variables = [engine.python, *arguments], engine.environment(address)
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_ON_CPU])
def test_family(name, in_process, tmp_path):
    case = CASES[name]
    settings = case.settings | FOR_VLLM.get(name, {})
    if "kv_lora_rank" in settings:  # vLLM has a kernel for this rank only.
        settings["kv_lora_rank"] = 512
    checkpoint = Checkpoint(dataclasses.replace(case, settings=settings), tmp_path)
    if name == "deepseek-v3":
        # vLLM rounds these routers' logits, which transformers keeps in f32. That alone puts it
        # past the bound, so here the stock model is vLLM's.
        (stock,) = in_process.run(tmp_path, JOB, [None])
        checkpoint.bound = 1.5 * distance(stock["logits"], checkpoint.exact)
    options = {"language_model_only": True} if case.vision else {}
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        checkpoint.check(in_process, client.address, **options)


def test_float16_beside_a_bfloat16_daemon(in_process, small, address):
    small.check(in_process, address, dtype="float16")


def test_pipeline_stages(vllm, small, address):
    # In eager mode the CPU build skips the warm-up that its pipeline needs.
    small.check(vllm, address, pipeline_parallel_size=2, enforce_eager=False)


def test_a_compiled_graph_is_not_confused_with_the_stock_one(in_process, small, address, tmp_path):
    engine = with_variables(in_process, VLLM_CACHE_ROOT=str(tmp_path))
    for daemon in None, address, address:
        small.check(engine, daemon, enforce_eager=False)


def test_a_dense_model_needs_no_daemon(in_process, tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**COMMON)).bfloat16()
    model.save_pretrained(tmp_path)
    (result,) = in_process.run(tmp_path, JOB, [f"unix:{tmp_path}/absent.sock"])
    rounded, exact = JOB.logits(model), JOB.logits(model.float())
    assert distance(result["logits"], exact) <= 1.5 * distance(rounded, exact)


def test_refusals(in_process, small, address, tmp_path):
    tuned = make_model(CASES["mixtral"], runnable=True)
    tuned.model.layers[2].mlp.experts.down_proj.data[7] *= 1.5
    tuned.save_pretrained(tmp_path)
    script = Path(__file__).with_name("vllm_refusals.py")
    assert "all refused" in run_python(in_process, address, script, small.folder, tmp_path)


def test_the_plugin_is_off_without_the_variable_and_checks_the_release(vllm):
    script = """
import os, sys, vllm, expertd
from expertd.integrations.vllm._plugin import register
vllm.__version__ = "0.33.0"
register()
os.environ["EXPERTD_ADDRESS"] = "unix:absent.sock"
try:
    register()
except expertd.Error as error:
    print(error)
"""
    assert "is for vLLM 0.32, not 0.33.0" in run_python(vllm, None, "-c", script)


def test_the_example(vllm, small, address):
    save_tokenizer(small.folder)
    prompt = " ".join(map(str, JOB.prompt))
    output = run_python(vllm, address, ROOT / "examples/python/with_vllm.py", small.folder, prompt)
    assert "The experts of 3 layers run in expertd" in output
    assert f"{prompt} {int(small.exact[len(JOB.prompt) - 1].argmax())}" in output


def test_two_engines_share_one_copy(in_process, tmp_path, capsys):
    make_model(LARGE, runnable=True).save_pretrained(tmp_path)
    report, _ = check_sharing(in_process, tmp_path, JOB)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders.
    with capsys.disabled():
        print(report)


def test_two_engines_share_granite(vllm, granite, capsys):
    report, generated = check_sharing(vllm, granite, Job.of_text(granite), name=GRANITE)
    texts = transformers.AutoTokenizer.from_pretrained(granite).batch_decode(generated)
    with capsys.disabled():
        print(report, texts)
    assert all("Paris" in text for text in texts)
