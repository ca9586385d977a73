"""Several models in one daemon, which come and go while it serves."""

import json
import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import torch
from daemons import eventually
from raw_rpc import SERVICE, Connection, field
from reference import assert_near, randn
from safetensors.torch import save_file

import expertd
from expertd import LayerRef, _programs

MIB = 1 << 20
# With it a layer's padding and workspace are the same on any processor, for the mock GPU too.
PORTABLE = "--cpu_isa=portable"
X = randn(3, 64, dtype=torch.bfloat16)


def write(folder, seed, *, layers=1, intermediate=32, top_k=2):
    """With 8 experts of H = 64, so that a layer has 3 KiB for each unit of `intermediate`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "qwen3_moe", "num_hidden_layers": layers, "hidden_size": 64}
    config |= {"moe_intermediate_size": intermediate, "num_experts": 8}
    (folder / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": top_k}))
    shapes = {"gate": (8, 64)}
    for e in range(8):
        shapes |= {f"experts.{e}.{name}_proj": (intermediate, 64) for name in ("gate", "up")}
        shapes[f"experts.{e}.down_proj"] = (64, intermediate)
    random = torch.Generator().manual_seed(seed)
    tensors = {
        f"model.layers.{layer}.mlp.{name}.weight": torch.randn(shape, generator=random).bfloat16()
        / 8
        for layer in range(layers)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The layers of "big" and "big2" have 12 MiB each, and 18 with a GPU's padding."""
    folder = tmp_path_factory.mktemp("root")
    write(folder / "a", 1)
    write(folder / "b", 2, top_k=3)
    write(folder / "big", 3, layers=2, intermediate=4096)
    write(folder / "big2", 4, layers=2, intermediate=4096)
    return folder


@pytest.fixture(scope="module")
def expected(root):
    """Layer 0's output for X, from a daemon that has that model alone."""

    def alone(name):
        with launch(None, root / name) as client:
            return client.moe_layer(X, 0)

    return {name: alone(name) for name in ("a", "b", "big")}


def launch(root, *models, flags=(), devices="cpu", **options):
    flags = ["--reserve_tokens=4", *flags] + ([] if root is None else [f"--model_root={root}"])
    return expertd.launch(devices=devices, model=models, flags=flags, **options)


def ctl(client, *words, check=True):
    command = [_programs.path("expertctl"), f"--address={client.address}", *words]
    return subprocess.run(command, capture_output=True, text=True, check=check)


def names(client):
    return [model.name for model in client.models()]


def homes(client):
    def home(layer):
        return "cached" if layer.stream_device else layer.experts.device

    return {each.name: [home(layer) for layer in each.layers] for each in client.models()}


def call(client, name, **options):
    return client.moe_layer(X, LayerRef(0, name), **options)


def count(folder, event):
    """Of the mock GPU's events."""
    return (folder / "events").read_text().count(f"[{event}]")


def test_calls_name_their_model(root, expected):
    with launch(None, root / "a", root / "b", flags=["--expert_sample=1"]) as client:
        assert names(client) == ["a", "b"]
        for model in client.models():
            for name in (model.name, model.fingerprint):
                assert torch.equal(call(client, name), expected[model.name])
                assert client.route_layer(X, LayerRef(0, name))[1].shape[1] == model.layers[0].top_k
        with pytest.raises(expertd.Error, match=r'INVALID_ARGUMENT.*names no model.*"a", "b"'):
            client.moe_layer(X, 0)
        with pytest.raises(expertd.Error, match=r'NOT_FOUND.*no model "c".*"a", "b"'):
            call(client, "c")
        for change in (client.load_model, client.unload_model):
            with pytest.raises(expertd.Error, match=r"FAILED_PRECONDITION.*--model_root"):
                change("a")

        top = json.loads(ctl(client, "top", "--json", "--count=1", "--interval=10ms").stdout)
        assert {(each["model"], each["sampled"]) for each in top["layers"]} == {
            ("a", 2 * 3 * 2),
            ("b", 2 * 3 * 3),
        }
        assert re.search(r"\na:\nLAYERS.*\nb:\nLAYERS", ctl(client, "models").stdout, re.DOTALL)
        bench = ["bench", "--ops=moe_layer", "--tokens=1", "--calls=1"]
        assert "--model must name one of a, b" in ctl(client, *bench, check=False).stderr
        assert "moe_layer" in ctl(client, *bench, "--model=b").stdout


