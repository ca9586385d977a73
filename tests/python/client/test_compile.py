"""The client's methods within torch.compile. test_ordered.py has its CUDA graphs."""

import numpy as np
import pytest
import torch
from reference import HIDDEN, randn
from torch._dynamo.testing import CompileCounter

import expertd


@pytest.fixture(autouse=True)
def forget():
    torch.compiler.reset()


def tokens(count=3):
    return randn(count, HIDDEN, dtype=torch.bfloat16)


def assert_same(compiled, plain, *arguments):
    torch.testing.assert_close(compiled(*arguments), plain(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_ops_stay_in_one_graph(client, backend):
    experts = client.load_experts(
        *(randn(8, *shape, dtype=torch.bfloat16) for shape in [(64, HIDDEN), (HIDDEN, 32)])
    )

    def step(x):
        y = client.moe_layer(-x, 0, merge=False, timeout=30.0, door="stream")
        weights, ids = client.route(y[:, :8].float(), 2, scoring="sigmoid", scale=2.5)
        rows, _, places, _ = client.moe_permute(x, ids, 8)
        return (
            -client.fused_moe(y, experts, weights, ids, out_dtype=torch.float32),
            client.moe_unpermute(rows, weights, places),
            client.moe_sum(rows.view(-1, 2, HIDDEN), stream_ordered=True),
            client.topk_softmax(y, 3),
            client.moe_align_block_size(ids, 8, 4)[2],
            client.per_token_group_quant(y, group_size=32)[1],
            client.top_k_per_row_decode(y.float(), ids[:, 0] + 9, 4),
        )

    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for count in 3, 5:
        assert_same(compiled, step, tokens(count))


def test_new_sizes_and_integers_need_no_new_graph(client):
    def step(x, k):
        return client.route(x, k, scale=2.5)

    counter = CompileCounter()
    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=True)
    for count in range(2, 6):
        assert_same(compiled, step, tokens(count), count)
    assert counter.frame_count == 1


@pytest.mark.parametrize("shared", [False, True])
def test_given_outputs_are_written(client, shared):
    x = tokens()
    out = (client.empty if shared else torch.empty)((2, *x.shape), dtype=x.dtype).zero_()
    torch.compile(lambda: client.moe_layer(x, 0, out=out[1]), backend="aot_eager", fullgraph=True)()
    assert torch.equal(out[1], client.moe_layer(x, 0)) and not out[0].any()


def test_a_failure_is_raised_as_usual(client):
    compiled = torch.compile(lambda x: client.moe_layer(x, 5), backend="aot_eager", fullgraph=True)
    with pytest.raises(expertd.Error, match="layer 5"):
        compiled(tokens())


def test_a_graph_serves_the_client_that_it_is_given(client):
    compiled = torch.compile(lambda on, x: on.moe_layer(x, 0), backend="aot_eager", fullgraph=True)
    with expertd.launch(devices="cpu") as without_model:
        compiled(client, tokens())
        with pytest.raises(expertd.Error, match="model"):
            compiled(without_model, tokens())


def test_the_rest_runs_between_graphs(client):
    def step(x):
        report, cache = expertd.Report(), client.indexer_cache(1, 16)
        shared = client.empty(x.shape, x.dtype).copy_(x)
        y, weights, ids = client.moe_layer(shared, 0, return_routing=True, report=report)
        experts = client.load_experts(x.new_ones(8, 64, HIDDEN), x.new_ones(8, HIDDEN, 32))
        client.indexer_k_quant_and_cache(y.repeat(1, 128)[:, :128], cache, torch.arange(3))
        table, ends = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([0, 3], dtype=torch.int32)
        client.check()
        client.check_health()
        assert report.kernels and client.devices() and client.models() and client.orders_streams
        return (
            client.fused_moe(y, experts, weights, ids),
            client.gather_indexer_k_quant_cache(cache, table, ends)[1],
            cache.blocks.read(),
            client.topk_softmax(np.array([[0, 3, 1]], np.float32), 2),
        )

    assert_same(torch.compile(step, backend="aot_eager"), step, tokens())
