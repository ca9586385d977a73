"""Each op's arguments reach the daemon. The conformance table checks the kernels."""

import numpy as np
import pytest
import reference
import torch
from reference import HIDDEN, assert_near, assert_routing, randn

import expertd

IDS = torch.tensor([[2, 0], [2, 1]], dtype=torch.int32)


def test_topk_softmax(any_client):
    logits, indices, report = randn(3, 60), torch.empty(3, 4, dtype=torch.int32), expertd.Report()
    routing = any_client.topk_softmax(
        logits, k=4, renormalize=True, token_expert_indices=indices, report=report
    )
    assert_routing(routing, reference.topk_softmax(logits, 4, renormalize=True))
    assert indices.tolist() == torch.arange(12).view(4, 3).T.tolist()
    assert report.device == "cpu" and report.kernels


Z = torch.tensor([[0.0, 1.0, 2.0, 3.0]])
P, S = Z.softmax(-1)[0], Z.sigmoid()[0]
BIAS = torch.tensor([1.0, 0.0, 0.0, 0.0])
GROUPS = {
    "scoring": "none",
    "n_group": 2,
    "topk_group": 1,
    "logits": torch.tensor([[5.0, 0, 3, 4]]),
}


@pytest.mark.parametrize(
    ("options", "ids", "weights"),
    [
        ({}, [3, 2], P[[3, 2]]),
        ({"scoring": "sigmoid", "scale": 2.5}, [3, 2], S[[3, 2]] * 2.5),
        ({"scoring": "sqrt_softplus"}, [3, 2], Z[0, [3, 2]].exp().log1p().sqrt()),
        ({"bias": BIAS}, [0, 3], P[[0, 3]]),
        ({"bias": BIAS, "bias_mode": "logits"}, [3, 2], (Z + BIAS).softmax(-1)[0, [3, 2]]),
        ({"softcap": 2.0}, [3, 2], (2 * (Z / 2).tanh()).softmax(-1)[0, [3, 2]]),
        ({"logits": Z + 50, "scoring": "sigmoid", "rank_by_logits": True}, [3, 2], [1, 1]),
        (GROUPS, [0, 1], [5, 0]),
        (GROUPS | {"group_scoring": "top2_sum"}, [3, 2], [4, 3]),
        ({"expert_scale": Z[0]}, [3, 2], (P * Z[0])[[3, 2]]),
        ({"is_padding": torch.tensor([True])}, [-1, -1], [0, 0]),
        ({"shared_slots": 1, "scale": 2, "defer_scale": True}, [3, 4], [P[3], P[3] / 2]),
        ({"input_ids": torch.tensor([1]), "tid2eid": IDS}, [2, 1], P[[2, 1]]),
    ],
)
def test_route_options(client, options, ids, weights):
    routing = client.route(**{"logits": Z, "k": 2} | options)
    assert_routing(routing, (torch.as_tensor(weights)[None], torch.tensor([ids])))


def test_align(any_client):
    outputs = any_client.moe_align_block_size(IDS, num_experts=3, block_size=2)
    assert [t.tolist() for t in outputs] == [[1, 4, 3, 4, 0, 2, 4], [0, 1, 2, -1], [6]]
    expert_map = torch.tensor([-1, -1, 0], dtype=torch.int32)
    any_client.moe_align_block_size(IDS, 3, 2, expert_map=expert_map, out=outputs)
    assert [t.tolist() for t in outputs] == [[0, 2, 4, 4, 4, 4, 4], [0, -1, -1, -1], [2]]


def test_permute_and_back(any_client):
    x, weights = randn(2, 5), torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    expert_map = torch.tensor([-1, 0, 1], dtype=torch.int32)
    rows, offsets, inverse, slots = any_client.moe_permute(
        x, IDS, 3, num_local_experts=2, expert_map=expert_map
    )
    assert torch.equal(rows[:3], x[[1, 0, 1]])
    assert (offsets.tolist(), slots.tolist()) == ([0, 1, 3], [3, 0, 2, 4])
    rows[3] = 100
    y = any_client.moe_unpermute(rows, weights, inverse, expert_first_token_offset=offsets)
    assert_near(y, x * torch.tensor([[1], [12]]), 1e-6)


