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


@pytest.mark.parametrize("table", [None, IDS])
@pytest.mark.parametrize("ids_dtype", [torch.int64, torch.uint32])
def test_image_tokens_have_their_own_bias_and_no_table(client, table, ids_dtype):
    """Their ids lie past the table, which must not be read for them."""
    tokens, bias_vl = torch.tensor([1, 2, 6, 3]), torch.tensor([0.0, 5.0, 0.0, 0.0])
    weights, ids, padding = torch.empty(4, 2), ints(4, 2).to(ids_dtype), tokens == 3

    def run(tokens, first_image_id):
        arguments = (Z.expand(4, -1), True, 1.5, BIAS, tokens, table, padding)
        client.vllm_ops.topk_softplus_sqrt(
            weights, ids, ints(4, 2), *arguments, bias_vl, first_image_id
        )
        return ids.to(torch.int32).tolist()

    text = [0, 3] if table is None else [2, 1]
    assert run(tokens, 2) == [text, [1, 3], [1, 3], [-1, -1]]
    expected = [picks(Z.exp().log1p().sqrt(), row, True, 1.5)[0] for row in (text, [1, 3], [1, 3])]
    assert_near(weights, torch.cat([*expected, torch.zeros(1, 2)]), 1e-5)
    assert run(torch.ones_like(tokens), 0)[:3] == [text] * 3
    if table is None:
        assert run(tokens + 1, 2)[:3] == [[1, 3], [1, 3], text]
    with pytest.raises(expertd.Error, match="bias_vl needs input_ids"):
        run(None, 2)


@pytest.mark.parametrize("convert", [torch.Tensor.bfloat16, torch.Tensor.numpy])
@pytest.mark.parametrize("renormalize", [False, True])
def test_grouped_topk_ranks_what_is_not_finite_last(client, convert, renormalize):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor(
        [[nan, inf, -inf, -2], [inf, nan, nan, -inf], [nan, 1, 2, 3], [0, 1, 2, 3]]
    )
    padding = torch.tensor([False, False, False, True])

    def run(*groups):
        routing = client.vllm_ops.grouped_topk(
            convert(logits), *groups, 2, renormalize, 2.5, 9 * BIAS, 1, padding
        )
        weights, ids = map(torch.as_tensor, routing)
        assert weights.dtype == torch.float32 and ids.dtype == torch.int32
        assert ids[3].tolist() == [-1, -1] and not weights[3].any()
        assert_routing((weights[2:3], ids[2:3]), picks(Z.sigmoid(), [3, 2], renormalize, 2.5))
        only = 2.5 * (1 if renormalize else logits[0, 3].sigmoid().item())
        assert weights[0].tolist() == pytest.approx([only, 0])
        return ids[:2].tolist(), weights[1].tolist()

    assert run(1, 1) == ([[3, 0], [0, 1]], [0.5, 0.5] if renormalize else [0, 0])
    assert run(2, 1) == ([[3, 2], [0, 1]], [0.5, 0.5])


@pytest.mark.parametrize("renormalize", [False, True])
def test_sglangs_sigmoid_scales_only_renormalised_weights(client, renormalize):
    out = torch.empty(1, 3), ints(1, 3)
    client.sglang_ops.topk_sigmoid(*out, Z, renormalize, BIAS, 2.0, 1)
    routed = picks(Z.sigmoid(), [0, 3], renormalize, 2 if renormalize else 1)[0]
    shared = torch.tensor([[1 if renormalize else routed.sum() / 2]])
    assert_routing(out, (torch.cat([routed, shared], 1), torch.tensor([[0, 3, 4]])))


def test_hash_topk(client):
    routed = picks(Z.exp().log1p().sqrt(), [2, 1], True)
    assert_routing(client.sglang_ops.hash_topk(Z, torch.tensor([1]), IDS), routed)
    routing = client.sglang_ops.hash_topk(Z, torch.tensor([1]), IDS, 2, 4.0, "sqrtsoftplus")
    weights = torch.cat([routed[0], torch.full((1, 2), 0.25)], 1)
    assert_routing(routing, (weights, torch.tensor([[2, 1, 4, 5]])))