def test_flags_that_repeat(root, tmp_path):
    def describe(*flags):
        command = [_programs.path("expertd"), "--describe", *[f"--model={root / 'a'}"] * 2, *flags]
        return subprocess.run(command, capture_output=True, text=True)

    assert 'would both be named "a"' in describe().stderr
    assert "2 of --model and 1 of --model_name" in describe("--model_name=x").stderr
    result = describe("--model_name=", "--model_name", "x", "--dtype=f16", "--dtype=f32")
    assert [(each["name"], each["dtype"]) for each in json.loads(result.stdout)] == [
        ("a", "f32"),
        ("x", "f32"),
    ]
    assert re.findall(r"--\w+ is given more than once", result.stderr) == [
        "--dtype is given more than once"
    ]
    assert "second budget" in describe("--budget_mib=cpu=1", "--budget_mib=cpu=2").stderr
    assert "overlaps" in describe("--placement=cpu=0", "--placement=cpu=0").stderr
    with launch(None, flags=[f"--listen=unix:{tmp_path}/s"]) as client:
        assert client.addresses[1:] == (f"unix:{tmp_path}/s",)


def test_a_model_is_swapped_under_load_with_no_failed_call_to_the_other(device, root, tmp_path):
    write(tmp_path / "b", 10)
    done, calls = threading.Event(), {"ring": 0, "stream": 0, "unary": 0}

    def steady(client, door):
        """A program that is written for one model."""
        x, out = (client.empty(X.shape, X.dtype).copy_(X) for _ in range(2))
        first = client.moe_layer(x, 0)
        while not done.is_set():
            assert torch.equal(client.moe_layer(x, 0, out=out.zero_(), door=door), first)
            calls[door] += 1

    def until_unloaded(client, first):
        x, out = (client.empty(X.shape, X.dtype).copy_(X) for _ in range(2))
        with pytest.raises(expertd.Error, match="NOT_FOUND"):
            while not done.is_set():
                assert torch.equal(client.moe_layer(x, LayerRef(0, "b"), out=out), first)

    def await_calls():
        before = dict(calls)
        eventually(
            lambda: any(each.done() for each in load) or all(calls[d] > before[d] for d in calls)
        )

    with launch(tmp_path, root / "a", devices=device) as admin, ThreadPoolExecutor(4) as pool:
        load = [pool.submit(steady, expertd.connect(admin.address), door) for door in calls]
        try:
            outputs = set()
            for seed in range(3):
                write(tmp_path / "b", 10 + seed)
                assert ctl(admin, "load", "b").stdout.split("\n")[1].startswith("b ")
                with expertd.connect(admin.address) as client:
                    first = call(client, "b")
                    outputs.add(tuple(first.flatten().tolist()))
                    victim = pool.submit(until_unloaded, client, first)
                    await_calls()
                    assert ctl(admin, "unload", "b").stdout == "unloaded b\n"
                    victim.result()
                await_calls()
        finally:
            done.set()
        for each in load:
            each.result()
        assert len(outputs) == 3


def test_a_name_keeps_its_weights_for_a_client(root, expected, tmp_path):
    address = f"unix:{tmp_path}/s"
    write(tmp_path / "m", 1)
    with launch(tmp_path, root / "big", listen=address) as admin:
        admin.load_model("m")
        client = expertd.connect(address)
        assert torch.equal(call(client, "m"), expected["a"])
        admin.unload_model("m")
        write(tmp_path / "m", 2, top_k=3)
        model = admin.load_model("m")
        for door in ("ring", "stream", "unary"):
            with pytest.raises(expertd.Error, match=r'NOT_FOUND.*knows as "m".*connect anew'):
                call(client, "m", door=door)
        assert torch.equal(call(client, model.fingerprint), expected["b"])
        with expertd.connect(address) as fresh:
            assert torch.equal(call(fresh, "m"), expected["b"])
    # Also through a restart, after which its other model works as before.
    with client, launch(None, tmp_path / "m", root / "big", listen=address):
        assert torch.equal(call(client, "big"), expected["big"])
        with pytest.raises(expertd.Error, match=r'NOT_FOUND.*knows as "m"'):
            call(client, "m")


