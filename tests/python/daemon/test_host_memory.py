"""A daemon on a machine that runs short of memory, as its own /proc/meminfo tells it."""

import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch
from daemons import eventually

import expertd
from expertd import _programs

UNSHARE = ["unshare", "--map-root-user", "--mount"]
KEPT_BACK_MIB = 64
Short = tuple[str, Callable[[int], None]]


@pytest.fixture
def short(tmp_path: Path) -> Iterator[Short]:
    """A daemon's address, and a way to set how many MiB it may take."""
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0:
        pytest.skip("no mount namespaces")
    meminfo, log = tmp_path / "meminfo", tmp_path / "log"

    def leave(mib: int) -> None:
        meminfo.write_text(f"MemAvailable: {(KEPT_BACK_MIB + mib) << 10} kB\n")

    leave(4096)
    command = [*UNSHARE, "sh", "-c", 'mount --bind "$0" /proc/meminfo && exec "$@"', str(meminfo)]
    command += [str(_programs.path("expertd")), "--devices=cpu", "--listen=127.0.0.1:0"]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as daemon:
        try:
            yield eventually(lambda: re.search(r"serving on (.+)\n", log.read_text()))[1], leave
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


def test_inline_tensors_are_refused_while_the_host_has_no_room(short: Short) -> None:
    address, leave = short
    large, small = torch.randn(2048, 1, 1024), torch.randn(4, 1, 1024)
    # Each token goes to eight experts, so the reply is eight times the request.
    tokens, ids = large[:256, 0], torch.arange(8, dtype=torch.int32).repeat(256, 1)
    with expertd.connect(address) as client:
        leave(4)
        with pytest.raises(expertd.Error, match=r"RESOURCE_EXHAUSTED: x needs \S+ .iB of host"):
            client.moe_sum(large)
        with pytest.raises(expertd.Error, match=r"permuted needs \S+ .iB of host memory"):
            client.moe_permute(tokens, ids, num_experts=8)
        assert torch.equal(client.moe_sum(small), small[:, 0])
        leave(4096)
        assert torch.equal(client.moe_sum(large), large[:, 0])


def test_a_connection_leaves_host_memory_to_others(short: Short) -> None:
    address, leave = short
    with expertd.connect(address) as greedy, expertd.connect(address) as other:
        blocks = (128 << 20) // (64 * 132)
        held = greedy.indexer_cache(blocks)
        leave(8)
        with pytest.raises(expertd.Error, match=r"RESOURCE_EXHAUSTED.*free for other clients"):
            greedy.indexer_cache(100)
        other.indexer_cache(100)
        del held
        greedy.indexer_cache(100)
