"""GPUs' tensors that go through host memory: AMD's, Intel's, and CUDA's when there is no ring."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mock_tensors
import pytest
import reference
import torch
from reference import HIDDEN, assert_near, assert_routing, randn

import expertd
from expertd import _native
from expertd.integrations._remote import Remote


@pytest.fixture(params=["hip", "xpu"])
def on_gpu(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Any]:
    monkeypatch.setattr(torch.version, request.param, "1")
    kind = mock_tensors.ROCM if request.param == "hip" else mock_tensors.ONEAPI
    made = mock_tensors.tensor_type(kind)
    yield made
    assert made.streams == 0


@pytest.mark.parametrize("ordered", [False, True])
def test_calls(any_client: expertd.Client, on_gpu: Any, ordered: bool) -> None:
    logits = randn(6, 12)
    for view in logits, logits.T, logits[:0]:
        routing = any_client.topk_softmax(view.as_subclass(on_gpu), 3, stream_ordered=ordered)
        assert all(isinstance(part, on_gpu) for part in routing)
        assert_routing(routing, reference.topk_softmax(view, 3))


def test_weights(any_client: expertd.Client, on_gpu: Any) -> None:
    x, (w13, w2) = randn(3, HIDDEN, dtype=torch.bfloat16), reference.weights()
    weights, ids = any_client.topk_softmax(randn(3, 8), 2)
    experts = any_client.load_experts(w13.as_subclass(on_gpu), w2.as_subclass(on_gpu))
    y = any_client.fused_moe(x.as_subclass(on_gpu), experts, weights, ids)
    assert_near(y, reference.fused_moe(x, w13, w2, weights, ids), 1e-2)


def test_an_nvidia_gpu_of_the_same_number_is_not_theirs(
    on_gpu: Any, mock_modules: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_native, "cuda_ordinal", lambda name, uuid: 0)
    with expertd.launch(devices="mock:0", flags=[mock_modules]) as client:
        x = torch.ones(1, 2, 8).as_subclass(on_gpu)
        assert client.moe_sum(x).tolist() == [[2] * 8]
        with pytest.raises(expertd.Error, match="shares no memory"):
            client.empty(4, torch.float32, x.device)


def test_the_adapters_keep_them_out_of_graphs(client: expertd.Client, on_gpu: Any) -> None:
    assert not Remote(client, expertd.LayerRef(0), client.models()[0].layers[0].experts).capturable


def test_a_call_that_cannot_be_enqueued_blocks(checkpoint: Path) -> None:
    on_gpu = mock_tensors.tensor_type(mock_tensors.CUDA)
    with expertd.launch(devices="cpu", model=checkpoint, flags=["--max_lease_rings=1"]) as client:
        x = randn(3, HIDDEN, dtype=torch.bfloat16)
        for view in x, x.T.contiguous().T:
            y = client.moe_layer(view.as_subclass(on_gpu), 0, stream_ordered=True)
            assert_near(y, reference.moe_layer(x)[0], 1e-2)
        with pytest.raises(expertd.Error, match="layer 5"):
            client.moe_layer(x.as_subclass(on_gpu), 5, stream_ordered=True)
        client.check()
    assert on_gpu.streams > 0
