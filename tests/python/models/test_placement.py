"""One daemon's model over several devices, and host layers streamed through a GPU."""

import json
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import CASES, LARGE, layer_inputs, make_model, moe_blocks, run_block
from quantised_checkpoints import FORMATS, sized
from reference import assert_near

import expertd
from expertd import _programs

MIB = 1 << 20
X = layer_inputs("", 9)["x"]
# Budgets in MiB for one and for two of the large layers, on any processor. A mock's sizes are the
# CPU's: a layer has 54 to 60 MiB with its padding, and 64 tokens need 3 to 7 MiB of workspace.
ONE, TWO = 90, 140
ISA_CAPS = ["", "avx512", "avx2"] if platform.machine() == "x86_64" else [""]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    make_model(LARGE).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(large):
    with expertd.launch(devices="cpu", model=large) as client:
        return [client.moe_layer(X, layer) for layer in range(3)]


def homes(client):
    return [layer.experts.device for layer in client.models()[0].layers]


def used_mib(client):
    return {each.name: (each.total_bytes - each.free_bytes) / MIB for each in client.devices()}


@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ([], ["mock:0"] * 3),
        ([f"--budget_mib={TWO}"], ["mock:0", "mock:0", "mock:1"]),
        ([f"--budget_mib={ONE}"], ["mock:0", "mock:1", "cpu"]),
        ([f"--budget_mib={ONE},mock:0=54"], ["mock:1", "cpu", "cpu"]),
        ([f"--budget_mib={ONE}", "--placement=mock:0=2,cpu=0"], ["cpu", "mock:1", "mock:0"]),
    ],
)
def test_a_call_is_the_same_wherever_its_layer_is(flags, devices, large, expected, mock_modules):
    flags = [mock_modules, "--reserve_tokens=64", *flags]
    with expertd.launch(devices="mock:0,mock:1,cpu", model=large, flags=flags) as client:
        assert homes(client) == devices
        shared = client.empty(X.shape, X.dtype).copy_(X)
        for layer, device in enumerate(devices):
            report = expertd.Report()
            assert torch.equal(client.moe_layer(shared, layer, report=report), expected[layer])
            assert report.device == device


@pytest.mark.parametrize("isa", ISA_CAPS)
def test_budget_holds_two_layers_whatever_their_padding(isa, large, mock_modules):
    flags = [mock_modules, f"--cpu_isa={isa}", f"--budget_mib={TWO}", "--reserve_tokens=64"]
    with expertd.launch(devices="mock:0,cpu", model=large, flags=flags) as client:
        assert homes(client) == ["mock:0", "mock:0", "cpu"]


@pytest.mark.parametrize("isa", ISA_CAPS)
def test_workspace_is_reserved_and_stays_within_the_budget(isa, large, mock_modules, tmp_path):
    flags = [mock_modules, f"--cpu_isa={isa}", f"--budget_mib={ONE}", "--reserve_tokens=128"]
    with expertd.launch(devices="mock:0,cpu", model=large, flags=flags) as client:
        assert homes(client)[0] == "mock:0"
        allocations = (tmp_path / "events").read_text().count("[allocate]")
        client.moe_layer(X.new_ones(128, 96), 0, out_dtype=torch.float32, return_routing=True)
        assert (tmp_path / "events").read_text().count("[allocate]") == allocations
        with pytest.raises(expertd.Error, match=r"RESOURCE_EXHAUSTED.*--budget_mib"):
            client.moe_layer(X.new_ones(1024, 96), 0)
        client.moe_layer(X.new_ones(200, 96), 0)
        # The mock's experts are not in its memory.
        assert 0 < used_mib(client)["mock:0"] <= ONE - client.models()[0].layers[0].bytes / MIB


@pytest.mark.parametrize(
    ("devices", "flag", "cause"),
    [
        (
            "mock:0",
            f"--budget_mib={TWO}",
            rf"need 1\d\d\S* MiB .* mock:0 has {TWO} MiB .* 1 of 3",
        ),
        ("mock:0,cpu", f"--budget_mib={ONE},cpu={ONE}", f"and cpu has {ONE} MiB "),
        ("auto", "--budget_mib=60,cuda:1=0", "name cpu in --devices"),
        ("cpu", "--budget_mib=80", "write cpu=N"),
        ("cpu", "--budget_mib=cuda:0=80", "not in --devices"),
        ("cpu", "--placement=cpu=3-9", "among 0 to 2"),
        ("cpu", "--shard=0/13", "only 12 experts"),
        ("cpu", "--stream_tokens=soon", "auto, off or a number"),
    ],
)
def test_refusal_comes_before_the_load(devices, flag, cause, large, mock_modules, tmp_path):
    (tmp_path / "libexpertd_cuda.so").symlink_to("libexpertd_mock.so")
    flag = flag.replace("cuda:1", "mock:1")  # The name that the module gives itself.
    flags = [mock_modules, "--reserve_tokens=16", flag]
    with pytest.raises(expertd.Error, match=cause):
        expertd.launch(devices=devices, model=large, flags=flags, log_file=tmp_path / "log")
    events = tmp_path / "events"
    assert not events.exists() or "[store]" not in events.read_text()


def test_expertctl_shows_the_placement(large, mock_modules):
    flags = [mock_modules, f"--budget_mib={TWO}", "--reserve_tokens=16"]
    with expertd.launch(devices="mock:0,cpu", model=large, flags=flags) as client:
        command = [_programs.path("expertctl"), f"--address={client.address}", "models"]
        rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
        (model,) = json.loads(subprocess.check_output([*command, "--json"]))["models"]
    one, two = (f"{count * model['layers'][0]['bytes'] / 2**30:.2f}" for count in (1, 2))
    assert rows[-2:] == [["0-1", "mock:0", two, "no"], ["2", "cpu", one, "no"]]
    assert sum(layer["bytes"] for layer in model["layers"]) == model["bytes"]


