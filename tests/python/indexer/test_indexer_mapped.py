"""A cache in torch's own GPU memory. tests/ordered/mapped_indexer_test.cc needs no GPU."""

import pytest
import torch
from reference import randn

import expertd

TOKENS, HEADS, TOP_K = 200, 8, 16


@pytest.fixture(scope="module")
def on_gpu(cuda):
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    with expertd.launch(devices=cuda) as client:
        yield client


def select(client, cache, table, **options):
    q, k = (randn(TOKENS, *shape, dtype=torch.bfloat16).cuda() for shape in [(HEADS, 128), (128,)])
    starts = torch.tensor([0, TOKENS], dtype=torch.int32, device="cuda")
    keys = {"k": k, "slot_mapping": torch.arange(TOKENS, device="cuda")}
    arguments = q, randn(TOKENS, HEADS).cuda(), cache, table, starts, starts[1:], TOP_K
    return lambda: client.indexer_select(*arguments, **keys, **options)


def test_a_graph_has_the_served_bits_and_reports_a_bad_block(on_gpu):
    table = torch.arange(4, dtype=torch.int32, device="cuda")[None]
    shared = on_gpu.empty((4, 64, 132), torch.uint8, "cuda:0").zero_()
    served = select(on_gpu, shared, table)()
    own = torch.zeros(4, 2, 64, 132, dtype=torch.uint8, device="cuda")
    call = select(on_gpu, own[:, 1], table)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mapped = call()
    graph.replay()
    assert torch.equal(mapped, served) and torch.equal(own[:, 1], shared) and not own[:, 0].any()
    on_gpu.check()

    table[0, 2] = 9
    graph.replay()
    assert (mapped == -1).all()
    with pytest.raises(expertd.Error, match=r"block_table\[0,2\] is 9, but the cache has 4 blocks"):
        on_gpu.check()


def test_a_call_that_would_wait_is_refused(on_gpu):
    table = torch.arange(4, dtype=torch.int32, device="cuda")[None]
    with pytest.raises(expertd.Error, match="pass stream_ordered=True"):
        select(on_gpu, torch.zeros(4, 64, 132, dtype=torch.uint8, device="cuda"), table)()
