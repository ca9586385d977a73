"""What a call costs by each door and beside a long call, and what merging gains.

The doors' and merging's figures, but for the in-process one, are `expertctl bench`'s, the median
over alternating rounds. The model has random weights in Qwen3-30B's layer shape.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from random_model import write_model

import expertd
from expertd import _programs

# Clients, the tokens of each, and its pause between layers.
WALKS = [(8, 16, "0"), (3, 16, "100us"), (8, 1, "0"), (4, 1, "100us")]


def bench(client: expertd.Client, **flags: object) -> list[dict[str, Any]]:
    command = [str(_programs.path("expertctl")), "bench", "--json", f"--address={client.address}"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    return list(json.loads(subprocess.check_output(command))["results"])


def in_process(device: str) -> list[float]:
    program = _programs.path("expertd").resolve().with_name("bench_in_process")
    figures = subprocess.check_output([program, device]).splitlines()[-1]  # The log comes first.
    return list(map(float, figures.split()))


def busy_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def idle_share(client: expertd.Client, seconds: float = 2) -> float:
    time.sleep(0.2)  # Until it has stopped spinning.
    before = busy_seconds(client.pid)
    time.sleep(seconds)
    return (busy_seconds(client.pid) - before) / seconds


def doors(options: argparse.Namespace) -> None:
    columns = ("p50_us", "p99_us", "calls_per_s", "device_us")
    rounds, linked = defaultdict(list), []
    with expertd.launch(devices=options.device) as client:
        clients = f"1,{4 * len(os.sched_getaffinity(0))}"
        for _ in range(options.rounds):
            linked.append(in_process(options.device))
            for row in bench(client, tokens=1, clients=clients, calls=20000, duration="400ms"):
                rounds[row["call"], row["door"], row["clients"]].append(row)
        idle = idle_share(client)
    print(f"{'call':14}{'door':8}{'clients':>8}" + "".join(f"{name:>13}" for name in columns))
    medians = map(statistics.median, zip(*linked, strict=True))
    print(f"{'in process':30}" + "".join(f"{value:13.1f}" for value in medians))
    for (call, door, count), rows in rounds.items():
        medians = (statistics.median(row[name] for row in rows) for name in columns)
        print(f"{call:14}{door:8}{count:8}" + "".join(f"{value:13.1f}" for value in medians))
    print(f"Idle with an open ring, the daemon uses {idle:.3%} of a core.")


def merging(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), options.layers)
        client = expertd.launch(devices=options.device, model=folder, flags=options.flag)
    print(
        f"{'clients':>8}{'tokens':>8}{'gap':>8}{'off, /s':>10}{'on, /s':>10}{'gain':>7}{'batch':>7}"
    )
    with client:
        for clients, tokens, gap in WALKS:
            flags = {"clients": clients, "tokens": tokens, "gap": gap, "duration": options.duration}
            flags.update(ops="walk", doors="ring", calls=10**6)
            rounds = [
                [bench(client, **flags, merge=merge)[0] for merge in (False, True)]
                for _ in range(options.rounds)
            ]
            off, on = (
                statistics.median(row["calls_per_s"] for row in rows)
                for rows in zip(*rounds, strict=True)
            )
            batch = statistics.median(row["batch_calls"] for _, row in rounds)
            print(f"{clients:8}{tokens:8}{gap:>8}{off:10.1f}{on:10.1f}{on / off:7.2f}{batch:7.1f}")


def beside(options: argparse.Namespace) -> None:
    """A one-token call every 10 ms, while another client selects for 16,384 tokens on 2M keys."""
    tokens, keys, heads, blocks = 16384, 1 << 21, 64, 2048
    q, weights = np.ones((tokens, heads, 128), np.float16), np.ones((tokens, heads), np.float32)
    table = np.arange(keys // 64, dtype=np.int32)[None] % blocks
    starts, lengths = np.array([0, tokens], np.int32), np.array([keys], np.int32)
    logits, times = np.ones((1, 128), np.float32), []
    with expertd.launch(devices=options.device) as client, expertd.connect(client.address) as other:
        cache = other.indexer_cache(blocks)
        random = np.random.default_rng(0).standard_normal((blocks * 64, 128), np.float32)
        other.indexer_k_quant_and_cache(random, cache, np.arange(len(random)))
        client.topk_softmax(logits, 8)
        with ThreadPoolExecutor() as pool:
            arguments = (q, weights, cache, table, starts, lengths, 2048)
            long = pool.submit(other.indexer_select, *arguments, timeout=10)
            while not long.done():
                began = time.perf_counter()
                client.topk_softmax(logits, 8)
                times.append(time.perf_counter() - began)
                time.sleep(0.01)
    print(
        f"Beside a long call ({long.exception() or 'finished'}), {len(times)} one-token calls took "
        f"{statistics.median(times) * 1e3:.1f} ms at the median, "
        f"and {max(times) * 1e3:.1f} at most."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["doors", "beside", "merging"], help="by default all")
    parser.add_argument("--device", help="by default the daemon's first")
    parser.add_argument("--layers", type=int, help="of 1152 MiB: 24 on a GPU, and 4 on the CPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--duration", help="of each walk: 4s on a GPU, and 30s on the CPU")
    parser.add_argument("--flag", action="append", default=[], help="for the model's daemon")
    options = parser.parse_args()
    if options.device is None:
        with expertd.launch() as client:
            options.device = client.devices()[0].name
    options.layers = options.layers or (4 if options.device == "cpu" else 24)
    options.duration = options.duration or ("30s" if options.device == "cpu" else "4s")
    for part in (doors, beside, merging):
        if options.part in (None, part.__name__):
            part(options)


if __name__ == "__main__":
    main()
