"""Routes one token with grpcio alone. docs/protocol.md says how to generate the stubs."""

import struct
import sys

import grpc

from expertd.v1 import route_pb2, service_pb2_grpc, tensor_pb2

logits = tensor_pb2.Tensor(
    dtype=tensor_pb2.DTYPE_F32, shape=[1, 4], data=struct.pack("<4f", 0, 3, 1, 2)
)
with grpc.insecure_channel(sys.argv[1]) as channel:
    request = route_pb2.TopkSoftmaxRequest(logits=logits, k=2, renormalize=True)
    response = service_pb2_grpc.ExpertdStub(channel).TopkSoftmax(request, timeout=30)

ids = struct.unpack("<2i", response.topk_ids.data)
weights = struct.unpack("<2f", response.topk_weights.data)
for expert, weight in zip(ids, weights, strict=True):
    print(f"expert {expert}: {weight:.4f}")