@pytest.mark.parametrize(("renormalize", "epsilon"), [(False, 0.5), (True, 0), (True, 0.5)])
@pytest.mark.parametrize("apply", [False, True])
def test_moe_fused_gates_keywords(client, renormalize, epsilon, apply):
    packed, arguments = ints(3, 3), ("SqrtSoftplus", 1, renormalize, 2.0, apply, 3.0)
    weights, ids = client.sglang_ops.moe_fused_gate(
        Z.expand(3, -1),
        BIAS.bfloat16(),
        3,
        *arguments,
        bias_alt=torch.tensor([0.0, 5.0, 0.0, 0.0]),
        input_ids=torch.tensor([6, 7, 7]),
        bias_alt_token_id=7,
        num_token_non_padded=torch.tensor([2], dtype=torch.int32),
        renormalize_epsilon=epsilon,
        packed_out=packed,
        sqrtsoftplus_log1p=True,
    )
    assert ids.tolist() == [[0, 3, 4], [1, 3, 4], [-1, -1, -1]]
    routed = Z.exp().log1p().sqrt()[0, ids[:2, :2]]
    if renormalize:
        routed /= routed.sum(1, keepdim=True) + epsilon
    expected = torch.cat([routed, torch.full((2, 1), 0.5)], 1) * (2 if apply else 1)
    assert_near(weights, torch.cat([expected, torch.zeros(1, 3)]), 1e-5)
    halves = packed.view(torch.int16).unflatten(1, (3, 2))
    assert torch.equal(halves[..., 0], weights.bfloat16().view(torch.int16))
    assert torch.equal(halves[..., 1].int(), ids)


def test_moe_fused_gate_scores_a_softmaxs_groups_by_their_logits(client):
    logits = torch.tensor([[5.0, -9.0, 1.0, 2.0]])
    routing = client.sglang_ops.moe_fused_gate(
        logits, None, 2, "softmax", 0, False, None, False, 0, 2
    )
    assert_routing(routing, picks(logits.softmax(-1), [3, 2]))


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


@pytest.mark.parametrize("convert", [torch.Tensor.detach, torch.Tensor.numpy])
def test_scatter_idx_marks_the_dropped_slots(client, convert):
    ids = convert(torch.tensor([[2, 0], [-1, 1], [3, 2]], dtype=torch.int32))
    out, scatter_idx = (ints(9), ints(5), ints(1)), convert(ints(6, 1))
    client.vllm_ops.moe_align_block_size(ids, 3, 2, *out, None, scatter_idx)
    assert scatter_idx.flatten().tolist() == [0, 1, -1, 3, -1, 5]
    expert_map = torch.tensor([-1, 1, 0], dtype=torch.int32)
    client.vllm_ops.moe_align_block_size(ids, 3, 2, *out, expert_map, scatter_idx)
    assert scatter_idx.flatten().tolist() == [0, -1, -1, 3, -1, 5]
    assert out[0][:4].tolist() == [0, 5, 3, 6]
    with pytest.raises(expertd.Error, match="scatter_idx's size is 5, but must be 6"):
        client.vllm_ops.moe_align_block_size(ids, 3, 2, *out, None, scatter_idx[:5])


@pytest.mark.parametrize("convert", [torch.Tensor.detach, torch.Tensor.numpy])
@pytest.mark.parametrize(("each", "block"), [(8, 4), (7, 3), (5, 16), (64, 1), (0, 4)])
def test_batched_align(client, convert, each, block):
    counts, blocks = [min(count, each) for count in (2, 0, 64, 3, 5)], 5 * -(-each // block)
    slots, experts, none = [], [], 5 * each
    for expert, count in enumerate(counts):
        slots += [*range(expert * each, expert * each + count), *[none] * (-count % block)]
        experts += [expert] * -(-count // block)
    given = convert(torch.tensor(counts, dtype=torch.int32))
    out = [convert(ints(size)) for size in (blocks * block, blocks, 1)]
    client.vllm_ops.batched_moe_align_block_size(each, block, given, *out)
    unused = blocks - len(experts)
    expected = [slots + [none] * unused * block, experts + [-1] * unused, [len(slots)]]
    assert [t.tolist() for t in out] == expected
    with pytest.raises(
        expertd.Error, match=f"length of sorted_ids is 999, but must be {len(out[0])}"
    ):
        client.vllm_ops.batched_moe_align_block_size(each, block, given, ints(999), *out[1:])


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
    again = torch.empty(4, 5), offsets.clone(), ints(4), ints(4)
    client.vllm_ops.moe_permute_with_scratch(x, IDS, indices, None, 3, 3, 2, *again, *[ints(4)] * 4)
    assert all(map(torch.equal, again, (rows, offsets, inverse, slots)))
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
