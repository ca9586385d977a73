"""CUDA tensors: mapped device regions, staging, and order with the caller's streams."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch
from reference import HIDDEN, assert_near, assert_routing, randn

import expertd


@pytest.fixture(scope="module")
def gpu(cuda, checkpoint):
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    with expertd.launch(devices=cuda, model=checkpoint, listen=["127.0.0.1:0"]) as client:
        yield client


def keep_the_stream_busy():
    torch.cuda._sleep(100_000_000)


def test_a_device_region_is_shared_with_the_daemon(gpu):
    x = gpu.empty((16, HIDDEN), torch.bfloat16, "cuda")
    y = gpu.empty((16, HIDDEN), torch.bfloat16, torch.device("cuda:0"))
    assert x.is_cuda and not x.any()
    x.copy_(randn(16, HIDDEN))
    report = expertd.Report()
    gpu.moe_layer(x[3:], 0, out=y[3:], report=report)
    assert report.device == "cuda:0"
    assert_near(y[3:], reference.moe_layer(x[3:])[0], 1e-2)
    assert not y[:3].any()
    # Only tensors that reach the daemon in place can overlap there.
    with pytest.raises(expertd.Error, match="overlap"):
        gpu.moe_layer(x, 0, out=x)


@pytest.mark.parametrize("way", ["device regions", "host regions", "inline"])
def test_ordinary_cuda_tensors(gpu, client, way):
    address = {"device regions": gpu.address, "host regions": client.address}
    with expertd.connect(address.get(way, gpu.addresses[1])) as connected:
        logits = randn(12, 9).cuda()
        for view in logits, logits.T, logits[:, ::2], logits[:0]:
            routing = connected.topk_softmax(view, 3)
            assert routing[0].is_cuda and routing[1].is_cuda
            assert_routing(routing, reference.topk_softmax(view, 3))

        w13, w2 = (w.cuda() for w in reference.weights())
        x, routing = (
            randn(12, HIDDEN, dtype=w2.dtype).cuda(),
            connected.topk_softmax(logits[:, :8], 2),
        )
        y = connected.fused_moe(x, connected.load_experts(w13, w2), *routing)
        assert_near(y, reference.fused_moe(x, w13, w2, *routing), 1e-2)


def test_host_tensors_on_a_gpu_daemon(gpu):
    x = gpu.empty((5, HIDDEN), torch.bfloat16).copy_(randn(5, HIDDEN))
    for given in x, x.clone(), x.clone().pin_memory():
        y = gpu.moe_layer(given, 0)
        assert not y.is_cuda
        assert_near(y, reference.moe_layer(x)[0], 1e-2)


@pytest.mark.parametrize("in_region", [False, True])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_call_follows_the_current_streams_work(gpu, in_region, own_stream):
    logits = gpu.empty((4, 8), torch.float32, "cuda") if in_region else torch.zeros(4, 8).cuda()
    late = randn(4, 8).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        gpu.topk_softmax(logits, 2)  # Fills the pool, so that nothing below waits by accident.
        keep_the_stream_busy()
        logits.copy_(late)
        assert_routing(gpu.topk_softmax(logits, 2), reference.topk_softmax(late, 2))


REPEATED = {
    "route": lambda gpu, scores, ids, **door: gpu.topk_softmax(scores[:, :60], 4, **door),
    "align": lambda gpu, scores, ids, **door: gpu.moe_align_block_size(ids, 8, 4, **door),
    "permute": lambda gpu, scores, ids, **door: gpu.moe_permute(scores, ids, 8, **door),
    "top-k": lambda gpu, scores, ids, **door: [
        gpu.top_k_per_row_decode(scores, ids[:, 0] * 4000 + 3000, 2048, **door).sort().values
    ],
}


@pytest.mark.parametrize("op", REPEATED)
def test_a_repeated_call_sees_new_contents(gpu, op):
    """The daemon soon replays a ring's call as a graph, but never a unary one."""
    for _ in range(24):
        scores = torch.randn(4, 32768, device="cuda")
        ids = torch.randint(8, (4, 2), dtype=torch.int32, device="cuda")
        ring, unary = (REPEATED[op](gpu, scores, ids, door=door) for door in ("ring", "unary"))
        assert all(torch.equal(*pair) for pair in zip(ring, unary, strict=True))


def test_threads_on_their_own_streams(gpu):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = [randn(64, 16, seed=100 * seed + turn).cuda() for turn in range(10)]
            results = [gpu.topk_softmax(logits, 2) for logits in inputs]
            for logits, routing in zip(inputs, results, strict=True):
                assert_routing(routing, reference.topk_softmax(logits, 2))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_device_tensor_outlives_its_client_and_its_queued_work(gpu):
    with expertd.connect(gpu.address) as client:
        x = client.empty(1000, torch.float32, "cuda").fill_(2)
    keep_the_stream_busy()
    total = x.sum()
    del x
    gc.collect()
    assert total.item() == 2000


def test_a_daemon_without_the_gpu_has_no_region_there(client):
    with pytest.raises(expertd.Error, match=r"shares no memory on .* cuda"):
        client.empty(4, torch.float32, "cuda")


def test_idle_staging_is_freed_without_spoiling_a_capture(gpu):
    def free_bytes():
        return gpu.devices()[0].free_bytes

    def increment_in_a_graph(y, seconds):
        expected = y + 1
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y += 1
            time.sleep(seconds)
        graph.replay()
        assert torch.equal(y, expected)

    x = torch.ones(8192, 2, 2048, device="cuda")
    increment_in_a_graph(x, 0)  # Loading torch's kernels takes GPU memory too.
    with expertd.connect(gpu.address) as client:
        y = client.moe_sum(x)
        torch.cuda.empty_cache()
        with_staging = free_bytes()
        increment_in_a_graph(y, 4)
        torch.cuda.empty_cache()
        assert free_bytes() >= with_staging + x.nbytes
        assert (y == 5).all()
