"""Runs the indexer with grpcio and NumPy alone: a prefill, and then decode steps.

The key cache stays in the daemon, so a step sends only its new tokens. docs/protocol.md says
how to generate the stubs.
"""

import sys

import grpc
import numpy as np

from expertd.v1 import device_pb2, indexer_pb2, memory_pb2, service_pb2_grpc, tensor_pb2

PROMPT, TOKENS, HEADS, TOP_K = 250, 260, 32, 16
BLOCKS, BLOCK_SIZE, KEY_BYTES = 8, 64, 132
DTYPES = {"float16": tensor_pb2.DTYPE_F16, "int32": tensor_pb2.DTYPE_I32}

random = np.random.default_rng(0)
q = random.normal(size=(TOKENS, HEADS, 128)).astype(np.float16)
k = random.normal(size=(TOKENS, 128)).astype(np.float16)
weights = random.normal(size=(TOKENS, HEADS)).astype(np.float16)
block_table = np.int32([[5, 2, 7, 0, 3]])  # One request, in any five blocks of the cache.
selected = np.empty((TOKENS, TOP_K), np.int32)


def inline(array: np.ndarray) -> tensor_pb2.Tensor:
    dtype = DTYPES[array.dtype.name]
    return tensor_pb2.Tensor(dtype=dtype, shape=array.shape, data=array.tobytes())


def step(cache: indexer_pb2.IndexerCache, first: int, end: int) -> indexer_pb2.IndexerSelectRequest:
    """Stores the keys of the tokens from `first` up to `end`, and selects for them."""
    block, offset = np.divmod(np.arange(first, end, dtype=np.int32), BLOCK_SIZE)
    return indexer_pb2.IndexerSelectRequest(
        cache=cache,
        k=inline(k[first:end]),
        slot_mapping=inline(block_table[0, block] * BLOCK_SIZE + offset),
        q=inline(q[first:end]),
        weights=inline(weights[first:end]),
        block_table=inline(block_table),
        cu_seq_lens=inline(np.int32([0, end - first])),
        seq_lens=inline(np.int32([end])),
        top_k=TOP_K,
        ue8m0=True,
    )


with grpc.insecure_channel(sys.argv[1]) as channel:
    daemon = service_pb2_grpc.ExpertdStub(channel)
    lease = daemon.OpenLease(memory_pb2.OpenLeaseRequest())  # The cache lives while this is open.
    call = {"metadata": [("expertd-lease", next(lease).lease)], "timeout": 30}

    # A cache lies on the device that runs the calls, by default the daemon's first.
    device = daemon.ListDevices(device_pb2.ListDevicesRequest(), **call).devices[0].name
    size = BLOCKS * BLOCK_SIZE * KEY_BYTES
    region = daemon.CreateRegion(memory_pb2.CreateRegionRequest(bytes=size, device=device), **call)
    cache = indexer_pb2.IndexerCache(
        blocks=tensor_pb2.Tensor(
            dtype=tensor_pb2.DTYPE_U8,
            shape=[BLOCKS, BLOCK_SIZE, KEY_BYTES],
            region=tensor_pb2.RegionOffset(region=region.region),
        )
    )

    for first, end in [(0, PROMPT), *((t, t + 1) for t in range(PROMPT, TOKENS))]:
        response = daemon.IndexerSelect(step(cache, first, end), **call)
        selected[first:end] = np.frombuffer(response.indices.data, "<i4").reshape(-1, TOP_K)
        print(f"token {end - 1} attends to", *selected[end - 1])
    lease.cancel()