@pytest.mark.parametrize("name", ["m", ""])
def test_a_name_that_came_later_keeps_its_weights_through_a_restart(name, expected, tmp_path):
    address = f"unix:{tmp_path}/s"
    write(tmp_path / "m", 1)
    with launch(tmp_path, listen=address) as admin:
        client = expertd.connect(address)
        admin.load_model("m")
        assert torch.equal(call(client, name), expected["a"])
    write(tmp_path / "m", 2)
    with (
        client,
        launch(tmp_path, tmp_path / "m", listen=address),
        pytest.raises(expertd.Error, match=r"NOT_FOUND.*no longer loaded"),
    ):
        call(client, name)


def test_a_client_that_has_moved_to_another_model_outlasts_a_restart(root, expected, tmp_path):
    address = f"unix:{tmp_path}/s"
    with launch(root, root / "a", listen=address) as admin:
        client = expertd.connect(address)
        admin.load_model("b")
        admin.unload_model("a")
        call(client, "b")
    with client, launch(root, root / "b", listen=address):
        assert torch.equal(call(client, "b"), expected["b"])


def test_two_models_cannot_have_one_fingerprint(root, tmp_path):
    twin = write(tmp_path / "twin", 1)
    refused = pytest.raises(expertd.Error, match='"twin" has the fingerprint of "a"')
    with launch(tmp_path, root / "a", log_file=os.devnull) as client, refused:
        client.load_model("twin")
    with pytest.raises(expertd.Error, match="has the fingerprint of"):
        launch(None, root / "a", twin, log_file=os.devnull)


def test_a_later_model_need_not_have_the_pinned_layers(root, expected):
    with launch(root, root / "big", flags=["--placement=cpu=1"]) as client:
        client.load_model("a")
        assert torch.equal(call(client, "a"), expected["a"])


def test_the_empty_name_routes_as_the_model_that_is_left(root):
    with launch(root, root / "a", root / "b") as client:
        with pytest.raises(expertd.Error, match="names no model"):
            client.route_layer(X, 0)
        client.unload_model("a")
        assert client.route_layer(X, 0)[1].shape[1] == 3


def test_a_load_takes_back_what_the_workspace_has_grown_by(root, mock_modules):
    def free_after_a_load(tokens):
        with launch(root, root / "big", devices="mock:0", flags=[mock_modules, PORTABLE]) as client:
            client.moe_layer(X.new_ones(tokens, 64), 0)
            client.load_model("a")
            return client.devices()[0].free_bytes

    assert free_after_a_load(400) == free_after_a_load(1)


def test_names_stay_in_the_root(tmp_path, expected):
    root, outside = tmp_path / "root", write(tmp_path / "root2", 2)
    write(root / "org/plain", 1)
    (root / "current").symlink_to("org/plain")
    (root / "out").symlink_to(outside)
    (root / "up").symlink_to("..")
    write(root / "leaky", 1).joinpath("model.safetensors").unlink()
    (root / "leaky/model.safetensors").symlink_to(outside / "model.safetensors")
    for repository, revision in (("hub", "abc"), ("astray", "../../../root2")):
        cache = root / f"models--org--{repository}"
        write(cache / "blobs", 1)
        for folder in ("snapshots/abc", "refs"):
            (cache / folder).mkdir(parents=True)
        for file in ("config.json", "model.safetensors"):
            (cache / "snapshots/abc" / file).symlink_to(f"../../blobs/{file}")
        (cache / "refs/main").write_text(revision)

    refusals = {
        "INVALID_ARGUMENT": ["", ".", "../root2", "org/../current", str(outside), "org/", "a\0"],
        "PERMISSION_DENIED": ["out", "up/root2", "leaky", "org/astray"],
        "NOT_FOUND": ["absent", "org", "org/plain/config.json"],
    }
    with launch(root, outside, log_file=os.devnull) as client:
        for code, refused in refusals.items():
            for name in refused:
                with pytest.raises(expertd.Error, match=code):
                    client.load_model(name)
        for name in ("org/plain", "current", "org/hub"):
            assert client.load_model(name).name == name
            assert torch.equal(call(client, name), expected["a"])
            client.unload_model(name)
        with pytest.raises(expertd.Error, match=r"FAILED_PRECONDITION.*from outside --model_root"):
            client.unload_model("root2")
        assert names(client) == ["root2"]
    with pytest.raises(expertd.Error, match=r"--model_root=.*absent is not a folder"):
        launch(root / "absent", log_file=os.devnull)


