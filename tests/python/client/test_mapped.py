"""Mapped launches on a real GPU. tests/ordered/mapped_test.cc and adoption_test.cc need none."""

import os
import re
import signal
import time
import urllib.request

import mps
import pytest
import reference
import torch
from daemons import eventually
from families import CASES, make_model, save_as_published
from quantised_checkpoints import FORMATS
from reference import HIDDEN, randn

import expertd

not_under_mps = pytest.mark.skipif(mps.active(), reason="under MPS this could harm other processes")
# Between them: shared experts with and without a gate, biases, latent projections, a router with
# an input of its own, weighted inputs, and every weight format.
MODELS = ["qwen1.5", "deepseek-v3", "gpt-oss", "llama-4-text", "gemma-4-text", "nemotron-3-super"]
MODELS += ["fp8-blocks", "mxfp4", "int4-zero-points", "nvfp4", "mxfp8", "int8", "int4-gptq-ordered"]


def launch(model, **options):
    return expertd.launch(devices="cuda:0", model=model, launch="mapped", timeout=20, **options)


@pytest.fixture(scope="module")
def gpu_torch(cuda):
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")


@pytest.fixture(scope="module")
def mapped(gpu_torch, checkpoint):
    with launch(checkpoint) as own:
        yield own


def tokens(count, hidden=HIDDEN, seed=0):
    return randn(count, hidden, dtype=torch.bfloat16, seed=seed).cuda()


