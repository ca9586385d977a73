"""One daemon's model over several devices. test_cached.py has the calls on cached layers."""

import json
import platform
import subprocess

import pytest
import torch
from families import LARGE, layer_inputs, make_model
from reference import assert_near

import expertd
from expertd import _programs

MIB = 1 << 20
X = layer_inputs("", 9)["x"]
# Budgets in MiB for one and for two of the large layers, on any processor. With its padding a layer
# has 72 MiB on a GPU and 54 to 60 on the CPU, and 64 tokens need 3 to 7 MiB of workspace.
ONE, TWO = 100, 170
ISA_CAPS = ["", "avx512", "avx2"] if platform.machine() == "x86_64" else [""]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    make_model(LARGE).save_pretrained(folder)
    return folder


def outputs(client):
    shared = client.empty(X.shape, X.dtype).copy_(X)
    reports = [expertd.Report() for _ in range(3)]
    results = [
        client.moe_layer(shared, i, out_dtype=torch.float32, report=reports[i]).clone()
        for i in range(3)
    ]
    return results, [report.device for report in reports]


def homes(client):
    return [
        layer.experts.device + " cached" * bool(layer.stream_device)
        for layer in client.models()[0].layers
    ]


def used_mib(client):
    return {each.name: (each.total_bytes - each.free_bytes) / MIB for each in client.devices()}


def test_a_call_is_the_same_wherever_its_layer_is(large, mock_modules, tmp_path):
    for switch in "gemv", "no_peers":  # test_spread.py has GPUs that run a layer together.
        (tmp_path / switch).touch()

    def launch(devices, *flags):
        flags = [mock_modules, "--reserve_tokens=64", *flags]
        return expertd.launch(devices=devices, model=large, flags=flags)

    with launch("cpu") as cpu, launch("mock:0") as gpu:
        on_cpu, on_gpu = outputs(cpu)[0], outputs(gpu)[0]
    for flags, places in [
        ([], ["mock:0"] * 3),
        ([f"--budget_mib={TWO}"], ["mock:0", "mock:0", "mock:1"]),
        ([f"--budget_mib={ONE}"], ["mock:0 cached", "mock:1", "mock:0 cached"]),
        ([f"--budget_mib={ONE},mock:0=9"], ["mock:1", "cpu", "cpu"]),
        ([f"--budget_mib={ONE}", "--placement=mock:0=2,cpu=0"], ["cpu", "mock:1", "mock:0"]),
    ]:
        with launch("mock:0,mock:1,cpu", *flags) as client:
            assert homes(client) == places
            results, devices = outputs(client)
            assert devices == [place.split()[0] for place in places]
            for layer, place in enumerate(places):
                if place.endswith("cached"):  # Its experts are added in another order.
                    assert_near(results[layer], on_gpu[layer], 2**-22)
                else:
                    assert torch.equal(
                        results[layer], (on_cpu if place == "cpu" else on_gpu)[layer]
                    )


@pytest.mark.parametrize("isa", ISA_CAPS)
@pytest.mark.parametrize(("pins", "home"), [("cpu=1-2", "mock:0"), ("cpu=2", "mock:0 cached")])
def test_workspace_is_reserved_within_the_budget(isa, pins, home, large, mock_modules, tmp_path):
    flags = [mock_modules, f"--cpu_isa={isa}", f"--budget_mib={ONE}", "--reserve_tokens=128"]
    flags.append(f"--placement={pins}")
    with expertd.launch(devices="mock:0,cpu", model=large, flags=flags) as client:
        assert homes(client)[0] == home
        allocations = (tmp_path / "events").read_text().count("[allocate]")
        client.moe_layer(X.new_ones(128, 96), 0, out_dtype=torch.float32, return_routing=True)
        assert (tmp_path / "events").read_text().count("[allocate]") == allocations
        with pytest.raises(expertd.Error, match=r"RESOURCE_EXHAUSTED.*--budget_mib"):
            client.moe_layer(X.new_ones(2048, 96), 0)
        if home == "mock:0":  # A cache leaves no room to grow.
            client.moe_layer(X.new_ones(200, 96), 0)
        assert 72 < used_mib(client)["mock:0"] <= ONE


@pytest.mark.parametrize(
    ("devices", "flag", "cause"),
    [
        (
            "mock:0",
            f"--budget_mib={TWO}",
            rf"need [12]\d\d\S* MiB .* mock:0 has {TWO} MiB .* 1 of 3",
        ),
        ("mock:0,cpu", f"--budget_mib={ONE},cpu=90", "and cpu has 90 MiB "),
        ("cpu", "--budget_mib=80", "write cpu=N"),
        ("cpu", "--budget_mib=cuda:0=80", "not in --devices"),
        ("cpu", "--placement=cpu=3-9", "among 0 to 2"),
        ("cpu", "--shard=0/13", "only 12 experts"),
        ("cpu", "--stream_tokens=soon", "auto, off or a number"),
    ],
)
def test_refusal_comes_before_the_load(devices, flag, cause, large, mock_modules, tmp_path):
    flags = [mock_modules, "--reserve_tokens=16", flag]
    with pytest.raises(expertd.Error, match=cause):
        expertd.launch(devices=devices, model=large, flags=flags, log_file=tmp_path / "log")
    events = tmp_path / "events"
    assert not events.exists() or "[store]" not in events.read_text()


def test_expertctl_shows_the_placement(large, mock_modules):
    flags = [mock_modules, "--placement=cpu=2", "--reserve_tokens=16"]
    with expertd.launch(devices="mock:0,cpu", model=large, flags=flags) as client:
        command = [_programs.path("expertctl"), f"--address={client.address}", "models"]
        rows = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
        (model,) = json.loads(subprocess.check_output([*command, "--json"]))["models"]
    first, second, third = (layer["bytes"] / 2**30 for layer in model["layers"])
    assert [row[:3] for row in rows[-2:]] == [
        ["0-1", "mock:0", f"{first + second:.2f}"],
        ["2", "cpu", f"{third:.2f}"],
    ]
    assert sum(layer["bytes"] for layer in model["layers"]) == model["bytes"]


def test_default_devices_cache_what_does_not_fit(large, mock_modules, tmp_path):
    (tmp_path / "libexpertd_cuda.so").symlink_to("libexpertd_mock.so")
    flags = [mock_modules, "--reserve_tokens=16", "--budget_mib=60,mock:1=0"]
    with expertd.launch(devices="auto", model=large, flags=flags) as client:
        assert homes(client) == ["mock:0 cached"] * 3
        assert 50 < used_mib(client)["mock:0"] <= 60


def test_layers_stay_on_the_gpu_where_host_memory_is_short(large, mock_modules):
    flags = [mock_modules, "--reserve_tokens=16", "--budget_mib=110,cpu=150"]
    with expertd.launch(devices="mock:0,cpu", model=large, flags=flags) as client:
        assert homes(client) == ["mock:0", "mock:0 cached", "mock:0 cached"]
        assert used_mib(client)["mock:0"] <= 110


@pytest.mark.parametrize("flag", ["--dtype=f32", "--budget_mib=10"])
def test_cpu_takes_the_layers_that_a_gpu_cannot_cache(flag, gpu, large):
    flags = ["--reserve_tokens=16", flag]
    with expertd.launch(devices=["cpu", gpu], model=large, flags=flags) as client:
        assert homes(client) == ["cpu"] * 3
