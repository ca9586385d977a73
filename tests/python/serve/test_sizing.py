"""How expertd-serve shares a GPU between the expert cache and the engines."""

import json

import pytest

import expertd
from expertd.serve import _command, _engine_needs, _memory, _ranks

GIB = 1 << 30
EXPERTS = 54 * GIB
QWEN3_30B = {
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
TOKEN = 2 * 4 * 128 * 2  # The bytes of its keys and values in one layer.


@pytest.fixture
def needs(tmp_path):
    def estimate(card, *arguments, config=QWEN3_30B):
        (tmp_path / "config.json").write_text(json.dumps(config))
        vllm = _command._peek(arguments, *_engine_needs.ARGUMENTS)
        described = {"hidden": 2048, "top_k": 8, "dense_bytes": 3 * GIB}
        return _engine_needs.estimate(tmp_path, described, vllm, card * GIB, _ranks.Ranks())

    return estimate


@pytest.fixture
def share(needs):
    """The shares, and the KV cache that they leave an engine."""

    def run(card, *arguments, replicas=1, config=QWEN3_30B):
        gpu = expertd.Device("cuda:0", "", "", b"", card * GIB, card * GIB, True)
        engine = needs(card, *arguments, config=config)
        shares = _memory.share_gpu(gpu, EXPERTS, engine, replicas)
        return shares, shares.engine - engine.weights - engine.activations - 1.5 * GIB

    return run


@pytest.mark.parametrize(
    ("changes", "arguments", "expected"),
    [
        ({}, [], 48 * 40960 * TOKEN),
        ({}, ["--max-model-len=auto", "--dtype=float32"], 48 * 40960 * TOKEN * 2),
        ({}, ["--max-model-len", "8K", "--kv-cache-dtype=fp8_e4m3"], 48 * 8192 * TOKEN // 2),
        (
            {"rope_scaling": {"factor": 4.0, "original_max_position_embeddings": 32768}},
            [],
            48 * 131072 * TOKEN,
        ),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, [], 48 * 40960 * 576 * 2),
        ({"full_attention_interval": 4}, [], 12 * 40960 * TOKEN),
        ({"hybrid_override_pattern": "ME*ME*"}, [], 2 * 40960 * TOKEN),
        ({"linear_attn_config": {"full_attn_layers": [4, 8, 12]}}, [], 3 * 40960 * TOKEN),
        (
            {
                "layer_types": ["sliding_attention", "full_attention", "mamba"],
                "sliding_window": 128,
            },
            [],
            (128 + 2048 + 40960) * TOKEN,
        ),
    ],
)
def test_the_kv_cache_of_a_sequence(changes, arguments, expected, needs):
    for config in QWEN3_30B | changes, {"text_config": QWEN3_30B | changes}:
        assert needs(24, *arguments, config=config).sequence_kv == expected


@pytest.mark.parametrize("replicas", [1, 2])
def test_experts_that_fit_stay_whole(replicas, share):
    shares, _ = share(80, replicas=replicas)
    assert shares.experts_fit and shares.daemon >= EXPERTS + GIB and shares.engine == 7 * GIB


def test_a_cache_leaves_room_for_a_sequence_of_the_models_length(share):
    shares, kv = share(24)
    assert not shares.experts_fit and kv >= 48 * 40960 * TOKEN
    assert shares.daemon > 11 * GIB
    assert shares.daemon + shares.engine == pytest.approx(0.92 * 24 * GIB)


def test_a_length_that_nobody_asked_for_does_not_starve_the_cache(share):
    shares, kv = share(24, config=QWEN3_30B | {"max_position_embeddings": 262144})
    assert shares.daemon == pytest.approx(2 * kv)


def test_what_is_asked_for_comes_before_the_experts(share):
    shares, kv = share(80, "--max-model-len=256K")
    assert not shares.experts_fit and kv >= 24 * GIB
    shares, kv = share(80, "--kv-cache-memory-bytes=10G", replicas=2)
    assert not shares.experts_fit and kv == 10 * GIB
    assert shares.daemon + 2 * shares.engine == pytest.approx(0.92 * 80 * GIB)
    assert share(80, "--kv-cache-memory-bytes=1G")[0].experts_fit


def test_the_utilisation_caps_the_engines_or_fills_more_of_the_card(share):
    usual, _ = share(24)
    assert share(24, "--gpu-memory-utilization=0.9")[0] == usual
    assert share(24, "--gpu-memory-utilization=.35")[0].daemon == pytest.approx(0.57 * 24 * GIB)
    more = share(24, "--gpu-memory-utilization=0.97")[0].daemon - usual.daemon
    assert more == pytest.approx(0.05 * 24 * GIB)


def test_only_engines_whose_own_weights_do_not_fit_are_refused(share):
    assert share(24, replicas=4)[0].daemon == 0
    with pytest.raises(expertd.Error, match=r"24\.0 GiB free.* 7 engine\(s\) with 3\.0 GiB"):
        share(24, replicas=7)
