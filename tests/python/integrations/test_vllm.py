"""The plugin in the real vLLM, which is installed in an environment of its own on first use."""

import copy
import dataclasses
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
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
from mock_hub import EXPERT_SHARDS, OWN_SHARD, MockHub, shard_apart
from safetensors.torch import load_file, save_file
from sharing import Engine, Job, check_sharing, distance
from transformers_models import MORE_CASES
from vllm_environment import ROOT, install_vllm, record_entry_points

import expertd

pytestmark = pytest.mark.slow

JOB = Job.random()
# Where a few tokens whose picks nearly tie make up the whole distance, 512 are too small a sample.
LONG_JOB = dataclasses.replace(
    JOB, texts=torch.randint(3, 32, (48, 64), generator=torch.Generator().manual_seed(0)).tolist()
)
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


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    python, site = install_vllm(), record_entry_points(tmp_path_factory.mktemp("site"))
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
    def __init__(self, case, folder, job=JOB):
        self.job = job
        model = make_model(case, runnable=True)
        self.folder = save_as_published(model, case, folder)
        rounded, self.exact = job.logits(model), job.logits(model.float())
        self.bound = 1.5 * distance(rounded, self.exact)

    def check(self, engine, address, **options):
        (result,) = engine.run(self.folder, self.job, [address], **options)
        assert ("layers run in expertd" in result["log"]) == (address is not None)
        assert distance(result["logits"], self.exact) <= self.bound
        assert len(result["generated"]) == JOB.count
        return result["log"]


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


def scenario(engine, address, name, *arguments):
    script = Path(__file__).with_name("vllm_scenarios.py")
    return run_python(engine, address, script, name, *arguments)


@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_ON_CPU])
def test_family(name, in_process, tmp_path):
    case = CASES[name]
    settings = case.settings | FOR_VLLM.get(name, {})
    if "kv_lora_rank" in settings:  # vLLM has a kernel for this rank only.
        settings["kv_lora_rank"] = 512
    job = LONG_JOB if name == "kimi-k2" else JOB
    checkpoint = Checkpoint(dataclasses.replace(case, settings=settings), tmp_path, job)
    if name == "deepseek-v3":
        # vLLM rounds these routers' logits, which transformers keeps in f32. That alone puts it
        # past the bound, so here the stock model is vLLM's.
        (stock,) = in_process.run(tmp_path, JOB, [None])
        checkpoint.bound = 1.5 * distance(stock["logits"], checkpoint.exact)
    options = {"language_model_only": True} if case.vision else {}
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        log = checkpoint.check(in_process, client.address, **options)
    whole = 0 if name.startswith(("gemma", "llama")) else len(case.layers)
    assert f"0 mapped, {whole} with their routers" in log


# Some of MORE_CASES: what vLLM's model needs in config.json, and whether its router
# is the daemon's. Cohere's model halves the runner's result itself.
MORE_FOR_VLLM = {
    "afmoe": ({"score_func": "sigmoid", "n_group": 1, "topk_group": 1, "mup_enabled": False}, True),
    "cohere-mean": ({}, False),
    "ernie-4.5": ({}, True),
    "granite-shared": ({}, True),
    "minimax-m2": ({"rotary_dim": 128}, True),
    "qwen3-vl": ({"norm_topk_prob": True}, True),
}


@pytest.mark.parametrize("name", MORE_FOR_VLLM)
def test_further_family(name, in_process, tmp_path):
    case, (keys, whole) = MORE_CASES[name], MORE_FOR_VLLM[name]
    checkpoint = Checkpoint(dataclasses.replace(case, published=case.published | keys), tmp_path)
    options = {"language_model_only": True} if case.vision else {}
    with expertd.launch(devices="cpu", model=tmp_path) as client:
        log = checkpoint.check(in_process, client.address, **options)
    assert f"0 mapped, {len(case.layers) if whole else 0} with their routers" in log


def test_cached_layers(in_process, small, mock_modules):
    flags = [mock_modules, "--reserve_tokens=32"]
    with expertd.launch(devices="cpu,mock:0", model=small.folder, flags=flags) as client:
        log = small.check(in_process, client.address)
    assert "3 layers run in expertd: 0 mapped, 3 with their routers, 3 cached" in log


def test_float16_beside_a_bfloat16_daemon(in_process, small, address):
    small.check(in_process, address, dtype="float16")


@pytest.mark.parametrize("source", ["folder", "hub"])
def test_without_the_experts_shards(source, in_process, small, address, tmp_path):
    checkpoint = copy.copy(small)
    folder = shard_apart(shutil.copytree(small.folder, tmp_path / "model"))
    with MockHub({"org/moe": folder}, tmp_path / "cache") as hub:
        checkpoint.folder = "org/moe" if source == "hub" else folder
        for shard in EXPERT_SHARDS if source == "folder" else []:
            (folder / shard).unlink()
        log = checkpoint.check(with_variables(in_process, **hub.variables), address)
    assert log.count("The routed experts are unchecked") == 1
    fetched = [file for file in hub.downloads if file.endswith(".safetensors")]
    assert fetched == ([OWN_SHARD] if source == "hub" else [])


