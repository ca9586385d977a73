"""The plugin in a real SGLang engine on a GPU: mapped and cached layers, in CUDA graphs.

It needs SGLang in the Python that runs the tests. The engines start together, to save time.
"""

import contextlib
import dataclasses
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import CASES, NOAUX, make_model, save_as_published
from sharing import Engine, Job, distance
from vllm_environment import record_entry_points

import expertd

pytestmark = pytest.mark.slow

JOB = Job.random()
SIZES = {"hidden_size": 512, "head_dim": 128, "moe_intermediate_size": 512, "num_hidden_layers": 4}
MODELS = {
    "qwen3": {"mlp_only_layers": [], "num_experts": 32},
    # It has shared experts, and a factor on the routed ones.
    "glm-4.5": {**NOAUX, "n_shared_experts": 1, "routed_scaling_factor": 2.5},
}
COMMON = {"attention_backend": "triton", "sampling_backend": "pytorch", "mem_fraction_static": 0.8}
EAGER = {"disable_cuda_graph": True}
DECODE_GRAPHS = {"cuda_graph_max_bs_decode": 2, "disable_prefill_cuda_graph": True}
# The model, the daemon's flags if there is one, and SGLang's options.
RUNS = {
    "stock": ("qwen3", None, EAGER),
    "other stock": ("qwen3", None, EAGER | {"attention_backend": "torch_native"}),
    "mapped": ("qwen3", [], DECODE_GRAPHS),
    "cached": ("qwen3", ["--budget_mib=96", "--reserve_tokens=256"], DECODE_GRAPHS),
    "shared experts": (
        "glm-4.5",
        [],
        {"cuda_graph_max_bs_decode": 2, "cuda_graph_bs_prefill": [64]},
    ),
}


@pytest.fixture(scope="module")
def runs(cuda, tmp_path_factory):
    """For each run, its model in transformers and a future of its result."""
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("SGLang is not installed")
    site = record_entry_points(tmp_path_factory.mktemp("site"))
    engine = Engine("sglang", paths=[site, *filter(None, sys.path)])
    models, folders = {}, {name: tmp_path_factory.mktemp("model") for name in MODELS}
    for name, own in MODELS.items():
        case = dataclasses.replace(CASES[name], settings=CASES[name].settings | SIZES | own)
        models[name] = make_model(case, runnable=True)
        save_as_published(models[name], case, folders[name])

    def run(name, flags, options):
        with contextlib.ExitStack() as stack:
            address = None
            if flags is not None:
                daemon = expertd.launch(devices="cuda:0,cpu", model=folders[name], flags=flags)
                address = stack.enter_context(daemon).address
            return engine.run(folders[name], JOB, [address], **COMMON | options)[0]

    with ThreadPoolExecutor(len(RUNS)) as pool:
        yield {key: (models[each[0]], pool.submit(run, *each)) for key, each in RUNS.items()}


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("mapped", "4 mapped, 0 cached"),
        ("cached", "4 mapped, 4 cached"),
        ("shared experts", "3 mapped"),
    ],
)
def test_it_computes_what_transformers_does(name, layers, runs):
    model, result = runs[name][0], runs[name][1].result()
    rounded = JOB.logits(model.bfloat16()).log_softmax(-1)
    exact = JOB.logits(model.float()).log_softmax(-1)
    errors = distance(result["logits"], exact), distance(rounded, exact)
    print(f"{name}: {errors[0]:.4f} from f32, and bf16 transformers {errors[1]:.4f}")
    assert f"layers run in expertd: {layers}" in result["log"]
    assert errors[0] <= 1.5 * errors[1]
    # The tokens were decoded in a graph. Each must be the likeliest, or nearly tie with it.
    tokens = torch.tensor(result["generated"])
    logits = Job([JOB.prompt + result["generated"]], []).logits(model)[len(JOB.prompt) - 1 : -1]
    assert (logits.amax(1) - logits.gather(1, tokens[:, None])[:, 0]).max() < 0.2 * logits.std()


@pytest.mark.parametrize("name", ["mapped", "cached"])
def test_it_is_as_near_to_stock_as_stock_is_to_itself(name, runs):
    stock, other, ours = (runs[key][1].result()["logits"] for key in ("stock", "other stock", name))
    print(f"{name}: {distance(ours, stock):.4f} from stock, and stock {distance(other, stock):.4f}")
    assert distance(ours, stock) <= 1.5 * distance(other, stock)
