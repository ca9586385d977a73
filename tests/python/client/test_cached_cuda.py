"""Mapped launches on cached experts, on a real GPU. The same protocol runs on the mock driver in
tests/ordered, and served calls in tests/python/models.
"""

import json
import os
import signal
import time

import mps
import pytest
import torch
from daemons import eventually
from families import CASES, make_model, save_as_published
from quantised_checkpoints import FORMATS
from reference import assert_near, randn
from safetensors.torch import save_file

import expertd

not_under_mps = pytest.mark.skipif(mps.active(), reason="under MPS this could harm other processes")
HIDDEN, WIDTH, EXPERTS, TOP_K, LAYERS = 512, 256, 32, 4, 8
# The experts take 192 MiB, and about a third of them are cached.
FLAGS = ["--budget_mib=96", "--reserve_tokens=256"]
MODELS = ["qwen1.5", "deepseek-v3", "gpt-oss", "llama-4-text", "nemotron-3-super"]
MODELS += ["fp8-blocks", "mxfp4", "int4-zero-points", "nvfp4", "mxfp8", "int8", "int4-gptq-ordered"]


@pytest.fixture(scope="module")
def model(cuda, tmp_path_factory):
    """Its folder, and a function that gives a layer's routed sum in f32."""
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    folder = tmp_path_factory.mktemp("cached")
    config = {"model_type": "qwen3_moe", "num_hidden_layers": LAYERS, "hidden_size": HIDDEN}
    config |= {"moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    (folder / "config.json").write_text(json.dumps(config))
    w13 = randn(LAYERS, EXPERTS, 2 * WIDTH, HIDDEN, dtype=torch.bfloat16, seed=1, scale=0.05)
    w2 = randn(LAYERS, EXPERTS, HIDDEN, WIDTH, dtype=torch.bfloat16, seed=2, scale=0.05)
    tensors = {}
    for layer in range(LAYERS):
        block = f"model.layers.{layer}.mlp"
        tensors[f"{block}.gate.weight"] = randn(EXPERTS, HIDDEN, dtype=torch.bfloat16, seed=layer)
        for e in range(EXPERTS):
            matrices = *w13[layer, e].chunk(2), w2[layer, e]
            for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
                tensors[f"{block}.experts.{e}.{name}_proj.weight"] = matrix.clone()
    save_file(tensors, folder / "model.safetensors")
    w13, w2 = w13.cuda().float(), w2.cuda().float()

    def expected(layer, x, weights, ids):
        gate, up = torch.einsum("th,eih->tei", x.float(), w13[layer]).chunk(2, -1)
        shares = torch.zeros(len(x), EXPERTS, device="cuda").scatter_add_(1, ids.long(), weights)
        h = torch.nn.functional.silu(gate) * up * shares[..., None]
        return torch.einsum("tei,ehi->th", h, w2[layer])

    return folder, expected


def launch(folder, *flags, **options):
    options = {"launch": "mapped", "timeout": 20} | options
    return expertd.launch(devices="cuda:0,cpu", model=folder, flags=[*FLAGS, *flags], **options)


def inputs(tokens):
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device="cuda").bfloat16(), weights, ids.int()


def unused_bytes():
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


