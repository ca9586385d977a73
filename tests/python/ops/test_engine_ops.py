"""vllm_ops and sglang_ops, called by position as those engines do."""

import pytest
import torch
from reference import assert_near, assert_routing, randn

import expertd

Z = torch.tensor([[0.0, 1.0, 2.0, 3.0]])
BIAS = torch.tensor([1.0, 0.0, 0.0, 0.0])
IDS = torch.tensor([[2, 0], [2, 1]], dtype=torch.int32)


def ints(*shape, dtype=torch.int32):
    return torch.full(shape, -9, dtype=dtype)


def picks(scores, ids, renormalize=False, scale=1):
    weights = scores[:, ids]
    return scale * weights / (weights.sum() if renormalize else 1), torch.tensor([ids])


@pytest.fixture
def out():
    return torch.empty(1, 2), ints(1, 2, dtype=torch.int64)


def test_the_two_softmaxes_differ_in_their_bias(client, out):
    indices = ints(1, 2)
    client.vllm_ops.topk_softmax(*out, indices, Z, False, BIAS)
    assert_routing(out, picks(Z.softmax(-1), [0, 3]))
    assert indices.tolist() == [[0, 1]]
    client.sglang_ops.topk_softmax(*out, Z, True, 4.0, BIAS)
    assert_routing(out, picks((4 * (Z / 4).tanh() + BIAS).softmax(-1), [3, 2], True))


def test_sigmoid(client, out):
    client.vllm_ops.topk_sigmoid(*out, ints(1, 2), Z, True, BIAS, 2.5)
    assert_routing(out, picks(Z.sigmoid(), [0, 3], True, 2.5))
    client.vllm_ops.topk_sigmoid(*out, ints(1, 2), Z, True, BIAS, 2.5, torch.tensor([True]))
    assert out[1].tolist() == [[-1, -1]]
    client.sglang_ops.topk_sigmoid(*out, Z, False, BIAS)
    assert_routing(out, picks(Z.sigmoid(), [0, 3]))


@pytest.mark.parametrize(("table", "ids"), [(None, [0, 3]), (IDS, [2, 1])])
def test_softplus_sqrt(client, out, table, ids):
    tokens = torch.tensor([1])
    client.vllm_ops.topk_softplus_sqrt(*out, ints(1, 2), Z, True, 1.5, BIAS, tokens, table)
    assert_routing(out, picks(Z.exp().log1p().sqrt(), ids, True, 1.5))


def test_grouped_topk(client):
    routing = client.vllm_ops.grouped_topk(Z, 2, 1, 2, True, 2.5, BIAS.bfloat16(), 1)
    assert_routing(routing, picks(Z.sigmoid(), [0, 1], True, 2.5))
    assert_routing(client.vllm_ops.grouped_topk(Z, 2, 1, 2, False, 1, None, 0), picks(Z, [3, 2]))


@pytest.mark.parametrize("apply", [False, True])
def test_moe_fused_gate_with_a_shared_expert(client, apply):
    weights, ids = client.sglang_ops.moe_fused_gate(
        Z, BIAS, 3, "sigmoid", 1, True, 2, apply, 0, 2, 1
    )
    assert ids.tolist() == [[0, 1, 4]]
    expected = torch.cat([picks(Z.sigmoid(), [0, 1], True)[0], torch.tensor([[0.5]])], 1)
    assert_near(weights, expected * (2 if apply else 1), 1e-5)


def test_vllm_align(client):
    out = ints(8), ints(4), ints(1)
    client.vllm_ops.moe_align_block_size(IDS, 3, 2, *out)
    assert [t.tolist() for t in out] == [[1, 4, 3, 4, 0, 2, 4, 4], [0, 1, 2, -1], [6]]


@pytest.mark.parametrize(
    ("ignore", "expected"),
    [
        (False, [[1, 4, 3, 4, 0, 2, 4, 4], [-1, 1, 2, -1], [6]]),
        (True, [[3, 4, 0, 2, 4, 4, 4, 4], [1, 2, -1, -1], [4]]),
    ],
)
def test_sglang_align_has_a_bucket_for_skipped_slots(client, ignore, expected):
    out, ids = (ints(8), ints(4), ints(1)), torch.tensor([[2, -1], [2, 1]], dtype=torch.int32)
    client.sglang_ops.moe_align_block_size(ids, 4, 2, *out, ints(5), True, ignore)
    assert [t.tolist() for t in out] == expected


def test_the_sorts_drop_ids_that_are_out_of_range(client):
    ids = torch.tensor([[2, 300], [-5, 1]], dtype=torch.int32)
    for align in (
        lambda *out: client.vllm_ops.moe_align_block_size(ids, 3, 2, *out),
        lambda *out: client.sglang_ops.moe_align_block_size(ids, 4, 2, *out, None, True, False),
        lambda *out: client.sglang_ops.moe_align_block_size(ids, 4, 2, *out, None, True, True),
    ):
        out = ints(8), ints(4), ints(1)
        align(*out)
        assert [t.tolist() for t in out] == [[3, 4, 0, 4, 4, 4, 4, 4], [1, 2, -1, -1], [4]]
    out = ints(4, dtype=torch.int64), ints(4), ints(4)
    client.vllm_ops.moe_permute(randn(2, 5), ids, None, None, 3, 3, 2, torch.empty(4, 5), *out)
    assert [t.tolist() for t in out] == [[0, 0, 1, 2], [1, 2, 3, 0], [3, 0, 4, 4]]


def test_permute_and_back(client):
    x, rows, y = randn(2, 5), torch.empty(4, 5), torch.empty(2, 5)
    offsets, inverse, slots = ints(4, dtype=torch.int64), ints(4), ints(4)
    indices = torch.arange(4, dtype=torch.int32).view(2, 2)
    client.vllm_ops.moe_permute(x, IDS, indices, None, 3, 3, 2, rows, offsets, inverse, slots)
    assert [t.tolist() for t in (offsets, inverse, slots)] == [
        [0, 1, 2, 4],
        [2, 0, 3, 1],
        [1, 3, 0, 2],
    ]
    client.vllm_ops.moe_unpermute(rows, torch.ones(2, 2), inverse, offsets, 2, y)
    assert torch.equal(y, 2 * x)
    with pytest.raises(expertd.Error, match="topk is 3, but topk_weights has 2 columns"):
        client.vllm_ops.moe_unpermute(rows, torch.ones(2, 2), inverse, offsets, 3, y)


def test_sums(client):
    x, y = randn(2, 2, 5), torch.empty(2, 5)
    client.vllm_ops.moe_sum(x, y, IDS, torch.tensor([-1, -1, 0], dtype=torch.int32))
    assert torch.equal(y, x[:, 0])
    client.sglang_ops.moe_sum(x, y)
    assert torch.equal(y, x.sum(1))
    client.sglang_ops.moe_sum_reduce(x, y, 2.0)
    assert torch.equal(y, 2 * x.sum(1))
