"""Health, metrics and logs, as an operator's tools read them."""

import gzip
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import grpc
import pytest
import reference
import torch
from daemons import eventually
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet
from google.protobuf.wrappers_pb2 import BytesValue
from prometheus_client.parser import text_string_to_metric_families

import expertd
from expertd import _programs

MONITORS = ["--monitor_host=127.0.0.1", "--health_port=0", "--metrics_port=0"]
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
AWKWARD = 'a"b\\c\n{d}%s'


def port(log, name):
    return eventually(lambda: re.search(rf"{name} on port (\d+)", log.read_text()))[1]


def rpc(target, method, request=b""):
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary(method)(request, timeout=30)


def health(target):
    """Liveness and readiness."""
    requests = (b"\x0a%c%s" % (len(name), name) for name in (b"liveness", b"readiness"))
    return tuple(rpc(target, "/grpc.health.v1.Health/Check", request) for request in requests)


@contextmanager
def mock_daemon(folder, *flags):
    """On the mock GPU, which files in `folder` control. It does not wait for the start."""
    modules = _programs.path("expertd").resolve().parents[1] / "lib"
    for module in [*modules.glob("expertd/*.so"), *modules.glob("expertd-test/*.so")]:
        (folder / module.name).symlink_to(module)
    command = [_programs.path("expertd"), "--devices=mock:0", f"--module_dir={folder}", *MONITORS]
    command += [f"--listen=unix:{folder}/s", *flags]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            yield process, f"127.0.0.1:{port(folder / 'log', 'health')}"
        finally:
            process.kill()


def test_health_follows_the_load_and_the_stop(tmp_path, checkpoint):
    (tmp_path / "hold_store").touch()
    with mock_daemon(tmp_path, f"--model={checkpoint}") as (process, target):
        assert health(target) == (SERVING, NOT_SERVING)
        (tmp_path / "hold_store").unlink()
        eventually(lambda: health(target) == (SERVING, SERVING))
        assert health(f"unix:{tmp_path}/s") == (SERVING, SERVING)
        for method in (
            "/expertd.v1.Expertd/ListModels",
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        ):
            with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
                rpc(target, method)

        (tmp_path / "hold_wait").touch()
        with expertd.connect(f"unix:{tmp_path}/s") as client:
            with pytest.raises(expertd.Error, match="DEADLINE"):
                client.topk_softmax(torch.zeros(1, 4), 1, timeout=0.5)
            process.terminate()
            eventually(lambda: health(target) == (SERVING, NOT_SERVING))
            (tmp_path / "hold_wait").unlink()
            assert process.wait(60) == 0


def test_reflection_describes_health(client):
    """As grpcurl does, it learns the messages from the daemon and then calls the method."""
    with grpc.insecure_channel(client.address) as channel:
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        symbol = b"grpc.health.v1.Health"
        [reply] = reflect(iter([b"\x22%c%s" % (len(symbol), symbol)]), timeout=30)
    fields = {each.field_number: each.data for each in UnknownFieldSet(Empty.FromString(reply))}
    pool = DescriptorPool()
    pool.AddSerializedFile(BytesValue.FromString(fields[4]).value)
    check = pool.FindMethodByName("grpc.health.v1.Health.Check")
    request = GetMessageClass(check.input_type)(service="liveness").SerializeToString()
    answer = rpc(client.address, "/grpc.health.v1.Health/Check", request)
    assert "SERVING" in str(GetMessageClass(check.output_type).FromString(answer)).split()