STREAMED = {
    # A last chunk that is shorter, and a gated shared expert.
    "qwen1.5": sized("qwen1.5", num_experts=19),
    "llama-4": CASES["llama-4-text"],
    "gemma-4": CASES["gemma-4-text"],
    "nemotron": CASES["nemotron-3-super"],
    "mxfp4": FORMATS["mxfp4"],
    "int4": FORMATS["int4"],
    "fp8-one-layer": FORMATS["fp8-one-layer"],
}


@pytest.mark.parametrize("name", STREAMED)
def test_long_calls_on_host_layers_are_streamed(name, gpu, tmp_path):
    if name in FORMATS:
        model = STREAMED[name].save(tmp_path)
    else:
        model = make_model(STREAMED[name])
        model.save_pretrained(tmp_path)
    blocks = moe_blocks(model)
    flags = ["--placement=cpu=0-2", "--stream_tokens=20", "--reserve_tokens=32"]
    with expertd.launch(devices=[gpu, "cpu"], model=tmp_path, flags=flags) as client:
        # Twice, so that each layer finds another's weights in the slots.
        for layer in client.models()[0].layers[-2:] * 2:
            assert (layer.stream_device, layer.stream_tokens) == (gpu, 20)
            for tokens, device in ((19, "cpu"), (20, gpu)):
                inputs, report = layer_inputs(name, tokens, layer.hidden), expertd.Report()
                out = client.moe_layer(layer=layer.layer, report=report, **inputs)
                assert report.device == device
                assert ("streamed.fused_moe" in report.kernels) == (device == gpu)
                assert_near(out, run_block(blocks[layer.layer], **inputs), 1e-2)


def test_streaming_within_a_budget(gpu, tmp_path):
    case = sized("qwen3", 256, 1024, mlp_only_layers=[], num_hidden_layers=4, num_experts=8)
    model = make_model(case)
    model.save_pretrained(tmp_path)
    x, report = layer_inputs("", 8, 256)["x"], expertd.Report()
    # A layer has 12 MiB, so two would fit but for the slots.
    flags = ["--budget_mib=27", "--stream_tokens=8", "--reserve_tokens=8"]
    with expertd.launch(devices=[gpu, "cpu"], model=tmp_path, flags=flags) as client:
        assert homes(client) == [gpu, "cpu", "cpu", "cpu"]
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(lambda layer: client.moe_layer(x, layer), range(4)))
        for out, block in zip(outputs, moe_blocks(model).values(), strict=True):
            assert_near(out, run_block(block, x), 1e-2)
        if gpu == "xpu:0":  # Elsewhere the driver and other processes count too.
            assert 15 < used_mib(client)[gpu] <= 27

        layer, (weights, ids) = expertd.LayerRef(1), client.route_layer(x, 1)
        for options, device in [
            ({}, gpu),
            ({"device": "cpu"}, "cpu"),
            ({"expert_map": torch.arange(8, dtype=torch.int32)}, "cpu"),
        ]:
            out = client.fused_moe(x, layer, weights, ids, report=report, **options)
            assert report.device == device
            assert_near(out, outputs[1], 1e-2)
        ids[5, 1] = 8
        with pytest.raises(expertd.Error, match=r"topk_ids\[5,1\] is 8"):
            client.fused_moe(x, layer, weights, ids)
        assert torch.equal(client.moe_layer(x, 1), outputs[1])
        # More than was reserved for.
        assert_near(client.moe_layer(x.repeat(2, 1), 1)[8:], outputs[1], 1e-2)


def test_streaming_gives_way(gpu, large, tmp_path):
    def streamed(*flags):
        flags = ["--placement=cpu=0-2", "--reserve_tokens=16", *flags]
        log = tmp_path / "log"
        with expertd.launch(devices=[gpu, "cpu"], model=large, flags=flags, log_file=log) as client:
            client.moe_layer(
                X[:1].to(getattr(torch, client.models()[0].layers[0].experts.dtype)), 0
            )
            return [layer.stream_tokens for layer in client.models()[0].layers], log.read_text()

    assert streamed("--stream_tokens=off")[0] == [0, 0, 0]
    tokens, log = streamed("--stream_tokens=99", "--budget_mib=cpu=256")
    assert tokens == [99, 0, 0] and "only 1 of the layers" in log
    tokens, log = streamed("--dtype=f32")
    assert tokens == [0, 0, 0] and "needs bf16 or f16" in log
    tokens, log = streamed("--stream_tokens=99", "--budget_mib=10")
    assert tokens == [0, 0, 0] and f"iB of {gpu}" in log


def test_threshold_is_measured(gpu, checkpoint, tmp_path):
    flags, log = ["--placement=cpu=0", "--reserve_tokens=64"], tmp_path / "log"
    with expertd.launch(
        devices=[gpu, "cpu"], model=checkpoint, flags=flags, log_file=log
    ) as client:
        (layer,), report = client.models()[0].layers, expertd.Report()
        client.moe_layer(X.new_ones(64, layer.hidden), 0, report=report)
    # Either may be the faster, but the daemon must do as it says.
    assert report.device == (layer.stream_device or "cpu")
    said = f"from {layer.stream_tokens} tokens" if layer.stream_device else "the CPU is faster"
    assert said in log.read_text()
