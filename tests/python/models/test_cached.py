"""Served calls on cached layers. tests/ordered has the mapped ones, and tests/cache the cache's
own decisions."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from daemons import eventually
from families import CASES, layer_inputs, make_model, moe_blocks, run_block
from quantised_checkpoints import FORMATS, sized
from reference import assert_near

import expertd

FAMILIES = {
    "qwen1.5": sized("qwen1.5", num_experts=19),  # It has a gated shared expert.
    "llama-4": CASES["llama-4-text"],
    "gemma-4": CASES["gemma-4-text"],
    "nemotron": CASES["nemotron-3-super"],
}
# The other checkpoints store experts as one of these does.
DISTINCT_FORMATS = {
    "fp8-one-layer",
    "fp8-step",  # Its layers have different activations.
    "compressed-fp8-channel",
    "mxfp4",
    "nvfp4",
    "int8",
    "int4-zero-points",
    "int4-gptq-ordered",
    "mxfp8",
}
CHECKPOINTS = [
    *FAMILIES,
    *(
        pytest.param(name, marks=[] if name in DISTINCT_FORMATS else pytest.mark.slow)
        for name in FORMATS
    ),
]


def save(name, folder):
    if name in FORMATS:
        return FORMATS[name].save(folder)
    model = make_model(FAMILIES[name])
    model.save_pretrained(folder)
    return model


def launch(gpu, folder, *flags):
    """Every layer is cached, and a call of 20 tokens or more fetches all its misses."""
    flags = ["--reserve_tokens=32", "--stream_tokens=20", *flags]
    return expertd.launch(devices=["cpu", gpu], model=folder, flags=flags)


def check_both_devices(client, name, model):
    blocks = moe_blocks(model)
    layers = client.models()[0].layers
    for layer in layers[0], layers[-1]:
        assert (layer.stream_device, layer.stream_tokens) == (layer.experts.device, 20)
        # The CPU takes all; it takes the misses; they are fetched, in two slabs; all are hits.
        for tokens, options in (5, {"device": "cpu"}), (3, {}), (41, {}), (1, {}):
            inputs, report = layer_inputs(name, tokens, layer.hidden), expertd.Report()
            out = client.moe_layer(layer=layer.layer, report=report, **inputs, **options)
            assert "cached.fused_moe" in report.kernels
            assert_near(out, run_block(blocks[layer.layer], **inputs), 1e-2)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_format(name, mock_modules, tmp_path):
    model = save(name, tmp_path / "m")
    with launch("mock:0", tmp_path / "m", mock_modules) as client:
        check_both_devices(client, name, model)


@pytest.mark.parametrize("name", ["qwen1.5", "mxfp4", "fp8-one-layer", "int4-gptq-ordered"])
def test_on_a_gpu(name, gpu, tmp_path):
    model = save(name, tmp_path)
    with launch(gpu, tmp_path) as client:
        check_both_devices(client, name, model)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Four layers of 8 experts, which have 1.5 MiB each."""
    folder = tmp_path_factory.mktemp("wide")
    case = sized("qwen3", 256, 1024, mlp_only_layers=[], num_hidden_layers=4, num_experts=8)
    model = make_model(case)
    model.save_pretrained(folder)
    return folder, moe_blocks(model)


X = layer_inputs("", 8, 256)["x"]


def test_concurrent_calls_within_a_budget(gpu, wide):
    folder, blocks = wide
    flags = ["--budget_mib=27", "--reserve_tokens=8"]
    with expertd.launch(devices=[gpu, "cpu"], model=folder, flags=flags) as client:
        assert [layer.stream_device for layer in client.models()[0].layers] == [gpu] * 4
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(lambda layer: client.moe_layer(X, layer), [0, 1, 2, 3] * 2))
        for out, block in zip(outputs, [*blocks.values()] * 2, strict=True):
            assert_near(out, run_block(block, X), 1e-2)
        if gpu == "xpu:0":  # Elsewhere the driver and other processes count too.
            device = client.devices()[0]
            assert 15 << 20 < device.total_bytes - device.free_bytes <= 27 << 20

        layer, (weights, ids) = expertd.LayerRef(1), client.route_layer(X, 1)
        backwards = torch.arange(7, -1, -1, dtype=torch.int32)
        out = client.fused_moe(X, layer, weights, 7 - ids, expert_map=backwards)
        assert_near(out, outputs[1], 1e-2)
        ids[5, 1] = 8
        with pytest.raises(expertd.Error, match=r"topk_ids\[5,1\] is 8"):
            client.fused_moe(X, layer, weights, ids)
        assert_near(client.moe_layer(X, 1), outputs[1], 1e-2)


def test_hits_have_a_resident_layers_bits(wide, mock_modules):
    with (
        expertd.launch(
            devices="mock:0", model=wide[0], flags=[mock_modules, "--reserve_tokens=8"]
        ) as resident,
        launch("mock:0", wide[0], mock_modules) as cached,
    ):
        cached.moe_layer(X.repeat(3, 1), 2)
        padding = torch.arange(8) % 3 == 0
        for x, options in (X, {}), (X[:1].expand(8, -1), {}), (X, {"is_padding": padding}):
            outs = [
                c.moe_layer(x, 2, out_dtype=torch.float32, **options) for c in (cached, resident)
            ]
            assert torch.equal(*outs)


def test_others_run_while_a_long_call_waits_for_the_cpu(mock_modules, tmp_path):
    case = sized("qwen3", 64, 16384, mlp_only_layers=[], num_hidden_layers=1, num_experts=8)
    model, log, tokens = make_model(case), tmp_path / "log", 1 << 17
    model.save_pretrained(tmp_path / "m")
    (tmp_path / "large").touch()  # For the workspace.
    x = layer_inputs("", 1, 64)["x"]
    flags = [mock_modules, f"--reserve_tokens={tokens}", "--cpu_threads=1", "--log_level=debug"]
    with (
        ThreadPoolExecutor(1) as pool,
        expertd.launch(
            devices="cpu,mock:0", model=tmp_path / "m", flags=flags, log_file=log
        ) as own,
    ):

        def mailboxes():
            return Path(f"/proc/{own.pid}/maps").read_text().count("expertd-mailbox")

        def short_call():
            assert_near(own.moe_layer(x, 0, device="cpu"), run_block(moe_blocks(model)[0], x), 1e-2)
            return True

        with expertd.connect(own.address) as other:
            long = pool.submit(other.moe_layer, x.expand(tokens, -1), 0, device="cpu")
            eventually(lambda: short_call() and mailboxes() == 2)  # The long call has the other.
            assert all(short_call() for _ in range(5)) and not long.done()
        eventually(lambda: "a long call ends" in log.read_text())
        eventually(lambda: mailboxes() == 1)


def test_shards(wide, mock_modules):
    folder, blocks = wide
    with (
        launch("mock:0", folder, mock_modules, "--shard=0/2") as first,
        launch("mock:0", folder, mock_modules, "--shard=1/2") as second,
        expertd.connect([first.address, second.address]) as both,
    ):
        for x in X, X.repeat(3, 1), X:
            assert_near(both.moe_layer(x, 1), run_block(blocks[1], x), 1e-2)
