"""Clients made only of generated stubs, each in a process of its own, over TCP."""

import base64
import json
from pathlib import Path

import indexer_reference as reference
import numpy as np
import pytest
import torch
from indexer_reference import FN, assert_same, assert_scores, ints, sums
from reference import randn

pytest_plugins = ["indexer_fixtures"]

ROOT = Path(__file__).parents[3]
DTYPES = {"DTYPE_F32": torch.float32, "DTYPE_I32": torch.int32, "DTYPE_F8_E4M3FN": FN}

RUN_EXAMPLE = """
import runpy, sys, numpy
_, example, address, saved = sys.argv
sys.argv = [example, address]
variables = runpy.run_path(example)
assert "expertd._native" not in sys.modules
numpy.savez(saved, **{name: variables[name] for name in ("q", "k", "weights", "selected")})
"""

# Makes the calls in a JSON file, where "cache": {} stands for one of two blocks of 8 keys.
RUN_CALLS = """
import json, sys, grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from expertd.v1 import indexer_pb2, memory_pb2, service_pb2_grpc
_, address, device, calls = sys.argv
daemon = service_pb2_grpc.ExpertdStub(grpc.insecure_channel(address))
lease = daemon.OpenLease(memory_pb2.OpenLeaseRequest())
call = {"metadata": [("expertd-lease", next(lease).lease)], "timeout": 30}
made = daemon.CreateRegion(memory_pb2.CreateRegionRequest(bytes=16 * 132, device=device), **call)
blocks = {"dtype": "DTYPE_U8", "shape": [2, 8, 132], "region": {"region": made.region}}
replies = {}
for method, fields in json.load(open(calls)).items():
    if "cache" in fields:
        fields["cache"] = {"blocks": blocks}
    request = ParseDict(fields, getattr(indexer_pb2, method + "Request")())
    response = getattr(daemon, method)(request, **call)
    replies[method] = MessageToDict(response, preserving_proto_field_name=True)
print(json.dumps(replies))
"""


@pytest.fixture(scope="module")
def stubs(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stubs")
    outputs = (f"--python_out={folder}", f"--grpc_python_out={folder}")
    protos = (ROOT / "proto/expertd/v1").glob("*.proto")
    python("-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *outputs, *protos)
    return str(folder)


def test_prefill_and_then_decode(python, stubs, indexer_daemon, tmp_path):
    example, saved = ROOT / "examples/python/stock_indexer.py", tmp_path / "saved.npz"
    address = indexer_daemon.addresses[1]
    output = python("-c", RUN_EXAMPLE, example, address, saved, PYTHONPATH=stubs)
    assert len(output.splitlines()) == 1 + 10
    arrays = {name: torch.from_numpy(array) for name, array in np.load(saved).items()}
    assert arrays["selected"].shape == (260, 16)
    windows = reference.causal_scores(arrays["q"], arrays["k"], arrays["weights"])
    reference.assert_selection(arrays["selected"], windows)


def encode(tensor):
    (dtype,) = (name for name, known in DTYPES.items() if known == tensor.dtype)
    data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
    return {"dtype": dtype, "shape": list(tensor.shape), "data": base64.b64encode(data).decode()}


def decode(fields):
    if "data" not in fields:
        return fields
    data = torch.frombuffer(bytearray(base64.b64decode(fields["data"])), dtype=torch.uint8)
    return data.view(DTYPES[fields["dtype"]]).view([int(size) for size in fields["shape"]])


def test_what_a_request_may_leave_out(python, stubs, indexer_daemon, device, tmp_path):
    """The project's own clients always describe their outputs and set every option."""
    x, k, weights, logits = randn(3, 256), randn(10, 128), randn(2, 32), randn(2, 9)
    x[1] = 0
    q, (keys, scales) = reference.quantize(randn(2, 32, 128))[0], reference.quantize_keys(k)
    paged, starts, ends = {"cache": {}, "block_table": ints([[1, 0]])}, ints([0, 0]), ints([9, 10])
    calls = {
        "PerTokenGroupQuant": {"x": x},
        "IndexerKQuantAndCache": {"cache": {}, "k": k, "slot_mapping": ints([*range(8, 16), 0, 1])},
        "GatherIndexerKQuantCache": {
            **paged,
            "cu_seq_lens": sums([10]),
            "keys": {"shape": [11, 128]},
        },
        "Fp8MqaLogits": {
            "q": q,
            "keys": keys,
            "key_scales": scales[:, 0],
            "weights": weights,
            "row_starts": starts,
            "row_ends": ends,
        },
        "Fp8PagedMqaLogits": {**paged, "q": q[None], "weights": weights, "seq_lens": ints([10])},
        "TopKPerRowPrefill": {"logits": logits, "row_ends": ints([9, 2]), "top_k": 3},
        "TopKPerRowDecode": {
            "logits": logits,
            "seq_lens": ints([9, 2]),
            "top_k": 3,
            "raw_indices": {},
        },
    }
    (path := tmp_path / "calls.json").write_text(json.dumps(calls, default=encode))
    output = python("-c", RUN_CALLS, indexer_daemon.addresses[1], device, path, PYTHONPATH=stubs)
    quant, stored, gathered, dense, cached, prefill, decoded = json.loads(
        output, object_hook=decode
    ).values()

    assert_same(quant["values"], reference.quantize(x)[0])
    assert_same(quant["scales"], reference.quantize(x)[1])
    assert stored == {}
    assert_same(gathered["keys"], torch.cat([keys, torch.zeros(1, 128, dtype=FN)]))
    assert_same(gathered["key_scales"], torch.cat([scales, torch.zeros(1, 1)]))
    scores = torch.nn.functional.pad(reference.scores(q, keys, scales, weights), (0, 6))
    scores = reference.windowed(scores, starts, ends)
    assert_scores(dense["logits"], scores[:, :10], outside=0)
    assert_scores(cached["logits"], scores, outside=0)
    assert list(prefill) == ["indices"]
    for indices in prefill["indices"], decoded["indices"], decoded["raw_indices"]:
        assert_same(indices, reference.top_k([logits[0], logits[1, :2]], 3))
