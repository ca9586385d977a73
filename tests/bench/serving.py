"""vLLM with expertd beside stock vLLM, on a random model of Qwen3-30B's shape.

Engines that fit the card together start together, and are timed one by one; the others take turns.
Each result is printed as soon as it is known. The exit status is 1 if a process or a check failed.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from engines.parts import Parts
from engines.processes import ROOT, Clock, python_with_vllm, save_logs
from engines.report import Report
from engines.turns import Turn, plan_turns, record_entry_points
from random_model import QWEN3_30B, VOCABULARY

import expertd

PARTS = ("decode", "prefill", "accuracy", "bits", "replicas", "restart")
FORMATS = ("bf16", "fp8")


def engines_by_batch(text):
    count, batch = map(int, text.split("x"))
    return count, batch


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="replicas take the first")
    add("--seconds", type=float, default=3600, help="after which nothing more is measured")
    add("--layers", type=int, default=48)
    add("--vocabulary", type=int, default=VOCABULARY)
    add("--shape", type=int, nargs=4, default=QWEN3_30B, help="H I E K")
    add("--batch", type=int, nargs="+", default=[1, 16, 128], help="the sequences that decode")
    add("--prompt", type=int, nargs="+", default=[128, 512, 2048, 8192], help="tokens to prefill")
    cells = [(2, 1), (3, 1), (2, 16), (3, 16)]
    add("--replicas", type=engines_by_batch, nargs="+", default=cells, metavar="ENGINESxBATCH")
    add("--steps", type=int, default=64, help="of a round of decoding; at least 16")
    add("--device", default="cuda:0", help="the daemon's; cpu goes with vLLM's CPU build")
    add("--python", help="one that has vLLM; by default this one, or a new environment's")
    add("--engine-arguments", type=json.loads, default={}, help="JSON, for vLLM's LLM class")
    add("--out", type=Path, default=ROOT / "build/bench")
    options = parser.parse_args()
    if options.steps < 16:
        parser.error(f"--steps is {options.steps}, but must be at least 16")
    return options


def measure(options, device, folder, clock, report):
    record_entry_points(folder / "site")
    parts = Parts(options, report, on_gpu=device.name != "cpu")
    turns = plan_turns(options, device.free_bytes)
    report.in_turns = len(turns) > 1
    for index, groups in enumerate(turns):
        names = [f"{group.format}-{role}" for group in groups for role in group.roles]
        report.note(f"turn {index + 1} of {len(turns)}: {' '.join(names)}")
        with Turn(groups, options, device, folder, clock, report) as turn:
            turn.start()
            parts.run(turn)
        wanted = {group.format for later in turns[index + 1 :] for group in later}
        for format in {group.format for group in groups} - wanted:
            shutil.rmtree(folder / format)


def out_of_time(*_):
    raise TimeoutError


def main():
    options = parse_options()
    signal.signal(signal.SIGTERM, out_of_time)  # The results so far are still plotted.
    # Neither may leak into the engines that are measured without it.
    for name in ("EXPERTD_ADDRESS", "CUDA_MPS_PIPE_DIRECTORY"):
        os.environ.pop(name, None)
    try:
        with expertd.launch(devices=options.device) as probe:
            device = probe.devices()[0]
    except expertd.Error as error:
        print(f"Serving: skipped, as {options.device} does not open: {error.message}")
        return 0
    options.python = options.python or python_with_vllm()
    clock = Clock(options.seconds)
    facts = {"device": device.description, "layers": options.layers, "shape": options.shape}
    report = Report(options.out, clock, facts | {"vocabulary": options.vocabulary})
    with tempfile.TemporaryDirectory(prefix="serving-") as folder:
        try:
            measure(options, device, Path(folder), clock, report)
        except TimeoutError:
            report.check(False, "measuring everything in the time given")
        finally:
            save_logs(Path(folder), options.out / "serving.log")
            report.finish()
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