def capture(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, work()


def finish(client):
    torch.cuda.synchronize()
    client.check()


def save(name, folder):
    if name in FORMATS:
        FORMATS[name].save(folder)
        return folder
    return save_as_published(make_model(CASES[name]), CASES[name], folder / "model")


def test_a_launch_mode_is_checked(client):
    with pytest.raises(expertd.Error, match='launch is "fast", but must be auto, mapped or served'):
        expertd.connect(client.address, launch="fast")
    with expertd.connect(client.address, launch="served") as served:
        assert not served.map_layer(0, 0)
    with expertd.connect(client.addresses[1]) as remote:
        assert not remote.map_layer(0, 0)


@not_under_mps
@pytest.mark.parametrize("name", MODELS)
def test_the_served_bits_with_or_without_a_daemon(name, gpu_torch, tmp_path):
    folder, address, log = save(name, tmp_path), f"unix:{tmp_path}/s", tmp_path / "log"

    def run(client, **options):
        results = []
        for count in (1, 3, 16, 70, 2100):
            x = tokens(count, layer.hidden)
            extra = {"router_input": x.flip(0)} if name.startswith("gemma") else {}
            y, weights, ids = client.moe_layer(
                x, layer.layer, return_routing=True, **extra, **options
            )
            x = x[:, : layer.experts.hidden]
            ref = expertd.LayerRef(layer.layer)
            results += [y, weights, ids, client.fused_moe(x, ref, weights, ids, **options)]
        finish(client)
        return results

    with launch(folder, listen=address) as first:
        client = expertd.connect(address, launch="mapped")
        layer = client.models()[0].layers[-1]
        expected = run(first)
        assert client.map_layer(layer.layer, 0)
        os.kill(first.pid, signal.SIGKILL)
    with client:
        assert all(map(torch.equal, run(client, stream_ordered=True), expected))
        with launch(folder, listen=address, log_file=log) as second:
            assert "adopted 1 of the 1 layers" in log.read_text()
            assert all(map(torch.equal, run(second), expected))
            assert all(map(torch.equal, run(second, stream_ordered=True), expected))


def test_a_new_daemon_adopts_only_what_it_has_verified(gpu_torch, tmp_path):
    address, log = f"unix:{tmp_path}/s", tmp_path / "log"
    (folder := tmp_path / "tiny").mkdir()
    reference.write_checkpoint(folder)
    with launch(folder, listen=address):
        client = expertd.connect(address, launch="mapped")
        assert client.map_layer(0, 0)
    x = tokens(2)
    with client, launch(folder, listen=address, log_file=log, flags="--dtype=f16") as second:
        assert "adopted 0 of the 1 layers" in log.read_text()
        reference.assert_near(second.moe_layer(x.half(), 0), reference.moe_layer(x)[0], 1e-2)


def test_graphs_take_no_ring_and_replay_side_by_side(gpu_torch, checkpoint):
    with launch(checkpoint, flags="--max_lease_rings=1") as client:
        inputs = [tokens(count) for count in range(1, 9)]
        # The first capture maps the layer.
        graphs = [capture(lambda x=x: client.moe_layer(x + 1, 0) * 2) for x in inputs]
        streams = [torch.cuda.Stream() for _ in graphs]
        for seed in range(3):
            for x in inputs:
                x.copy_(tokens(len(x), seed=seed))
            torch.cuda.synchronize()
            for (graph, _), stream in zip(graphs, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
            finish(client)
            expected = [client.moe_layer(x + 1, 0) * 2 for x in inputs]
            assert all(map(torch.equal, (y for _, y in graphs), expected))
    # They keep the weights.
    graph, y = graphs[-1]
    y.zero_()
    graph.replay()
    assert torch.equal(y, expected[-1])


def test_reports_do_not_spoil_a_long_capture(mapped):
    x = tokens(2)

    def slowly():
        y = mapped.moe_layer(x, 0)
        time.sleep(2.5)
        return mapped.moe_layer(y, 0)

    graph, y = capture(slowly)
    graph.replay()
    assert torch.equal(y, mapped.moe_layer(mapped.moe_layer(x, 0), 0))


def test_in_place_in_views_and_in_regions(mapped):
    x = tokens(5)
    expected = mapped.moe_layer(x, 0)
    own = x.clone()
    mapped.moe_layer(own, 0, out=own, stream_ordered=True)
    wide = mapped.empty((5, 2 * HIDDEN + 1), x.dtype, "cuda").zero_()
    wide[:, 1 : HIDDEN + 1] = x
    mapped.moe_layer(wide[:, 1 : HIDDEN + 1].clone(), 0, out=wide[:, -HIDDEN:], stream_ordered=True)
    unaligned = mapped.moe_layer(wide[:, 1 : HIDDEN + 1], 0, stream_ordered=True)
    assert mapped.moe_layer(x[:0], 0, stream_ordered=True).shape == (0, HIDDEN)
    finish(mapped)
    assert all(torch.equal(y, expected) for y in (own, wide[:, -HIDDEN:], unaligned))


def test_scratch_is_torchs(mapped):
    x = tokens(4096)
    out = torch.empty_like(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mapped.moe_layer(x, 0, out=out, stream_ordered=True)
    assert torch.cuda.max_memory_allocated() > before == torch.cuda.memory_allocated()


@pytest.mark.parametrize("count", [2, 700])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_bad_id_fails_its_own_call(mapped, count, dtype):
    x, layer = tokens(count), expertd.LayerRef(0)
    weights, good = mapped.route_layer(x, 0)
    ids = good.clone()
    graph, (y, other) = capture(
        lambda: [mapped.fused_moe(x, layer, weights, each, out_dtype=dtype) for each in (ids, good)]
    )
    expected = mapped.fused_moe(x, layer, weights, good, out_dtype=dtype)
    for _ in range(2):
        ids[count - 1, 1] = 300
        graph.replay()
        cause = rf"topk_ids\[{count - 1},1\] is 300, but these weights have 8 experts"
        with pytest.raises(expertd.Error, match=cause):
            finish(mapped)
        assert y.isnan().all() and torch.equal(other, expected)
        ids.copy_(good)
        graph.replay()
        finish(mapped)
        assert torch.equal(y, expected)


@pytest.mark.parametrize(("count", "replays"), [(7, 5), (3000, 6)])
def test_replays_feed_the_metrics(gpu_torch, checkpoint, tmp_path, count, replays):
    """Of 3000 tokens each call samples a third, so six replays count every token as often."""

    def metric(series):
        port = re.search(r"metrics on port (\d+)", (tmp_path / "log").read_text())[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics") as page:
            found = re.search(rf"^expertd_{series} (\S+)$", page.read().decode(), re.MULTILINE)
        return float(found[1]) if found else 0

    flags = ["--expert_sample=0", "--metrics_port=0", "--monitor_host=127.0.0.1"]
    with launch(checkpoint, flags=flags, log_file=tmp_path / "log") as client:
        x = tokens(count)
        graph, (_, _, ids) = capture(lambda: client.moe_layer(x, 0, return_routing=True))
        before = metric('tokens_total{op="MoeLayer"}')
        for _ in range(replays):
            graph.replay()
        finish(client)
        eventually(lambda: metric('mapped_calls_total{op="MoeLayer"}') == replays)
        time.sleep(1.5)  # That report may have caught the last call half counted.
        assert metric('tokens_total{op="MoeLayer"}') - before == count * replays
        for expert, picks in enumerate(ids.flatten().bincount().tolist()):
            assert metric(f'expert_tokens_total{{expert="{expert}",layer="0"}}') == picks * replays


def test_a_mapped_model_is_not_unloaded(gpu_torch, checkpoint):
    with launch(checkpoint, flags=f"--model_root={checkpoint.parent}") as admin:
        with expertd.connect(admin.address, launch="mapped") as client:
            client.moe_layer(tokens(1), 0, stream_ordered=True)
            with pytest.raises(
                expertd.Error, match=rf"mapped by lease \d+ \(process {os.getpid()}"
            ):
                admin.unload_model("tiny")
        admin.unload_model("tiny")
