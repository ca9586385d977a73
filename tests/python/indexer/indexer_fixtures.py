"""The indexer tests' plugin: a client of each device over each transport."""

import indexer_reference as reference
import pytest
import torch
from reference import randn

import expertd


class Rig:
    """A cache is a mapped tensor over the Unix socket, and stays in the daemon over TCP."""

    def __init__(self, client, device):
        self.client, self.device = client, device
        self.local = client.address.startswith("unix:")

    def put(self, *tensors):
        """Copies on the device."""
        copies = [tensor.to(self.device, copy=True) for tensor in tensors]
        return copies if len(copies) > 1 else copies[0]

    def full(self, shape, value, dtype=torch.int32):
        return self.put(torch.full(shape, value).to(dtype))

    def cache(self, contents, format=reference.FN, preshuffled=False):
        if self.local:
            blocks = self.client.empty(contents.shape, torch.uint8, self.device).copy_(contents)
            return expertd.IndexerCache(blocks, format, preshuffled)
        count, block_size, key_bytes = contents.shape
        cache = self.client.indexer_cache(
            count,
            block_size,
            key_size=key_bytes // 132 * 128,
            format=format,
            preshuffled=preshuffled,
        )
        cache.blocks.write(contents)
        return cache

    def contents(self, cache):
        return cache.blocks.cpu() if self.local else torch.from_numpy(cache.blocks.read())

    def pages(self, lengths, block_size=64, format=reference.FN, preshuffled=False):
        return Pages(self, lengths, block_size, format, preshuffled)


class Pages:
    """Requests whose random keys lie in a cache. Every other byte of it is NaN."""

    def __init__(self, rig, lengths, block_size, format, preshuffled):
        self.table, count = reference.block_table(lengths, block_size)
        self.keys, self.scales = reference.quantize_keys(randn(sum(lengths), 128), format)
        self.requests = list(zip(self.keys.split(lengths), self.scales.split(lengths), strict=True))
        slots = [
            reference.slots_of(row, torch.arange(length), block_size)
            for row, length in zip(self.table, lengths, strict=True)
        ]
        contents = torch.full((count, block_size, 132), 0xFF, dtype=torch.uint8)
        reference.store(contents, torch.cat(slots), self.keys, self.scales, preshuffled)
        self.cache = rig.cache(contents, format, preshuffled)

    def logits(self, q, weights, row_lengths, width):
        """The clean result for q [B, n, H, 128]."""
        rows = torch.full((len(weights), width), -torch.inf, dtype=torch.float64)
        for r, (query, length) in enumerate(zip(q.flatten(0, 1), row_lengths, strict=True)):
            keys, scales = (part[: max(length, 0)] for part in self.requests[r // q.shape[1]])
            rows[r, : len(keys)] = reference.scores([query], keys, scales, [weights[r]])[0]
        return rows


@pytest.fixture(scope="session")
def indexer_daemon(device):
    """Its small scratch budget makes IndexerSelect split the longer batches."""
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    flags = ["--indexer_scratch_mib=2"]
    with expertd.launch(devices=device, listen=["127.0.0.1:0"], flags=flags) as client:
        yield client


@pytest.fixture(scope="session", params=["unix", "tcp"])
def indexer(request, indexer_daemon, device):
    with expertd.connect(indexer_daemon.addresses[request.param == "tcp"]) as client:
        yield Rig(client, device)