def test_pipeline_stages(vllm, small, address):
    # In eager mode the CPU build skips the warm-up that its pipeline needs.
    small.check(vllm, address, pipeline_parallel_size=2, enforce_eager=False)


def test_a_compiled_graph_is_not_confused_with_the_stock_one(in_process, small, address, tmp_path):
    engine = with_variables(in_process, VLLM_CACHE_ROOT=str(tmp_path))
    for daemon in None, address, address:
        small.check(engine, daemon, enforce_eager=False)


def test_graphs_fit_served_layers(in_process, small, address):
    scenario(in_process, address, "graphs", small.folder)


def test_padding_picks_no_other_experts(in_process, small, address):
    scenario(in_process, address, "padding", small.folder)


def save_adapter(folder, modules):
    """Takes each module's [out, in] by its name, and returns what the adapter adds to it."""
    folder.mkdir()
    tensors, changes = {}, {}
    for name, (rows, columns) in modules.items():
        a, b = (torch.randn(shape).mul(0.1).bfloat16() for shape in ((8, columns), (rows, 8)))
        tensors |= {
            f"base_model.model.{name}.lora_{key}.weight": t for key, t in (("A", a), ("B", b))
        }
        changes[name] = b.float() @ a.float()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.rpartition(".")[2] for name in modules})
    config = {"r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return changes


def test_lora_on_attention_and_shared_experts(in_process, tmp_path):
    model = make_model(CASES["qwen1.5"], runnable=True)
    folder = save_as_published(model, CASES["qwen1.5"], tmp_path / "model")
    names = ["model.layers.0.self_attn.o_proj", "model.layers.1.mlp.shared_expert.down_proj"]
    shapes = {name: model.get_submodule(name).weight.shape for name in names}
    changes = save_adapter(tmp_path / "others", shapes)
    save_adapter(tmp_path / "experts", {"model.layers.1.mlp.experts.0.down_proj": (96, 48)})
    for name, change in changes.items():
        model.float().get_submodule(name).weight.data += change
    exact, rounded = JOB.logits(model), JOB.logits(model.bfloat16())

    paths = [tmp_path / "others", tmp_path / "experts", json.dumps(JOB.texts), tmp_path / "logits"]
    with expertd.launch(devices="cpu", model=folder) as client:
        scenario(in_process, client.address, "lora", folder, *paths)
    assert distance(torch.load(tmp_path / "logits"), exact) <= 1.5 * distance(rounded, exact)


def speculate(engine, models, flags=(), **config):
    """The first model's tokens, and the count of experts' weights that vLLM holds."""
    config = json.dumps(config | {"num_speculative_tokens": 2}, default=str) if config else "null"
    with expertd.launch(devices="cpu", model=models, flags=flags) as client:
        output = scenario(engine, client.address, "speculate", models[0], config)
    return json.loads(output.partition("result:")[2].splitlines()[0])


def test_a_draft_model_uses_the_daemon_if_that_has_it(in_process, small, tmp_path):
    draft = make_model(CASES["qwen3"], runnable=True)
    draft.save_pretrained(tmp_path)
    tokens, _ = speculate(in_process, [small.folder])
    config = {"method": "draft_model", "model": tmp_path}
    assert speculate(in_process, [small.folder, tmp_path], **config) == [tokens, 0]
    drafted, held = speculate(in_process, [small.folder], **config)
    assert drafted == tokens and held >= 2 * 12 * 3 * 96 * 48


def test_an_mtp_layer_uses_the_daemon_if_that_has_it(in_process, tmp_path):
    case = CASES["glm-4.5"]
    settings = case.settings | FOR_VLLM["glm-4.5"] | {"num_nextn_predict_layers": 1}
    make_model(dataclasses.replace(case, settings=settings), runnable=True).save_pretrained(
        tmp_path
    )
    tensors = load_file(tmp_path / "model.safetensors")
    last = "model.layers.2."
    mtp = {name.removeprefix(last): t.clone() for name, t in tensors.items() if last in name}
    mtp |= {f"{name}.weight": torch.ones(96) for name in ("enorm", "hnorm", "shared_head.norm")}
    mtp["eh_proj.weight"] = torch.randn(96, 192) / 14
    tensors |= {f"model.layers.3.{name}": tensor for name, tensor in mtp.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    tokens, _ = speculate(in_process, [tmp_path])
    drafted, held = speculate(in_process, [tmp_path], method="mtp")
    assert drafted == tokens and 1 <= held / (12 * 3 * 96 * 48) < 2
    flags = [f"--mtp_model={tmp_path}"]
    assert speculate(in_process, [tmp_path], flags, method="mtp") == [tokens, 0]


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


def test_the_plugin_is_off_without_the_variable_and_checks_for_its_hooks(vllm):
    script = """
import os, expertd
from vllm.model_executor.layers.fused_moe import RoutedExperts
from expertd.integrations.vllm._plugin import register
del RoutedExperts._get_quant_method
register()
os.environ["EXPERTD_ADDRESS"] = "unix:absent.sock"
try:
    register()
except expertd.Error as error:
    print(error)
"""
    output = run_python(vllm, None, "-c", script)
    assert "lacks what expertd's plugin needs" in output and "_get_quant_method" in output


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
