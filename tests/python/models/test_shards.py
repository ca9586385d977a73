"""A model over several daemons."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import reference
import torch
from families import CASES, layer_inputs, make_model, moe_blocks, run_block
from quantised_checkpoints import FORMATS
from reference import assert_near

import expertd

X = reference.randn(40, reference.HIDDEN, dtype=torch.bfloat16)
LAYER = expertd.LayerRef(0)


@pytest.fixture
def start():
    """Starts daemons with those shards, which end with the test."""
    with ExitStack() as stack:

        def launch(model, *shards, flags=(), **options):
            return [
                stack.enter_context(
                    expertd.launch(
                        devices="cpu",
                        model=model,
                        flags=[f"--shard={shard}", "--cpu_threads=1", "--spin_us=0", *flags],
                        log_file=os.devnull,
                        **options,
                    )
                )
                for shard in shards
            ]

        yield launch


def connect(daemons, **options):
    return expertd.connect([daemon.addresses[-1] for daemon in daemons], **options)


@pytest.mark.parametrize(
    "name",
    [
        "qwen1.5",
        "deepseek-v3",
        "gpt-oss",
        "llama-4-text",
        "gemma-4-text",
        "nemotron-3-super",
        "mxfp4",
        "fp8-stacked",
    ],
)
def test_family(name, start, tmp_path):
    if name in FORMATS:
        model = FORMATS[name].save(tmp_path)
    else:
        model = make_model(CASES[name])
        model.save_pretrained(tmp_path)
    whole, *shards = start(tmp_path, "0/1", "4/5", "0/5", "1/5", "7%5", "3/5")
    with connect(shards) as client:
        (info,), (single,) = client.models(), whole.models()
        assert (info.fingerprint, info.shards) == (single.fingerprint, 1)
        layer = info.layers[-1]
        assert (layer.experts.first_expert, layer.experts.experts) == (0, 12)
        for tokens in 1, 70:
            inputs = layer_inputs(name, tokens, layer.hidden)
            out, *routing = client.moe_layer(layer=layer.layer, return_routing=True, **inputs)
            assert_near(out, run_block(moe_blocks(model)[layer.layer], **inputs), 1e-2)
            assert all(map(torch.equal, routing, whole.route_layer(layer=layer.layer, **inputs)))
            for skip in False, True:
                options = {"out_dtype": torch.float32, "skip_shared_experts": skip, **inputs}
                sharded, one = (c.moe_layer(layer=layer.layer, **options) for c in (client, whole))
                # A latent sum is rounded on each shard.
                assert_near(sharded, one, 1e-2 if "nemotron" in name else 1e-5)
                assert torch.equal(client.moe_layer(layer=layer.layer, **options), sharded)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_tensors_of_every_kind(dtype, start, checkpoint):
    whole, *shards = start(checkpoint, "0/1", "0/3", "1/3", "2/3", flags=[f"--dtype={dtype}"])
    x = X.to(getattr(torch, whole.models()[0].layers[0].experts.dtype))
    weights, ids = whole.route_layer(x, 0)
    ids[3], ids[4, 0] = -1, -1
    expected = whole.fused_moe(x, LAYER, weights, ids)
    with connect(shards) as client:
        assert client.moe_layer(x[:0], 0).shape == (0, reference.HIDDEN)
        assert all(map(torch.equal, client.route_layer(x, 0), whole.route_layer(x, 0)))
        for kind in torch.int32, torch.int64, torch.uint32:
            columns = [each.T.contiguous().T for each in (x, weights, ids, torch.ones_like(x))]
            out = client.fused_moe(
                columns[0], LAYER, columns[1], columns[2].to(kind), out=columns[3]
            )
            assert_near(out, expected, 1e-3)
            assert not out[3].any()
        reference.assert_routing(client.topk_softmax(x, 2), reference.topk_softmax(x, 2))


def test_padding_picks_no_expert(start, checkpoint):
    whole, *shards = start(checkpoint, "0/1", "0/2", "1/2")
    padding = torch.arange(len(X)) % 3 == 1
    with connect(shards) as client:
        out, _, ids = client.moe_layer(X, 0, is_padding=padding, return_routing=True)
    assert torch.equal((ids == -1).all(1), padding)
    assert_near(out, whole.moe_layer(X, 0, is_padding=padding), 1e-3)


def test_a_long_call_goes_in_rounds(start, checkpoint):
    with connect(start(checkpoint, "0/2", "1/2")) as client:
        out = client.moe_layer(X.repeat(7000, 1), 0)
        assert_near(out[-40:], client.moe_layer(X, 0), 1e-3)


def test_a_shard_gets_only_its_tokens(start, checkpoint):
    shards = start(checkpoint, "0/2", flags=["--max_call_tokens=3"]) + start(checkpoint, "1/2")
    ids = torch.full((40, 2), 4)
    ids[[1, 7, 39], 1] = 3
    with connect(shards) as client:
        out = client.fused_moe(X, LAYER, torch.ones(40, 2), ids)
        assert_near(out, reference.fused_moe(X, *reference.weights(), torch.ones(40, 2), ids), 1e-2)
        ids[0, 0] = 0
        with pytest.raises(expertd.Error, match="has 4 tokens"):
            client.fused_moe(X, LAYER, torch.ones(40, 2), ids)


def test_bad_calls_name_their_cause(start, checkpoint):
    shards = start(checkpoint, "0/2", "1/2", listen="127.0.0.1:0")
    weights, ids = torch.ones(40, 2), torch.zeros(40, 2, dtype=torch.int64)
    with connect(shards) as client:
        for call, cause in [
            (lambda: client.moe_layer(X[:, :9], 0), r"x has shape \[40,9\], but needs \[\*,64\]"),
            (lambda: client.moe_layer(X[0], 0), r"x has shape \[64\]"),
            (lambda: client.moe_layer(X.float(), 0), "x is f32, but must be bf16"),
            (lambda: client.moe_layer(X, 0, out=X[:9].clone()), "out has shape"),
            (lambda: client.moe_layer(X, 1), "layer 1 has no experts"),
            (lambda: client.moe_layer(X, expertd.LayerRef(0, "other")), "no such model"),
            (lambda: client.fused_moe(X, LAYER, weights[:9], ids), "topk_weights has shape"),
            (lambda: client.fused_moe(X, LAYER, weights, ids + 8), r"topk_ids\[0,0\] is 8"),
            (lambda: client.fused_moe(X, LAYER, weights, ids - 2), r"topk_ids\[0,0\] is -2"),
            (lambda: client.fused_moe(X, LAYER, weights, ids + 2**32), "is 4294967296"),
            (lambda: client.fused_moe(X, LAYER, weights[:, :0], ids[:, :0]), "has 0 slots"),
            (lambda: client.moe_layer(X, 0, door="ring"), "FAILED_PRECONDITION.*Unix socket"),
            (lambda: expertd.connect([client.address, "localhost"]), "nor HOST:PORT"),
            (lambda: connect(shards, tls_ca=checkpoint / "absent"), "NOT_FOUND.*TLS CA"),
            (lambda: client.load_experts(*reference.weights()), "concerns one daemon"),
            (lambda: shards[1].moe_layer(X, 0), "only shard 1/2 of the experts"),
            (lambda: shards[1].fused_moe(X, LAYER, weights, ids), "only shard 1/2"),
            (lambda: expertd.connect([]), "empty"),
        ]:
            with pytest.raises(expertd.Error, match=cause):
                call()
    with pytest.raises(expertd.Error, match="closed"):
        client.moe_layer(X, 0)


@pytest.fixture
def other_checkpoint(checkpoint, tmp_path):
    other = shutil.copytree(checkpoint, tmp_path / "tiny")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"norm_topk_prob": False}))
    return other


def test_shards_that_are_no_whole_model_are_refused(start, checkpoint, other_checkpoint):
    first, second, quarter = start(checkpoint, "0/2", "1/2", "2/4")
    for daemons, cause in [
        ([first], r"no daemon has experts 4 to 7 \(shard 1/2\)"),
        ([quarter, quarter], r"0 to 1 \(shard 0/4\), 2 to 3 \(shard 1/4\), 6 to 7 "),
        ([first, second, quarter], "disagree.* one of 4 shards"),
        ([first, *start(other_checkpoint, "1/2")], "disagree"),
        ([first, *start(checkpoint, "1/2", flags=["--dtype=f16"])], "disagree.* f16"),
        ([first, *start(checkpoint, "1/2", flags=["--quantize=fp8"])], "disagree.* fp8"),
        ([first, second, *start(None, "0/1")], "has no model"),
    ]:
        with pytest.raises(expertd.Error, match=f"FAILED_PRECONDITION.*{cause}"):
            connect(daemons)
    second.close()
    with pytest.raises(expertd.Error, match=f"UNAVAILABLE.*experts 4 to 7.*{second.address}"):
        connect([first, second])


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM])
def test_replicas_take_over(end, start, checkpoint):
    shards = start(checkpoint, "0/2", "1/2", "1/2", "1/2", listen="127.0.0.1:0")
    with connect(shards) as client, ThreadPoolExecutor(4) as pool:
        expected = client.moe_layer(X, 0)
        calls = [pool.submit(client.moe_layer, X, 0, merge=False) for _ in range(600)]
        for victim, after in ((1, 100), (3, 300)):
            calls[after].result()
            os.kill(shards[victim].pid, end)
        assert all(torch.equal(call.result(), expected) for call in calls)

        shards[2].close()
        out = torch.ones_like(X)
        for call in (lambda: client.moe_layer(X, 0, out=out), client.check_health):
            with pytest.raises(expertd.Error, match=r"UNAVAILABLE: no daemon has experts 4 to 7"):
                call()
        assert (out == 1).all()


def test_a_replica_that_hangs_loses_its_calls(start, checkpoint):
    shards = start(checkpoint, "0/2", "1/2", "1/2")
    with connect(shards, timeout=60) as client:
        expected = client.moe_layer(X, 0)
        os.kill(shards[1].pid, signal.SIGSTOP)
        try:
            assert all(torch.equal(client.moe_layer(X, 0), expected) for _ in range(6))
        finally:
            os.kill(shards[1].pid, signal.SIGCONT)


def test_replicas_share_the_load(start, checkpoint):
    shards = start(checkpoint, "0/2", "1/2") + start(
        checkpoint, "1/2", flags=["--max_call_tokens=1"]
    )
    ids, refused = torch.full((40, 1), 7), 0
    with connect(shards) as client:
        for _ in range(10):
            try:
                client.fused_moe(X, LAYER, torch.ones(40, 1), ids)
            except expertd.Error:
                refused += 1
    assert refused == 5


def test_a_restarted_shard_is_used_only_for_what_it_holds(
    start, checkpoint, other_checkpoint, tmp_path
):
    address = f"unix:{tmp_path}/s"
    first, second = start(checkpoint, "0/2") + start(checkpoint, "1/2", listen=address)
    with connect([first, second]) as client:
        expected = client.moe_layer(X, 0)
        for model, shard in ((checkpoint, "0/2"), (checkpoint, "1/3"), (other_checkpoint, "1/2")):
            second.close()
            (second,) = start(model, shard, listen=address)
            with pytest.raises(expertd.Error, match="no daemon has experts 4 to 7"):
                client.moe_layer(X, 0)
            second.close()
            (second,) = start(checkpoint, "1/2", listen=address)
            assert torch.equal(client.moe_layer(X, 0), expected)


def test_address_variable_takes_a_list(start, checkpoint, python):
    addresses = ", ".join(shard.address for shard in start(checkpoint, "0/2", "1/2"))
    script = """if True:
        import os, expertd
        client = expertd.connect()
        if os.fork() == 0:
            raise SystemExit
        print(os.wait()[1], client.models()[0].layers[0].experts.experts)"""
    assert python("-c", script, EXPERTD_ADDRESS=addresses).split() == ["0", "8"]


def test_shards_on_hosts_of_their_own(tmp_path):
    isolate = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
    if subprocess.run([*isolate, "true"]).returncode != 0 and not os.environ.get("CI"):
        pytest.skip("this user cannot make namespaces")
    script = Path(__file__).parents[1] / "shard_hosts.py"
    variables = {"PYTHONPATH": str(Path(expertd.__file__).parents[1]), "RESOLV_MULTI": "on"}
    command = [*isolate, sys.executable, script, tmp_path]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=300)
