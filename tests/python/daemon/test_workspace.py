"""A device's workspace comes back after a large call."""

import re
from pathlib import Path

import reference
import torch
from daemons import eventually

import expertd


def resident_mib(pid):
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def test_host_workspace_falls_back_when_idle(checkpoint):
    # With so large a reserve the workspace does not grow: its pages are only touched.
    flags = ["--reserve_tokens=400000"]
    with expertd.launch(devices="cpu", model=checkpoint, flags=flags) as client:
        x = client.empty((200_000, reference.HIDDEN), dtype=torch.bfloat16).fill_(1)
        out = client.empty(x.shape, dtype=torch.bfloat16).zero_()
        small = client.moe_layer(x[:4], 0)
        tensors_mib = 2 * x.nbytes >> 20
        before = resident_mib(client.pid) + tensors_mib
        client.moe_layer(x, 0, out=out)
        assert resident_mib(client.pid) > before + 100
        # Small calls meanwhile do not hold it.
        eventually(
            lambda: (
                torch.equal(client.moe_layer(x[:4], 0), small)
                and resident_mib(client.pid) < before + 16
            )
        )


def test_gpu_workspace_falls_back_when_idle(mock_modules):
    with expertd.launch(devices="mock:0", flags=[mock_modules]) as client:

        def free():
            return client.devices()[0].free_bytes

        before = free()
        x = torch.ones(8192, 1, 1024)
        for _ in range(2):
            assert torch.equal(client.moe_sum(x), x[:, 0])
            assert free() < before - x.nbytes
            eventually(lambda: free() >= before)
