"""One real GPU, opened as two devices. models/test_spread.py has more devices, on the mock GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import assert_near
from test_mapped import capture, finish, gpu_torch, save, tokens  # noqa: F401

import expertd

pytestmark = pytest.mark.usefixtures("gpu_torch")

F32 = {"out_dtype": torch.float32}
cases = pytest.mark.parametrize("name", ["qwen1.5", "mxfp4"])
placements = pytest.mark.parametrize("cached", [False, True], ids=["resident", "cached"])


def launch(folder, devices, *flags):
    flags = ["--reserve_tokens=256", "--stream_tokens=20", *flags]
    return expertd.launch(devices=devices, model=folder, flags=flags, timeout=20)


def launch_halves(folder, cached):
    devices = ["cpu"] * cached + ["cuda:0", "cuda:0.1"]
    return launch(folder, devices, "--ranks=cuda:0+cuda:0.1", "--budget_mib=cuda:0=96,cuda:0.1=64")


@cases
@placements
def test_a_served_call_in_a_graph(name, cached, tmp_path):
    folder = save(name, tmp_path)
    with launch(folder, "cuda:0") as one, launch_halves(folder, cached) as spread:
        layer = spread.models()[0].layers[-1]
        assert [share.cached for share in layer.shares] == [cached] * 2
        for count in 1, 24, 4000:  # The last one's sums are too large for the copying kernel.
            x = tokens(count, layer.hidden)
            graph, out = capture(lambda x=x: spread.moe_layer(x, layer.layer, **F32))
            for seed in range(20 if count == 1 else 2):  # So many become the daemon's own graph.
                x.copy_(tokens(count, layer.hidden, seed))
                graph.replay()
                finish(spread)
                assert_near(out, one.moe_layer(x, layer.layer, **F32), 1e-2 if cached else 2**-8)
                assert cached or torch.equal(out, spread.moe_layer(x, layer.layer, **F32))


@cases
@placements
def test_mapped_ranks_summed_over_gloo(name, cached, tmp_path):
    """NCCL refuses two ranks on one card."""
    folder = save(name, tmp_path)
    with launch(folder, "cuda:0") as one, launch_halves(folder, cached) as spread:
        layer = one.models()[0].layers[-1]
        x = tokens(24, layer.hidden).cpu()
        torch.save(x, tmp_path / "x.pt")
        command = ["timeout", "100", sys.executable, Path(__file__).with_name("mapped_rank.py")]
        ranks = [subprocess.Popen([*command, rank, spread.address, tmp_path]) for rank in "01"]
        assert [rank.wait() for rank in ranks] == [0, 0]
        for rank in "01":
            part, total = torch.load(tmp_path / f"{rank}.pt")
            assert_near(total, one.moe_layer(x, layer.layer, **F32), 1e-2 if cached else 2**-8)
            assert (total - part).norm() > 0.05 * total.norm()  # The other rank had a part too.


def test_the_daemon_times_the_cards_and_deals_the_experts_itself(tmp_path):
    folder, budgets = save("qwen1.5", tmp_path), "--budget_mib=cuda:0=96,cuda:0.1=64"
    flags = budgets, "--map_weights=off", "--reserve_tokens=24"
    with launch(folder, "cuda:0") as one, launch(folder, "cpu,cuda:0,cuda:0.1", *flags) as spread:
        layer = spread.models()[0].layers[-1]
        x = tokens(24, layer.hidden)
        assert len(layer.shares) == 2
        assert_near(spread.moe_layer(x, layer.layer), one.moe_layer(x, layer.layer), 1e-2)