def test_sum(any_client):
    x, expert_map = randn(2, 2, 5), torch.tensor([-1, 0, 1], dtype=torch.int32)
    y = any_client.moe_sum(x, topk_ids=IDS, expert_map=expert_map, scale=2)
    assert_near(y, 2 * torch.stack([x[0, 0], x[1].sum(0)]), 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_moe(any_client, dtype):
    w13, w2 = reference.weights(dtype)
    experts = any_client.load_experts(w13, w2)
    assert (experts.info.hidden, getattr(torch, experts.info.dtype)) == (HIDDEN, dtype)
    x = randn(5, HIDDEN, dtype=dtype)
    weights, ids = any_client.topk_softmax(randn(5, 8), 2)
    ids[0, 1] = -1
    for out_dtype in (None, torch.float32):
        y = any_client.fused_moe(x, experts, weights, ids, out_dtype=out_dtype)
        assert y.dtype == (out_dtype or dtype)
        assert_near(y, reference.fused_moe(x, w13, w2, weights, ids), 1e-2)
    experts.release()
    with pytest.raises(expertd.Error, match="NOT_FOUND"):
        any_client.fused_moe(x, experts, weights, ids)


def test_expert_options(client):
    w13, w2 = reference.weights()
    b13, b2, x = randn(*w13.shape[:2]), randn(*w2.shape[:2]), randn(1, HIDDEN, dtype=w2.dtype)
    shape = {"activation": "swigluoai", "layout": "interleaved", "limit": 1, "alpha": 3, "beta": 2}
    experts = client.load_experts(w13, w2, b13=b13, b2=b2, **shape)
    y = client.fused_moe(
        x,
        experts,
        torch.tensor([[0.5]]),
        torch.tensor([[0]]),
        expert_map=torch.arange(8, dtype=torch.int32).flip(0),
        apply_router_weight_on_input=True,
    )
    a = w13[7].float() @ (x[0].float() / 2) + b13[7]
    gate, up = a[::2].clamp(max=1), a[1::2].clamp(-1, 1)
    assert_near(y[0], w2[7].float() @ (gate * (3 * gate).sigmoid() * (up + 2)) + b2[7], 1e-2)
    info = client.load_experts(w13, w2, first_expert=8, global_experts=32).info
    assert (info.first_expert, info.global_experts) == (8, 32)


def test_a_models_layer(any_client):
    (model,) = any_client.models()
    assert (model.name, model.family, model.layers[0].top_k) == ("tiny", "qwen3_moe", 2)
    assert model.fingerprint
    x = randn(5, HIDDEN, dtype=torch.bfloat16)
    expected, *expected_routing = reference.moe_layer(x)
    assert_near(any_client.moe_layer(x, layer=0), expected, 1e-2)
    y, *routing = any_client.moe_layer(x, 0, return_routing=True, out_dtype="float32")
    assert y.dtype == torch.float32
    assert_routing(routing, expected_routing)
    assert_routing(any_client.route_layer(x * 0, 0, router_input=x), expected_routing)
    assert_near(any_client.fused_moe(x, expertd.LayerRef(0, "tiny"), *routing), expected, 1e-2)
    into = tuple(torch.zeros_like(part) for part in routing)
    assert any_client.moe_layer(x, 0, out=y, routing_out=into) is y
    assert_routing(into, expected_routing)


def test_no_tokens(any_client):
    weights, ids = any_client.topk_softmax(np.empty((0, 8), np.float32), 2)
    assert weights.shape == ids.shape == (0, 2)
    assert any_client.moe_layer(any_client.empty((0, HIDDEN), torch.bfloat16), 0).shape == (
        0,
        HIDDEN,
    )


X = torch.zeros(1, HIDDEN, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("call", "code", "cause"),
    [
        (lambda c: c.topk_softmax(Z, 5), "INVALID_ARGUMENT", "logits has 4"),
        (lambda c: c.topk_softmax(Z, -1), "INVALID_ARGUMENT", "k is -1"),
        (lambda c: c.topk_softmax(Z, 1 << 40), "INVALID_ARGUMENT", f"k is {1 << 40}"),
        (lambda c: c.topk_softmax(Z[0], 1), "INVALID_ARGUMENT", "logits"),
        (lambda c: c.topk_softmax(Z[0, 0], 1), "INVALID_ARGUMENT", "logits"),
        (lambda c: c.topk_softmax(IDS, 1), "INVALID_ARGUMENT", "logits.*i32"),
        (lambda c: c.topk_softmax(Z, 1, device="cuda:9"), "NOT_FOUND", "cuda:9"),
        (lambda c: c.route(Z, 1, scoring="tanh"), "INVALID_ARGUMENT", "scoring is 'tanh'"),
        (lambda c: c.moe_align_block_size(IDS, 3, 1 << 40), "INVALID_ARGUMENT", "block_size"),
        (lambda c: c.moe_permute(Z, IDS[:1], -3), "INVALID_ARGUMENT", "num_experts"),
        (
            lambda c: c.moe_align_block_size(torch.tensor([[-1, 300]]), 8, 4),
            "INVALID_ARGUMENT",
            r"topk_ids\[0,1\] is 300, but num_experts is 8",
        ),
        (
            lambda c: c.moe_permute(Z, torch.tensor([[-1, 300]]), 8),
            "INVALID_ARGUMENT",
            r"topk_ids\[0,1\] is 300, but num_experts is 8",
        ),
        (lambda c: c.moe_layer(X, 7, return_routing=True), "NOT_FOUND", "layer 7"),
        (lambda c: c.moe_layer(X[:, :9], 0), "INVALID_ARGUMENT", r"\[1,9\]"),
        (
            lambda c: c.fused_moe(X, expertd.LayerRef(0), Z[:, :1], torch.tensor([[300]])),
            "INVALID_ARGUMENT",
            r"topk_ids\[0,0\] is 300",
        ),
    ],
)
def test_a_refusal_names_its_cause(any_client, call, code, cause):
    with pytest.raises(expertd.Error, match=cause) as caught:
        call(any_client)
    assert caught.value.code == code


def test_doors_give_the_same_bits(client):
    logits = np.random.default_rng(0).normal(size=(3, 16)).astype(np.float32)
    expected = client.topk_softmax(logits, 4)
    for door in ("unary", "stream", "ring", "auto"):
        report = expertd.Report()
        result = client.topk_softmax(logits, 4, door=door, merge=False, report=report)
        np.testing.assert_array_equal(result, expected)
        assert (report.door, report.batch_calls) == (door.replace("auto", "ring"), 1)
        assert report.on_device > 0 and report.queued >= 0
    with pytest.raises(expertd.Error, match="door is 'back'"):
        client.topk_softmax(logits, 4, door="back")
