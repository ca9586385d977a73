"""What an operator sees of an expert cache."""

import json
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest
import reference
import torch
from prometheus_client.parser import text_string_to_metric_families

import expertd
from expertd import _programs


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


def expertctl(client, *words):
    command = [_programs.path("expertctl"), f"--address={client.address}", *words]
    return subprocess.run(command, capture_output=True, text=True)


def rows(client, *words):
    return [line.split() for line in expertctl(client, *words).stdout.splitlines() if line]


def test_metrics_follow_a_model_that_comes_and_goes(cached, checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path / "root" / "m")
    with cached(f"--model_root={tmp_path / 'root'}") as client:
        assert scrape(tmp_path / "log")[1] == {}
        (layer,) = client.load_model("m").layers
        make_traffic(client)
        counters, metrics = scrape(tmp_path / "log")
        assert counters == {"expertd_cache_experts", "expertd_cache_copies"}
        dashboard = (Path(__file__).parents[3] / "deploy/dashboard.json").read_text()
        assert (
            {"experts_total"} < set(re.findall(r"expertd_cache_(\w+)", dashboard)) <= set(metrics)
        )
        assert metrics.pop("fetch_seconds")["m",] > 0 and metrics.pop("cpu_seconds")["m",] > 0
        assert metrics == {
            "experts_total": {("0", "m", "hit"): 2, ("0", "m", "fetched"): 3, ("0", "m", "cpu"): 1},
            "copies_total": {("m",): 3},
            "held": {(expert, "0", "m"): 1 for expert in "125"},
            "slots": {("m",): reference.EXPERTS},
            "host_experts": {("m",): reference.EXPERTS},
            "expert_bytes": {("m",): layer.experts.bytes / reference.EXPERTS},
        }
        assert rows(client, "experts", "--model=m")[1][:2] == ["m", "0"]
        client.unload_model("m")
        assert scrape(tmp_path / "log")[1] == {}
        assert expertctl(client, "experts").stdout == "the daemon has no model\n"


def test_expertctl_shows_the_cache_and_each_expert(cached, checkpoint):
    with cached(model=checkpoint) as client:
        (idle,) = json.loads(expertctl(client, "experts", "--json").stdout)["caches"]
        assert idle["hit_rate"] is idle["link_gb_per_s"] is idle["cpu_gb_per_s"] is None
        make_traffic(client)
        shown = json.loads(expertctl(client, "experts", "--json").stdout)
        (cache,), (layer,) = shown["caches"], shown["layers"]
        outcomes = {"cache": 0, "hit": 2, "fetched": 3, "cpu": 1, "hit_rate": 2 / 6}
        assert cache.pop("link_gb_per_s") > 0 and cache.pop("cpu_gb_per_s") > 0
        assert cache.pop("expert_bytes") * 8 == client.models()[0].layers[0].experts.bytes
        assert cache == outcomes | {"slots": 8, "host_experts": 8, "copies": 3}
        assert layer.pop("experts") == [
            {"expert": e, "tokens": tokens, "share": tokens / 9, "cached": e in (1, 2, 5)}
            for e, tokens in enumerate([1, 4, 3, 0, 0, 1, 0, 0])
        ]
        assert layer == outcomes | {"layer": 0, "sampled": 9}

        text = [" ".join(row) for row in rows(client, "experts", "--layer=0")]
        assert text[1].startswith("0 8 8 0.00 33.3 50.0 16.7 3 ")
        assert text[3] == "0 3 33.3 50.0 16.7 9 77.8 1*:44.4% 2*:33.3% 0:11.1% 5*:11.1%"
        assert text[5:8] == ["1 4 44.4 yes", "2 3 33.3 yes", "0 1 11.1 no"] and len(text) == 13
        assert " ".join(rows(client, "experts", "--interval=10ms")[3]) == "0 3 - - - 0 - -"
        assert " ".join(rows(client, "models")[-1]) == (
            "0 mock:0 0.00 from 0.00 GiB in host memory; misses are fetched from 2 tokens"
        )
        for flag, cause in [("--layer=1", "no layer of that"), ("--model=a\nb", r'model "a\nb"')]:
            refused = expertctl(client, "experts", flag)
            assert refused.returncode == 1 and cause in refused.stderr


def test_a_shard_names_its_experts_by_their_ids(cached, checkpoint):
    with (
        expertd.launch(devices="cpu", model=checkpoint, flags=["--shard=0/2"]) as other,
        cached("--shard=1/2", model=checkpoint) as client,
        expertd.connect(f"{other.address},{client.address}") as both,
    ):
        pick(both, [[1, 5], [5, 7]])
        (layer,) = json.loads(expertctl(client, "experts", "--json").stdout)["layers"]
    assert [each["expert"] for each in layer["experts"] if each["cached"]] == [5, 7]


def test_expertctl_shows_the_experts_of_a_resident_model(checkpoint):
    with expertd.launch(devices="cpu", model=checkpoint, flags=["--expert_sample=1"]) as client:
        pick(client, [[3, 1], [3, 6]])
        assert rows(client, "experts")[1:] == [["0", "4", "75.0", "3:50.0%", "1:25.0%", "6:25.0%"]]
        shown = json.loads(expertctl(client, "experts", "--json").stdout)
    assert shown["caches"] == [] and shown["layers"][0]["cache"] is None
