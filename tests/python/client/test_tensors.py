"""Tensors of every kind and layout, in regions and out of them."""

import gc

import numpy as np
import pytest
import reference
import torch
from reference import assert_routing, randn

import expertd

VIEWS = {
    "whole": lambda a: a,
    "columns": lambda a: a[:, 3:11],
    "rows": lambda a: a[1::2],
    "every other column": lambda a: a[:, ::2],
    "transposed": lambda a: a.T,
    "one column as a row": lambda a: a[:, 2:3].T,
}


class Foreign:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__array = array

    def __dlpack__(self, **options):
        return self.__array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.__array.__dlpack_device__()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, torch.float32, torch.bfloat16])
def test_layouts(any_client, dtype, view):
    shared = any_client.empty((6, 12), dtype)
    is_torch = isinstance(dtype, torch.dtype)
    shared[:] = randn(6, 12) if is_torch else randn(6, 12).numpy()
    for logits in map(VIEWS[view], (shared, shared * 1)):
        routing = any_client.topk_softmax(logits, 3)
        assert type(routing[0]) is type(logits)
        assert_routing(routing, reference.topk_softmax(logits, 3))


def test_odd_inputs(any_client):
    logits = randn(4, 8)
    expected = reference.topk_softmax(logits, 2)
    backwards = any_client.empty((4, 8), np.float32)[::-1]
    backwards[:] = logits.numpy()
    misaligned = any_client.empty(129, np.uint8)[1:].view(np.float32).reshape(4, 8)
    misaligned[:] = logits.numpy()
    frozen = np.frombuffer(logits.numpy().tobytes(), np.float32).reshape(4, 8)
    for odd in backwards, misaligned, frozen, Foreign(logits.numpy()), torch.nn.Parameter(logits):
        assert_routing(any_client.topk_softmax(odd, 2), expected)
    repeated = logits[:1].expand(4, 8)
    assert_routing(any_client.topk_softmax(repeated, 2), reference.topk_softmax(repeated, 2))


def test_strided_outputs_leave_their_gaps_alone(any_client):
    logits = randn(4, 8)
    weights, ids = any_client.empty((4, 5), torch.float32).fill_(-1), np.full((4, 4), 9, np.uint32)
    any_client.topk_softmax(logits, 2, out=(weights[:, 1:3], ids[:, ::2]))
    assert_routing((weights[:, 1:3], ids[:, ::2]), reference.topk_softmax(logits, 2))
    assert (weights[:, [0, 3, 4]] == -1).all() and (ids[:, 1::2] == 9).all()


def test_region_tensors_need_no_staging_and_others_share_a_pool():
    with expertd.launch(devices="cpu", flags=["--max_lease_regions=3"]) as client:
        for tokens in [*range(1, 30), 5000, 3]:
            logits = randn(tokens, 8)
            assert_routing(client.topk_softmax(logits, 2), reference.topk_softmax(logits, 2))

        # These take the pool's place, and leave no region to stage through.
        x, y = client.empty((4, 2, 8), torch.float32), client.empty((4, 8), np.float32)
        spare = client.empty(1, np.uint8)
        client.moe_sum(x.fill_(1)[1:], out=y[1:])
        assert y[:, 0].tolist() == [0, 2, 2, 2]
        with pytest.raises(expertd.Error, match="RESOURCE_EXHAUSTED"):
            client.moe_sum(x.clone(), out=y)
        del spare
        assert (client.moe_sum(x.clone(), out=y) == 2).all()


def test_tensors_outlive_their_client():
    with expertd.launch(devices="cpu") as client:
        view = client.empty((4, 8), torch.float32).copy_(randn(4, 8))[1:]
        gc.collect()
        routing = client.topk_softmax(view, 2)
    del client
    gc.collect()
    assert torch.equal(view, randn(4, 8)[1:])
    assert_routing(routing, reference.topk_softmax(view, 2))


def test_another_clients_tensor_is_staged(client):
    logits = client.empty((4, 8), torch.float32).copy_(randn(4, 8))
    with expertd.connect(client.address) as other:
        assert_routing(other.topk_softmax(logits, 2), reference.topk_softmax(logits, 2))


def test_the_pool_serves_inside_and_outside_inference_mode(client):
    logits = randn(7, 13)
    for inference in (True, False):
        with torch.inference_mode(inference):
            assert_routing(client.topk_softmax(logits, 2), reference.topk_softmax(logits, 2))


X = np.zeros((1, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.moe_sum([[[1.0]]]), "x is of type list"),
        (lambda c: c.moe_sum(X, topk_ids="ab"), "topk_ids is of type str"),
        (lambda c: c.moe_sum(X.astype(np.float64)), "x has dtype float64"),
        (lambda c: c.moe_sum(X.astype(">f4")), "x .*>f4"),
        (lambda c: c.moe_sum(X.astype(object)), "x .*object"),
        (lambda c: c.moe_sum(torch.zeros(1, 2, 4, dtype=torch.int16)), "x has dtype torch.int16"),
        (lambda c: c.moe_sum(torch.zeros(1, 2, 4, device="meta")), "x.* meta"),
        (lambda c: c.moe_sum(torch.zeros(1, 2, 4).to_sparse(), out=X[0]), "x.* cannot be exported"),
        (lambda c: c.moe_sum(X, out=np.broadcast_to(X[0, 0], (1, 4))), "out .* read-only"),
        (lambda c: c.moe_sum(X, scales=2), "keyword argument 'scales'"),
        (lambda c: c.moe_sum(X, timeout="soon"), "timeout is 'soon'"),
        (lambda c: c.topk_softmax(X[0], 1, out=X[0]), "tuple of topk_weights, topk_ids"),
        (lambda c: c.fused_moe(X[0], 3, X[0], X[0]), "experts is of type int"),
        (lambda c: c.empty(4, np.float32, "cuda"), "NumPy"),
    ],
)
def test_type_errors_name_the_argument(any_client, call, cause):
    with pytest.raises(TypeError, match=cause):
        call(any_client)


@pytest.mark.parametrize(
    ("shape", "code"),
    [((-1, -1), "INVALID_ARGUMENT"), (1 << 50, "RESOURCE_EXHAUSTED"), ((1 << 40,) * 2, "RESOURCE")],
)
def test_impossible_regions(client, shape, code):
    with pytest.raises(expertd.Error, match=code):
        client.empty(shape, np.float32)


@pytest.mark.parametrize("strided", [False, True])
def test_large_inline_tensors_equal_those_in_messages(client, strided):
    logits, report = reference.randn(40_000, 12), expertd.Report()
    out = torch.zeros(40_000, 5), torch.zeros(40_000, 5, dtype=torch.int64)
    if strided:
        logits, *out = (each.T.contiguous().T for each in (logits, *out))
    with expertd.connect(client.addresses[1]) as remote:
        remote.topk_softmax(logits, 5, out=tuple(out), report=report)
        assert (report.door, len(report.kernels)) == ("unary", 1)
        assert all(map(torch.equal, out, remote.topk_softmax(logits, 5, door="stream")))
        with pytest.raises(expertd.Error, match="INVALID_ARGUMENT"):
            remote.topk_softmax(logits, 13)
