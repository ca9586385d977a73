"""What an operator sees of an expert cache."""

import re
import shutil
import urllib.request

import pytest
import reference
import torch
from prometheus_client.parser import text_string_to_metric_families

import expertd


def scrape(log):
    """The types of the cache's families, and its samples by name and then by sorted labels."""
    port = re.search(r"metrics on port (\d+)", log.read_text())[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    families = [each for each in families if each.name.startswith("expertd_cache_")]
    samples = {
        family.samples[0].name.removeprefix("expertd_cache_"): {
            tuple(sample.labels.values()): sample.value for sample in family.samples
        }
        for family in families
    }
    assert len(samples) == len(families)
    return {each.name for each in families if each.type == "counter"}, samples


@pytest.fixture
def cached(tmp_path, mock_modules):
    """Starts a daemon whose mock GPU caches every layer, and whose calls fetch all their misses."""

    def launch(*flags, **options):
        flags = [mock_modules, "--monitor_host=127.0.0.1", "--metrics_port=0", *flags]
        flags += ["--stream_tokens=2", "--reserve_tokens=16", "--expert_sample=1"]
        return expertd.launch(
            devices="cpu,mock:0", flags=flags, log_file=tmp_path / "log", **options
        )

    return launch


def pick(client, ids, **options):
    ids = torch.tensor(ids, dtype=torch.int32)
    x = reference.randn(len(ids), reference.HIDDEN, dtype=torch.bfloat16)
    client.fused_moe(x, expertd.LayerRef(0), torch.ones(ids.shape), ids, **options)


def make_traffic(client):
    """Experts 1, 2 and 5 are fetched, 1 and 2 are then hits, and the CPU takes 0."""
    pick(client, [[1, 2], [1, 5]])
    pick(client, [[1, 2], [1, 2]])
    pick(client, [[0, -1]], device="cpu")


def test_metrics_follow_a_model_that_comes_and_goes(cached, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "root" / "m")
    with cached(f"--model_root={tmp_path / 'root'}") as client:
        assert scrape(tmp_path / "log")[1] == {}
        (layer,) = client.load_model("m").layers
        make_traffic(client)
        counters, metrics = scrape(tmp_path / "log")
        assert counters == {"expertd_cache_experts", "expertd_cache_copies"}
        assert metrics.pop("fetch_seconds")["m",] > 0 and metrics.pop("cpu_seconds")["m",] > 0
        assert metrics == {
            "experts_total": {("0", "m", "hit"): 2, ("0", "m", "fetched"): 3, ("0", "m", "cpu"): 1},
            "copies_total": {("m",): 3},
            "held": {(expert, "0", "m"): 1 for expert in "125"},
            "slots": {("m",): reference.EXPERTS},
            "host_experts": {("m",): reference.EXPERTS},
            "expert_bytes": {("m",): layer.experts.bytes / reference.EXPERTS},
        }
        client.unload_model("m")
        assert scrape(tmp_path / "log")[1] == {}
