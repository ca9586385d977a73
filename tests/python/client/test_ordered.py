"""Served stream-ordered calls and CUDA graphs. tests/ordered/ordered_test.cc needs no GPU."""

import gc
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mps
import pytest
import reference
import torch
from reference import HIDDEN, assert_near, assert_routing, randn

import expertd
from expertd.integrations._remote import Remote

TIMEOUT = 20.0  # It also bounds each wait on the GPU.
not_under_mps = pytest.mark.skipif(mps.active(), reason="under MPS this could harm other processes")


@pytest.fixture(scope="module", autouse=True)
def served() -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EXPERTD_LAUNCH", "served")
        yield


@pytest.fixture(scope="module", params=["the same GPU", "the CPU"])
def devices(request: pytest.FixtureRequest, cuda: str) -> str:
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return cuda if request.param == "the same GPU" else "cpu"


@pytest.fixture(scope="module")
def daemon(devices: str, checkpoint: Path) -> Iterator[expertd.Client]:
    listen = ["127.0.0.1:0"]
    with expertd.launch(devices=devices, model=checkpoint, listen=listen, timeout=TIMEOUT) as own:
        yield own


def tokens(count: int, seed: int = 0) -> torch.Tensor:
    return randn(count, HIDDEN, dtype=torch.bfloat16, seed=seed).cuda()


