"""What --describe says of where a model would lie, and of its speed there."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import save_file

import expertd
from expertd import _programs

LAYERS, EXPERTS, TOP_K, HIDDEN, WIDTH = 4, 32, 1, 256, 256
EXPERT_BYTES, ROUTER_BYTES = 6 * HIDDEN * WIDTH, 2 * EXPERTS * HIDDEN
MIB = 1 << 20
ABSENT = "cuda:99"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """48 MiB of experts, and 1 MiB of embeddings."""
    folder = tmp_path_factory.mktemp("described")
    shapes = {"model.embed_tokens.weight": (2048, HIDDEN)}
    for layer in range(LAYERS):
        block = f"model.layers.{layer}.mlp"
        shapes[f"{block}.gate.weight"] = (EXPERTS, HIDDEN)
        for expert in range(EXPERTS):
            for matrix in ("gate", "up", "down"):
                shapes[f"{block}.experts.{expert}.{matrix}_proj.weight"] = (WIDTH, HIDDEN)
    tensors = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "qwen3_moe",
        "hidden_size": HIDDEN,
        "moe_intermediate_size": WIDTH,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "num_hidden_layers": LAYERS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def placement(model, *flags):
    return _programs.describe(model, "--reserve_tokens=64", *flags)["placement"]


def test_plain_description_opens_no_device(model, tmp_path):
    described = _programs.describe(model, f"--module_dir={tmp_path}")
    assert described["placement"] is None
    assert described["dense_bytes"] == MIB + LAYERS * ROUTER_BYTES


@pytest.mark.parametrize(
    "flags",
    [
        ["--devices=mock:0,cpu", "--budget_mib=20", "--placement=cpu=3"],
        ["--devices=mock:0,mock:1,cpu", "--budget_mib=mock:0=15"],
        ["--devices=cpu,mock:0"],
    ],
)
def test_plan_is_what_the_daemon_then_does(flags, model, mock_modules, tmp_path):
    plan, events = placement(model, mock_modules, *flags), tmp_path / "events"
    assert not events.exists() or not {"allocate", "store"} & set(
        events.read_text()[1:-1].split("][")
    )
    assert plan["fits"] and plan["machine"] == "this"
    devices, *others = flags
    others += [mock_modules, "--reserve_tokens=64"]
    with expertd.launch(devices=devices.split("=")[1], model=model, flags=others) as client:
        layers = client.models()[0].layers
        command = [_programs.path("expertctl"), f"--address={client.address}", "experts", "--json"]
        caches = json.loads(subprocess.check_output(command))["caches"]
    planned = {n: (each["name"], "") for each in plan["devices"] for n in each["layers"]}
    planned |= {n: (each["device"],) * 2 for each in plan["caches"] for n in each["layers"]}
    assert planned == {each.layer: (each.experts.device, each.stream_device) for each in layers}
    for key in ("slots", "host_experts", "expert_bytes"):
        assert [each[key] for each in plan["caches"]] == [each[key] for each in caches]
    assert plan["decode"]["assumptions"]["host_is_measured"] == bool(caches)


def test_plan_for_a_machine_that_is_stated(model):
    # A petabyte, which this machine lacks. 13 MiB leave 12 for slots, a quarter of the experts.
    flags = [f"--devices={ABSENT},cpu", "--budget_mib=13,cpu=1000000000", "--map_weights=off"]
    plan = placement(model, *flags)
    gpu, host = plan["devices"]
    assert plan["machine"] == "stated" and gpu["bytes"] + gpu["workspace_bytes"] <= 13 * MIB
    assert host["bytes"] == LAYERS * EXPERTS * EXPERT_BYTES
    (cache,) = plan["caches"]
    assert cache.pop("mailbox_bytes") == pytest.approx(64 * HIDDEN * 6, rel=0.1)
    assert cache == {
        "device": ABSENT,
        "layers": list(range(LAYERS)),
        "slots": EXPERTS,
        "host_experts": LAYERS * EXPERTS,
        "expert_bytes": EXPERT_BYTES,
    }

    decode, missed = plan["decode"], 0.26 * TOP_K * EXPERT_BYTES
    assumed = decode["assumptions"]
    assert assumed["hit_rates"] == [pytest.approx(0.74)] and not assumed["host_is_measured"]
    assert decode["host_bytes_per_token"] == round(LAYERS * missed)
    for flag, path in [("--stream_tokens=auto", "host"), ("--stream_tokens=1", "link")]:
        layer = assumed["layer_seconds"] + missed / assumed[f"{path}_bytes_per_s"]
        rate = placement(model, *flags, flag)["decode"]["tokens_per_s"]
        assert rate == pytest.approx(1 / (LAYERS * layer))

    whole = placement(model, f"--devices={ABSENT},cpu", "--budget_mib=100")
    assert whole["caches"] == [] and whole["devices"][0]["layers"] == list(range(LAYERS))
    assert whole["decode"]["gpu_bytes_per_token"] == LAYERS * (ROUTER_BYTES + TOP_K * EXPERT_BYTES)


@pytest.mark.parametrize(
    ("devices", "flag", "cause"),
    [
        (ABSENT, "--budget_mib=30", "cuda:99 has 30 MiB (--budget_mib)"),
        (f"{ABSENT},cpu", "--budget_mib=10,cpu=20", "and cpu has 20 MiB"),
        (f"{ABSENT},cpu", "--budget_mib=cpu=20", "state the memory of cuda:99 in --budget_mib"),
        (f"{ABSENT},{ABSENT}", "--budget_mib=99", "names cuda:99 twice"),
        ("cdua:0", "--budget_mib=99", '"cdua:0" is not a GPU\'s name'),
        ("cpu", "--budget_mib=hip:0=99", "not in --devices"),
        ("cpu", "--placement=cpu=7", "among 0 to 3"),
        ("", "--budget_mib=99", "names no device"),
    ],
)
def test_refusal_is_described_and_is_no_failure(devices, flag, cause, model):
    plan = placement(model, f"--devices={devices}", flag)
    assert cause in plan.pop("refusal") and plan == {"fits": False}