def test_one_of_many_loads_or_unloads_of_a_name_succeeds(root):
    def code(change):
        try:
            change("a")
        except expertd.Error as error:
            return error.code
        return "OK"

    with launch(root) as client, ThreadPoolExecutor(4) as pool:
        with pytest.raises(expertd.Error, match=r"NOT_FOUND.*has no model"):
            client.moe_layer(X, 0)
        assert sorted(pool.map(code, [client.load_model] * 4)) == ["ALREADY_EXISTS"] * 3 + ["OK"]
        client.moe_layer(X, 0)
        assert sorted(pool.map(code, [client.unload_model] * 4)) == ["NOT_FOUND"] * 3 + ["OK"]
        mixed = list(pool.map(code, [client.load_model, client.unload_model] * 20))
        assert len(client.models()) == mixed[::2].count("OK") - mixed[1::2].count("OK")


@pytest.mark.parametrize("end", ["client", "file", "daemon"])
def test_a_load_that_ends_early_changes_nothing(end, root, expected, mock_modules, tmp_path):
    folder, log = write(tmp_path / "root/m", 2), tmp_path / "log"
    options = {"devices": "mock:0", "flags": [mock_modules], "log_file": log}
    with launch(folder.parent, root / "a", **options) as client, Connection(client.address) as raw:
        free, stores = client.devices()[0].free_bytes, count(tmp_path, "store")
        (tmp_path / "hold_store").touch()
        load = raw.channel.unary_unary(SERVICE + "LoadModel").future(field(1, b"m"))
        eventually(lambda: count(tmp_path, "store") > stores)
        client.check_health()
        assert names(client) == ["a"]
        assert torch.equal(client.moe_layer(X, 0), expected["a"])
        if end == "client":
            load.cancel()
            for _ in range(3):  # The daemon's two polling threads have seen the cancel after these.
                raw.call("ListModels")
        elif end == "file":
            os.truncate(folder / "model.safetensors", 100)
        else:
            os.kill(client.pid, signal.SIGTERM)
            eventually(lambda: raw.health("") != b"\x08\x01")
        (tmp_path / "hold_store").unlink()
        eventually(lambda: '"m" is not loaded' in log.read_text())
        if end == "daemon":
            assert load.code() == grpc.StatusCode.UNAVAILABLE
            ended = os.waitid(os.P_PID, client.pid, os.WEXITED | os.WNOWAIT)
            assert (ended.si_code, ended.si_status) == (os.CLD_EXITED, 0)
            return
        assert end == "client" or "was truncated" in load.details()
        assert (names(client), client.devices()[0].free_bytes) == (["a"], free)
        write(folder, 2, top_k=3)
        client.load_model("m")
        assert torch.equal(call(client, "m"), expected["b"])