def ask_metrics_port(host, number, method="GET", path="/metrics", **headers):
    with closing(http.client.HTTPConnection(host, int(number), timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


@pytest.mark.parametrize(("host", "reached"), [("0.0.0.0", ["127.0.0.1", "::1"]), ("::1", ["::1"])])
def test_monitors_listen_on_ipv6(tmp_path, host, reached):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6")
    with mock_daemon(tmp_path, f"--monitor_host={host}"):
        for each in reached:
            assert b"expertd_info" in ask_metrics_port(each, port(tmp_path / "log", "metrics"))[1]
        assert health(f"[::1]:{port(tmp_path / 'log', 'health')}")[0] == SERVING


def test_metrics_port_compresses_refuses_and_outlasts_idle_clients(tmp_path):
    with mock_daemon(tmp_path), ExitStack() as stack:
        address = "127.0.0.1", int(port(tmp_path / "log", "metrics"))
        # More than the port ever keeps.
        idle = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(300)]
        status, packed = ask_metrics_port(*address, **{"Accept-Encoding": "gzip"})
        assert status == 200 and b"expertd_info" in gzip.decompress(packed)
        assert idle[0].recv(1) == b""
        assert ask_metrics_port(*address, "HEAD") == (200, b"")
        assert ask_metrics_port(*address, "POST")[0] == 405
        assert ask_metrics_port(*address, path="/")[0] == 404


def test_stuck_probe_is_not_alive(tmp_path):
    (tmp_path / "hold_launch").touch()
    with mock_daemon(tmp_path, "--stuck_seconds=1") as (process, target):
        eventually(lambda: health(target) == (NOT_SERVING, NOT_SERVING))
        assert process.wait(60) == 1


def test_device_that_fails_while_idle_ends_the_daemon(tmp_path):
    with mock_daemon(tmp_path) as (process, target):
        eventually(lambda: health(target) == (SERVING, SERVING))
        (tmp_path / "fail_describe").touch()
        assert process.wait(60) == 1
    assert "mock:0 has failed: the card has left the bus" in (tmp_path / "log").read_text()


def test_illegal_access_on_a_gpu_ends_the_daemon(cuda, tmp_path):
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        pytest.skip("under MPS the fault would end other processes")
    with mock_daemon(tmp_path, "--devices=stray:0") as (process, target):
        eventually(lambda: health(target) == (SERVING, SERVING))
        with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
            watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=60)
            assert next(watch) == SERVING
            with expertd.connect(f"unix:{tmp_path}/s") as client:
                with pytest.raises(expertd.Error, match="UNAVAILABLE"):
                    client.moe_sum(torch.ones(4, 2, 64))
                assert next(watch) == NOT_SERVING
        assert process.wait(60) == 1
    assert "illegal memory access" in (tmp_path / "log").read_text()


@pytest.fixture
def watched(tmp_path, checkpoint):
    """A daemon that counts every call's experts, and a way to scrape it."""
    log = tmp_path / "log"
    flags = [*MONITORS, "--expert_sample=1", f"--model_name={AWKWARD}", "--max_total_mib=64"]
    with expertd.launch(devices="cpu", model=checkpoint, flags=flags, log_file=log) as client:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def scrape():
            with opener.open(f"http://127.0.0.1:{port(log, 'metrics')}/metrics") as page:
                families = list(text_string_to_metric_families(page.read().decode()))
            samples = [sample for family in families for sample in family.samples]
            return {(each.name, *each.labels.values()): each.value for each in samples}

        yield client, scrape


def test_metrics_count_what_happened(watched):
    client, scrape = watched
    # Before any call, whose staging would be given back at some later time.
    region = client.empty(1000, torch.uint8)
    used = scrape()["expertd_resource_used", "bytes"]
    del region
    assert scrape()["expertd_resource_used", "bytes"] == used - 1000

    x = reference.randn(7, reference.HIDDEN, dtype=torch.bfloat16)
    for door in ("unary", "stream", "ring"):
        _, _, ids = client.moe_layer(x, 0, return_routing=True, door=door)
        with pytest.raises(expertd.Error):
            client.moe_layer(x, 9, door=door)
    metrics = scrape()
    assert metrics["expertd_calls_total", "MoeLayer"] == 6
    assert metrics["expertd_errors_total", "NOT_FOUND", "MoeLayer"] == 3
    assert metrics["expertd_tokens_total", "MoeLayer"] == 21
    assert metrics["expertd_batch_calls_sum", "MoeLayer"] == 3
    assert metrics["expertd_queue_seconds_count", "MoeLayer"] == 3
    assert (
        0
        < metrics["expertd_device_seconds_sum", "MoeLayer"]
        < metrics["expertd_device_busy_seconds_total", "cpu"]
    )
    counted = [
        metrics["expertd_expert_tokens_total", str(e), "0"] for e in range(reference.EXPERTS)
    ]
    assert counted == (3 * ids.flatten().bincount(minlength=reference.EXPERTS)).tolist()
    assert metrics["expertd_model_bytes", AWKWARD] == client.models()[0].bytes
    assert metrics["expertd_resource_limit", "bytes"] == 64 << 20

    dashboard = json.loads((Path(__file__).parents[3] / "deploy/dashboard.json").read_text())
    queried = set(re.findall(r"expertd_(?!cache_)\w+", json.dumps(dashboard)))
    assert len(queried) > 10 and queried <= {name for name, *_ in metrics}