class Pass:
    """A graph of all layers."""

    def __init__(self, client, tokens):
        self.client, self.inputs = client, inputs(tokens)
        x, *picks = self.inputs
        client.fused_moe(x, expertd.LayerRef(0), *picks, stream_ordered=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.outs = [client.fused_moe(x, expertd.LayerRef(n), *picks) for n in range(LAYERS)]
        self.graph = graph

    def start(self):
        for tensor, fresh in zip(self.inputs, inputs(len(self.inputs[0])), strict=True):
            tensor.copy_(fresh)
        self.graph.replay()

    def check(self, expected):
        torch.cuda.synchronize()
        self.client.check()
        for layer, out in enumerate(self.outs):
            assert_near(out, expected(layer, *self.inputs), 6e-3)

    def fails(self, code):
        torch.cuda.synchronize()
        with pytest.raises(expertd.Error, match="capture any graph") as caught:
            self.client.check()
        assert caught.value.code == code
        assert self.outs[-1].isnan().all()


@pytest.mark.parametrize("stream_tokens", ["auto", "1", "off"])
def test_graphs_and_served_calls_share_the_cache(model, stream_tokens):
    folder, expected = model
    with launch(folder, f"--stream_tokens={stream_tokens}") as client:
        assert {layer.stream_device for layer in client.models()[0].layers} == {"cuda:0"}
        # The last is longer than a mailbox.
        passes = [Pass(client, tokens) for tokens in (1, 2, 8, 100, 600)]
        for turn in range(6):
            for each in passes:
                each.start()
                each.check(expected)
            x, *picks = given = inputs(7**turn % 300)
            served = client.fused_moe(x, expertd.LayerRef(turn), *picks)
            assert_near(served, expected(turn, *given), 6e-3)


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_layer_agrees_with_a_resident_one(name, model, tmp_path):
    if name in FORMATS:
        FORMATS[name].save(folder := tmp_path)
    else:
        folder = save_as_published(make_model(CASES[name]), CASES[name], tmp_path / "model")
    # With the CPU first, every layer lies in host memory.
    with (
        expertd.launch(devices="cuda:0", model=folder) as resident,
        expertd.launch(devices="cpu,cuda:0", model=folder, launch="mapped", timeout=20) as cached,
    ):
        layer = cached.models()[0].layers[-1]
        assert layer.stream_device == "cuda:0"
        for device in ("cpu", None):
            for tokens in (1, 3, 16, 40):
                x = randn(tokens, layer.hidden, dtype=torch.bfloat16, seed=tokens).cuda()
                ours = cached.moe_layer(x, layer.layer, stream_ordered=True, device=device)
                assert_near(ours, resident.moe_layer(x, layer.layer), 1e-2)
        cached.check()


def test_streams_take_turns_at_a_mailbox(model):
    folder, expected = model
    with launch(folder) as client:
        passes = {torch.cuda.Stream(): Pass(client, tokens) for tokens in (1, 8, 100)}
        torch.cuda.synchronize()
        for _ in range(10):
            for stream, each in passes.items():
                with torch.cuda.stream(stream):
                    each.start()
            for each in passes.values():
                each.check(expected)


def test_a_bad_id_fails_only_its_call(model):
    folder, expected = model
    with launch(folder) as client:
        x, weights, ids = inputs(600)
        ids[500, 2] = EXPERTS
        out = client.fused_moe(x, expertd.LayerRef(1), weights, ids, stream_ordered=True)
        assert out.isnan().all()
        with pytest.raises(expertd.Error, match=r"topk_ids\[500,2\] is 32"):
            client.check()
        (each := Pass(client, 3)).start()
        each.check(expected)


@not_under_mps
def test_a_killed_daemon_fails_calls_and_leaves_its_room_to_the_next(model, tmp_path):
    folder, expected = model
    address = f"unix:{tmp_path}/s"
    with launch(folder, listen=address) as first:
        client = expertd.connect(address, launch="mapped", timeout=20)
        passes = [Pass(client, tokens) for tokens in (1, 2, 8, 100, 600)]
        for _ in range(50):
            passes[2].start()
        os.kill(first.pid, signal.SIGKILL)
    with client:
        for each in passes:
            each.start()
            each.fails("UNAVAILABLE")
        expected(0, *inputs(8))  # So that cuBLAS has its memory.
        before = unused_bytes()
        with launch(folder, listen=address, log_file=tmp_path / "log") as second:
            assert f"adopted {LAYERS} of the {LAYERS} layers" in (tmp_path / "log").read_text()
            (fresh := Pass(client, 8)).start()
            fresh.check(expected)
            passes[0].start()
            passes[0].fails("UNAVAILABLE")
            os.kill(second.pid, signal.SIGKILL)
        # The second cache goes back too, though a graph still has its link. That takes 64 MiB.
        eventually(lambda: unused_bytes() > before - (32 << 20))


@not_under_mps
def test_a_stopped_daemon_holds_the_stream_only_until_the_timeout(model):
    folder, expected = model
    with launch(folder) as daemon, expertd.connect(daemon.address, timeout=1) as client:
        each = Pass(client, 2)
        torch.cuda.synchronize()
        os.kill(daemon.pid, signal.SIGSTOP)
        try:
            time.sleep(0.05)
            each.start()
            each.fails("DEADLINE_EXCEEDED")
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        (fresh := Pass(client, 2)).start()
        fresh.check(expected)