def test_an_unload_waits_for_a_call_even_without_its_caller(root, expected, mock_modules, tmp_path):
    with (
        launch(root, root / "a", devices="mock:0", flags=[mock_modules]) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        launches, destroyed = count(tmp_path, "launch"), count(tmp_path, "destroy_experts")
        (tmp_path / "hold_launch").touch()
        try:
            running = pool.submit(call, client, "a")
            eventually(lambda: count(tmp_path, "launch") > launches)
            with Connection(client.address) as raw:
                unload = raw.channel.unary_unary(SERVICE + "UnloadModel").future(field(1, b"a"))
                eventually(lambda: not client.models())
                with pytest.raises(expertd.Error, match="NOT_FOUND"):
                    call(client, "a", door="unary")
                assert not unload.done()
            assert count(tmp_path, "destroy_experts") == destroyed
        finally:
            (tmp_path / "hold_launch").unlink()
        assert torch.equal(running.result(), expected["a"])
        eventually(lambda: count(tmp_path, "destroy_experts") == destroyed + 1)


def test_a_paused_call_keeps_its_model(root, expected, tmp_path):
    log = tmp_path / "log"
    options = {"flags": ["--log_level=debug", "--cpu_threads=1"], "log_file": log}
    with launch(root, root / "big", **options) as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(client.moe_layer, X[:1].expand(12_000, -1), 0)
        eventually(lambda: "a long call pauses" in log.read_text())
        client.load_model("a")
        client.unload_model("big")
        assert_near(running.result(), expected["big"][:1].expand(12_000, -1), 1e-2)
        assert torch.equal(call(client, "a"), expected["a"])
    assert re.search(r'a long call ends.*unloaded "big"', log.read_text(), re.DOTALL)


def test_host_memory_and_metrics_go_with_the_model(root):
    def resident():
        return int(re.search(r"RssAnon:\s*(\d+)", status.read_text())[1]) << 10

    with launch(root, flags=[PORTABLE, "--budget_mib=cpu=40"], log_file=os.devnull) as client:
        status, raw = Path(f"/proc/{client.pid}/status"), Connection(client.address)
        before = resident()
        for name, other in (("big", "big2"), ("big2", "big")):
            client.load_model(name)
            call(client, name)
            assert resident() > before + 16 * MIB
            assert raw.call("GetMetrics").count(b"\x12%c%s" % (len(name), name.encode())) == 19
            with pytest.raises(expertd.Error, match=r"EXHAUSTED.*--budget_mib.*of other models"):
                client.load_model(other)
            client.unload_model(name)
            assert resident() < before + 8 * MIB
            assert b"big" not in raw.call("GetMetrics")
            assert str(root) not in Path(f"/proc/{client.pid}/maps").read_text()


def test_models_share_a_budget(root, mock_modules):
    # It holds two layers, a workspace and a small cache.
    options = {"devices": "mock:0,cpu", "flags": [mock_modules, PORTABLE, "--budget_mib=49"]}
    many = X.new_ones(400, 64)
    with launch(root, root / "big", **options) as client:
        client.moe_layer(many, 0)
        client.load_model("big2")
        assert homes(client) == {"big": ["mock:0"] * 2, "big2": ["cached"] * 2}
        with pytest.raises(expertd.Error, match=r"RESOURCE_EXHAUSTED.*workspace.*--budget_mib"):
            client.moe_layer(many, 0)
        client.unload_model("big2")
        client.moe_layer(many, 0)
        client.unload_model("big")
        assert client.devices()[0].free_bytes == client.devices()[0].total_bytes


def test_first_models_are_planned_together(root, mock_modules, tmp_path):
    models, flags = (root / "big", root / "big2"), [mock_modules, PORTABLE, "--budget_mib=40"]
    with pytest.raises(expertd.Error, match="2 of 4 layers are left over"):
        launch(None, *models, devices="mock:0", flags=flags, log_file=os.devnull)
    assert count(tmp_path, "store") == 0
    flags.append("--placement=mock:0=1")
    with launch(None, *models, devices="mock:0,cpu", flags=flags) as client:
        assert homes(client) == {name: ["cpu", "mock:0"] for name in ("big", "big2")}


def test_caches_share_a_budget(gpu, root, expected):
    flags = ["--budget_mib=18", "--stream_tokens=3"]
    with launch(root, root / "big", root / "big2", devices=[gpu, "cpu"], flags=flags) as client:
        assert homes(client) == {name: ["cached"] * 2 for name in ("big", "big2")}
        before = call(client, "big2")
        client.unload_model("big2")
        assert_near(call(client, "big"), expected["big"], 1e-2)
        client.load_model("big2")
        report = expertd.Report()
        assert torch.equal(call(client, "big2", report=report), before)
        assert "cached.fused_moe" in report.kernels


def test_shards_of_several_models(root, expected):
    def shard(index):
        return launch(root, root / "a", root / "b", flags=[f"--shard={index}/2"])

    with (
        shard(0) as first,
        shard(1) as second,
        shard(1) as replica,
        expertd.connect([first.address, second.address, replica.address]) as client,
    ):
        assert [(m.name, m.layers[0].experts.experts) for m in client.models()] == [
            ("a", 8),
            ("b", 8),
        ]
        with pytest.raises(expertd.Error, match=r'INVALID_ARGUMENT.*names no model.*"a", "b"'):
            client.moe_layer(X, 0)
        second.unload_model("b")
        for name in "bbbbaa":
            assert_near(call(client, name), expected[name], 1e-2)
        replica.unload_model("b")
        with pytest.raises(expertd.Error, match="NOT_FOUND"):
            call(client, "b")
        for daemon in (second, replica):
            daemon.load_model("b")
        assert_near(call(client, "b"), expected["b"], 1e-2)