def test_top_shows_the_load_and_the_balance(watched):
    client, _ = watched
    x = reference.randn(500, reference.HIDDEN, dtype=torch.bfloat16)
    ids = torch.tensor([[5, 2]] * 500, dtype=torch.int32)
    ids[1::2, 1] = -1
    command = [_programs.path("expertctl"), f"--address={client.address}", "top", "--count=1"]
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as top:
        while top.poll() is None:
            client.fused_moe(x, expertd.LayerRef(0), torch.ones(500, 2), ids)
            time.sleep(0.01)
        load = json.load(top.stdout)
    (op,) = (op for op in load["ops"] if op["op"] == "FusedMoe")
    assert op["tokens_per_s"] == pytest.approx(500 * op["calls_per_s"], rel=0.5)
    assert load["resources"]["leases"] == 1 and load["devices"][0]["busy"] > 0
    imbalance = pytest.approx(reference.EXPERTS * 2 / 3, rel=0.05)
    (layer,) = load["layers"]
    assert layer.pop("sampled") % 750 == 0 and 1 < layer.pop("noise") < 1.6
    assert layer == {
        "layer": 0,
        "imbalance": imbalance,
        "unused": reference.EXPERTS - 2,
        "busiest": [5, 2],
    }
    assert "BUSIEST/MEAN" in subprocess.check_output([*command, "--interval=10ms"], text=True)


def test_top_does_not_take_a_small_sample_for_imbalance(watched):
    client, _ = watched
    client.moe_layer(reference.randn(1, reference.HIDDEN, dtype=torch.bfloat16), 0)
    command = [_programs.path("expertctl"), f"--address={client.address}", "top", "--count=1"]
    shown = subprocess.check_output([*command, "--interval=10ms"], text=True)
    assert re.search(r"^0 +2 +within noise +- +-", shown, re.MULTILINE), shown


# The second has more ids than a sample has room for.
@pytest.mark.parametrize(("tokens", "tolerance"), [(2048, 0), (100_000, 0.05)])
def test_experts_are_counted_over_the_whole_call(watched, tokens, tolerance):
    client, scrape = watched
    ids = torch.randint(reference.EXPERTS, (tokens, 2), generator=torch.Generator().manual_seed(0))
    ids[: tokens // 4] = torch.tensor([1, 5])
    x = torch.zeros(1, reference.HIDDEN, dtype=torch.bfloat16).expand(tokens, -1)
    client.fused_moe(x, expertd.LayerRef(0), torch.ones(tokens, 2), ids)
    metrics = scrape()
    counted = [
        metrics["expertd_expert_tokens_total", str(e), "0"] for e in range(reference.EXPERTS)
    ]
    assert counted == pytest.approx(ids.flatten().bincount().tolist(), rel=tolerance)
    assert (metrics["expertd_expert_sampled_ids_total", "0"] == 2 * tokens) == (tolerance == 0)


def test_json_log_keeps_text_as_text(tmp_path):
    log = tmp_path / "log"
    listen = [f"unix:{tmp_path}/{AWKWARD}"]
    with expertd.launch(
        devices="cpu", listen=listen, flags=["--log_format=json"], log_file=log
    ) as client:
        os.kill(client.pid, signal.SIGTERM)
    with pytest.raises(expertd.Error):
        expertd.launch(
            devices="cpu",
            model=tmp_path / AWKWARD,
            flags=["--log_format=json"],
            log_file=tmp_path / "failed",
        )
    started, failed = (
        [json.loads(line) for line in path.read_text().splitlines()]
        for path in (log, tmp_path / "failed")
    )
    assert any(listen[0] in line["message"] and line["level"] == "info" for line in started)
    assert failed[-1]["level"] == "critical" and list(failed[-1]) == ["time", "level", "message"]