def capture(work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def finish(client: expertd.Client) -> None:
    torch.cuda.synchronize()
    client.check()


def assert_layer(y: torch.Tensor, x: torch.Tensor) -> None:
    assert_near(y, reference.moe_layer(x)[0], 1e-2)


def test_tensors_on_the_host_make_an_ordinary_call(client: expertd.Client) -> None:
    x = randn(3, HIDDEN, dtype=torch.bfloat16)
    assert_layer(client.moe_layer(x, 0, stream_ordered=True), x)
    with pytest.raises(expertd.Error, match="layer 5"):
        client.moe_layer(x, 5, stream_ordered=True)
    client.check()


def test_only_a_unix_socket_orders_streams(client: expertd.Client) -> None:
    with expertd.connect(client.addresses[1]) as remote:
        assert client.orders_streams and not remote.orders_streams
        remote.check()
    with pytest.raises(expertd.Error, match="closed"):
        remote.check()


@pytest.mark.parametrize("count", [0, 1, 200, 20_000])
@pytest.mark.parametrize("own_stream", [False, True])
def test_the_host_does_not_wait(daemon: expertd.Client, count: int, own_stream: bool) -> None:
    x, late = torch.zeros_like(tokens(count)), tokens(count)
    finish(daemon)
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        daemon.moe_sum(x[:, None], stream_ordered=True).neg()  # Makes the buffer.
        torch.cuda._sleep(500_000_000)
        x.copy_(late)
        y = daemon.moe_sum(x[:, None], scale=2.0, stream_ordered=True).neg()
        assert not torch.cuda.current_stream().query()
    finish(daemon)
    assert torch.equal(y, -2 * late)


def test_each_call_sees_the_last_ones_result(daemon: expertd.Client) -> None:
    x = torch.zeros(4, 1, 256, device="cuda")
    for _ in range(700):
        x = daemon.moe_sum(x + 1, stream_ordered=True)[:, None]
    finish(daemon)
    assert x.unique().tolist() == [700]


def test_views_and_several_outputs(daemon: expertd.Client) -> None:
    logits = randn(12, 9).cuda()
    for view in logits, logits.T, logits[:, ::2], logits[1:]:
        routing = daemon.topk_softmax(view, 3, stream_ordered=True)
        finish(daemon)
        assert_routing(routing, reference.topk_softmax(view, 3))
    x, wide = tokens(5), torch.zeros(5, 2 * HIDDEN, device="cuda")
    daemon.moe_layer(x, 0, out=wide[:, HIDDEN:], stream_ordered=True)
    finish(daemon)
    assert_layer(wide[:, HIDDEN:], x)
    assert not wide[:, :HIDDEN].any()


def test_a_graph_is_replayed_on_new_inputs(daemon: expertd.Client, devices: str) -> None:
    plain = tokens(3)
    shared = daemon.empty((2, 3, HIDDEN), plain.dtype, "cuda") if devices != "cpu" else None
    for x, out in [(plain, None), *([] if shared is None else [shared])]:
        graph, y = capture(lambda x=x, out=out: daemon.moe_layer(x, 0, out=out).float())
        # Often enough for the daemon to replay a graph of its own.
        for seed in range(40):
            x.copy_(tokens(3, seed))
            graph.replay()
            finish(daemon)
            assert torch.equal(y, daemon.moe_layer(x, 0, door="unary").float())
        assert_layer(y, x)


@pytest.mark.parametrize(("rows", "width"), [(1, 6), (1, 2048), (16, 2048), (64, 2048), (65, 2048)])
def test_calls_follow_each_other_in_a_graph(daemon: expertd.Client, rows: int, width: int) -> None:
    """The sizes take each way of copying. A matrix product may let its successor start early."""
    x, twice = torch.zeros(rows, 1, width, device="cuda"), 2 * torch.eye(rows, device="cuda")
    torch.mm(twice, x[:, 0])

    def steps() -> None:
        for _ in range(5):
            y = daemon.moe_sum(torch.mm(twice, x[:, 0] + 1)[:, None], scale=0.25)
            daemon.moe_sum(y[:, None], scale=2.0, out=x[:, 0])

    graph, _ = capture(steps)
    for _ in range(40):
        graph.replay()
    finish(daemon)
    assert x.unique().tolist() == [200]


@pytest.mark.parametrize("ordered", [False, True])
def test_torch_compile_captures_only_a_stream_ordered_call(
    daemon: expertd.Client, ordered: bool
) -> None:
    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def layer(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return -daemon.fused_moe(-x, expertd.LayerRef(0), weights, ids, stream_ordered=ordered)

    weights, ids = daemon.route_layer(tokens(2), 0)
    for seed in range(4):
        x = tokens(2, seed)
        y = layer(x, ids)
        finish(daemon)
        assert torch.equal(y, -daemon.fused_moe(-x, expertd.LayerRef(0), weights, ids))
    if ordered:
        layer(x, ids + 300)
    with pytest.raises(expertd.Error, match="topk_ids"):
        finish(daemon) if ordered else layer(x, ids + 300)


def test_graphs_replay_at_once_on_their_own_streams(daemon: expertd.Client) -> None:
    counters = [torch.full((2, 1, 64), 1000.0 * i, device="cuda") for i in range(3)]
    graphs = [capture(lambda x=x: daemon.moe_sum(x + 1, out=x[:, 0]))[0] for x in counters]
    streams = [torch.cuda.Stream() for _ in graphs]
    time.sleep(0.3)  # The daemon falls asleep.
    for _ in range(50):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    finish(daemon)
    assert [x.unique().tolist() for x in counters] == [[50], [1050], [2050]]


def test_graphs_that_are_freed_leave_their_rings(devices: str) -> None:
    with expertd.launch(devices=devices, flags=["--max_lease_rings=5"], timeout=TIMEOUT) as client:
        x = torch.ones(1, 1, 8, device="cuda")
        for scale in range(8):
            graph, y = capture(lambda scale=scale: client.moe_sum(x, scale=scale + 1.0))
            graph.replay()
            finish(client)
            assert y.unique().tolist() == [scale + 1]
            del graph
            gc.collect()


def test_streams_that_are_past_their_calls_leave_their_rings(devices: str) -> None:
    with expertd.launch(devices=devices, flags=["--max_lease_rings=4"], timeout=TIMEOUT) as client:
        x = torch.ones(1, 1, 8, device="cuda")
        finish(client)
        for scale in range(1, 9):
            with torch.cuda.stream(torch.cuda.Stream()):
                y = client.moe_sum(x, scale=float(scale), stream_ordered=True)
                # A call that blocked would raise at once.
                client.moe_layer(x[0], 0, stream_ordered=True)
            with pytest.raises(expertd.Error, match="model"):
                finish(client)
            assert y.unique().tolist() == [scale]


def test_without_a_ring_a_call_blocks_unless_it_is_captured(devices: str) -> None:
    with expertd.launch(devices=devices, flags=["--max_lease_rings=1"], timeout=TIMEOUT) as client:
        logits = randn(12, 9).cuda()
        for view in logits, logits.T:
            routing = client.topk_softmax(view, 3, stream_ordered=True)
            assert_routing(routing, reference.topk_softmax(view, 3))
        with (
            torch.cuda.graph(torch.cuda.CUDAGraph()),
            pytest.raises(expertd.Error, match="max_lease_rings"),
        ):
            client.topk_softmax(logits + 1, 3)


def test_a_failure_releases_the_stream_and_is_kept(daemon: expertd.Client) -> None:
    x, layer = tokens(2), expertd.LayerRef(0)
    weights, good = daemon.route_layer(x, 0)
    ids = good.clone()
    graph, y = capture(lambda: daemon.fused_moe(x, layer, weights, ids))
    for _ in range(10):
        for bad in 300, 400:
            ids[1, 0] = bad
            graph.replay()
        ids.copy_(good)
        graph.replay()
        with pytest.raises(expertd.Error, match=r"INVALID_ARGUMENT: topk_ids\[1,0\] is 300"):
            finish(daemon)
        daemon.check()
        assert_layer(y, x)
    daemon.moe_layer(x, 5, stream_ordered=True)
    with pytest.raises(expertd.Error, match="layer 5"):
        finish(daemon)


@pytest.mark.parametrize("count", [1, 200, 20_000])
@pytest.mark.parametrize("in_region", [False, True])
def test_a_failure_poisons_the_outputs_and_the_next_call_raises(
    daemon: expertd.Client, devices: str, count: int, in_region: bool
) -> None:
    x, layer = tokens(count), expertd.LayerRef(0)
    weights, good = daemon.route_layer(x, 0)
    ids, shape = good.clone(), (count, 2 * HIDDEN)
    shared = in_region and devices != "cpu"
    wide = (daemon.empty(shape, x.dtype, "cuda") if shared else x.new_empty(shape)).zero_()
    graph, y = capture(
        lambda: daemon.fused_moe(x, layer, weights, ids, out=wide[:, HIDDEN:]).clone()
    )
    # Often enough for the daemon to replay a graph of its own.
    for _ in range(20):
        ids[-1, 0] = 300
        graph.replay()
        assert y.isnan().all() and not wide[:, :HIDDEN].any()
        with pytest.raises(expertd.Error, match=r"an earlier stream-ordered call failed: topk_ids"):
            daemon.moe_layer(x, 0, stream_ordered=True)
        ids.copy_(good)
        graph.replay()
        finish(daemon)
        assert y.isfinite().all()
    y, weights, ids = daemon.moe_layer(
        x, 0, return_routing=True, device="cuda:9", stream_ordered=True
    )
    assert y.isnan().all() and weights.isnan().all() and (ids == -1).all()
    with pytest.raises(expertd.Error, match=r"an earlier stream-ordered call failed: .*cuda:9"):
        daemon.moe_layer(x.cpu(), 0)


def test_what_cannot_be_captured_is_named(daemon: expertd.Client) -> None:
    x = tokens(2)
    with expertd.connect(daemon.addresses[1]) as remote:
        assert_layer(remote.moe_layer(x, 0, stream_ordered=True), x)
        for client, options, cause in [
            (remote, {}, "Unix socket"),
            (daemon, {"report": expertd.Report()}, "report"),
            (daemon, {"out": torch.empty(2, HIDDEN)}, "not all on that GPU"),
        ]:
            with (
                torch.cuda.graph(torch.cuda.CUDAGraph()),
                pytest.raises(expertd.Error, match=cause),
            ):
                client.moe_layer(x + 1, 0, **options)


@not_under_mps
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda one: one.name)
def test_a_restart_makes_a_graph_stale(
    devices: str, checkpoint: Path, tmp_path: Path, ending: signal.Signals
) -> None:
    address, x = f"unix:{tmp_path}/s", tokens(2)

    def start() -> expertd.Client:
        return expertd.launch(devices=devices, model=checkpoint, listen=[address])

    with start() as first, expertd.connect(address, timeout=TIMEOUT) as client:
        graph, stale = capture(lambda: client.moe_layer(x, 0))
        torch.cuda._sleep(4_000_000_000)
        graph.replay()
        os.kill(first.pid, ending)
        with pytest.raises(expertd.Error, match="UNAVAILABLE"):
            finish(client)
        first.close()
        with start():
            client.check()
            fresh, y = capture(lambda: client.moe_layer(x, 0))
            for _ in range(2):
                stale.zero_()
                graph.replay()
                with pytest.raises(expertd.Error, match="capture it again"):
                    finish(client)
                assert stale.isnan().all()
                fresh.replay()
                finish(client)
                assert_layer(y, x)
    graph.replay()
    with pytest.raises(expertd.Error, match="closed"):
        finish(client)


@not_under_mps
def test_a_timeout_releases_the_stream(devices: str, checkpoint: Path) -> None:
    with expertd.launch(devices=devices, model=checkpoint, timeout=TIMEOUT) as client:
        x = tokens(2)
        graph, late = capture(lambda: client.moe_layer(x, 0, timeout=0.2))
        os.kill(client.pid, signal.SIGSTOP)
        try:
            time.sleep(0.1)
            graph.replay()
            with pytest.raises(expertd.Error, match="DEADLINE_EXCEEDED"):
                finish(client)
            assert late.isnan().all()
        finally:
            os.kill(client.pid, signal.SIGCONT)
        y = client.moe_layer(x, 0, stream_ordered=True)
        finish(client)
        assert_layer(y, x)


@not_under_mps
def test_ctrl_c_ends_a_wait_for_a_stream_that_waits(devices: str, checkpoint: Path) -> None:
    with expertd.launch(devices=devices, model=checkpoint, timeout=TIMEOUT) as client:
        remote = Remote(client, expertd.LayerRef(0), client.models()[0].layers[0].experts)
        x = tokens(2)
        remote.check(client.moe_layer(x, 0, stream_ordered=True))
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        os.kill(client.pid, signal.SIGSTOP)
        try:
            time.sleep(0.1)
            y = client.moe_layer(x, 0, stream_ordered=True)
            began = time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt):
                remote.check(y)
            assert time.monotonic() - began < 5
        finally:
            os.kill(client.pid, signal.SIGCONT)
            signal.signal(signal.SIGALRM, before)
        remote.check(y)
        assert_layer(y, x)


FRONTEND = """
import expertd, torch
with expertd.launch(devices="cuda:0", timeout=20) as client:
    x = client.empty((1, 1, 8), torch.float32, "cuda").fill_(3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = client.moe_sum(client.moe_sum(x, scale=2.0)[:, None], scale=2.0)
    graph.replay()
    print(y.unique().item(), client.moe_sum(x + 1).unique().item())
    client.check()
"""


@not_under_mps
@pytest.mark.parametrize("shared", [False, True], ids=["without MPS", "under MPS"])
def test_a_frontend_on_the_daemons_gpu_is_warned_once(cuda: str, shared: bool) -> None:
    if not torch.cuda.is_available() or (shared and not mps.available()):
        pytest.skip("no CUDA in torch, or no MPS")
    command = [*([sys.executable, mps.__file__] if shared else []), sys.executable, "-c", FRONTEND]
    variables = os.environ | {"PYTHONPATH": str(Path(expertd.__file__).parents[1])}
    variables.pop("EXPERTD_MPS_WARNING", None)
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert result.stdout == "12.0 4.0\n", result.stderr
    assert result.stderr.count("nvidia-cuda-mps-control -d") == (0 if shared else 1)
