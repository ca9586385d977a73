"""vLLM with expertd beside stock vLLM, on a random model of Qwen3-30B's shape.

Engines that fit the card together start together, and are timed one by one; the others take turns.
Each result is printed as soon as it is known. The exit status is 1 if a process or a check failed.
"""

import argparse
import contextlib
import json
import os
import shlex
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
    add("--parts", nargs="+", choices=(*PARTS, "offload"), default=PARTS)
    add("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="some parts take the first")
    add("--seconds", type=float, default=3600, help="after which nothing more is measured")
    add("--layers", type=int, default=48)
    add("--vocabulary", type=int, default=VOCABULARY)
    add("--shape", type=int, nargs=4, default=QWEN3_30B, help="H I E K")
    add("--batch", type=int, nargs="+", default=[1, 16, 128], help="the sequences that decode")
    add("--prompt", type=int, nargs="+", default=[128, 512, 2048, 8192], help="tokens to prefill")
    cells = [(2, 1), (3, 1), (2, 16), (3, 16)]
    add("--replicas", type=engines_by_batch, nargs="+", default=cells, metavar="ENGINESxBATCH")
    add("--cached-share", type=float, default=0.25, help="of the experts' bytes, for `offload`")
    add("--offload-batch", type=int, nargs="+", default=[1, 8])
    add("--offload-prompt", type=int, default=2048)
    add("--embedding-scale", type=float, default=256, help="less makes tokens pick alike")
    add("--steps", type=int, default=64, help="of a round of decoding; at least 16")
    add("--device", default="cuda:0", help="the daemon's; cpu goes with vLLM's CPU build")
    add("--python", help="one that has vLLM; by default this one, or a new environment's")
    add("--engine-arguments", type=json.loads, default={}, help="JSON, for vLLM's LLM class")
    add("--daemon-flags", type=shlex.split, default=[], metavar="'FLAGS'")
    add("--keep", type=Path, help="a folder that keeps a model and compiled code for the next run")
    add("--out", type=Path, default=ROOT / "build/bench")
    options = parser.parse_args()
    if options.steps < 16:
        parser.error(f"--steps is {options.steps}, but must be at least 16")
    if not 0 < options.cached_share < 1:
        parser.error(f"--cached-share is {options.cached_share}, but must be between 0 and 1")
    options.keep = options.keep and options.keep.resolve()
    return options


def measure(options, device, folder, clock, report):
    record_entry_points(folder / "site")
    parts = Parts(options, report, on_gpu=device.name != "cpu")
    plan = plan_turns(options, device.free_bytes)
    report.in_turns = len(plan) > 1
    with contextlib.ExitStack() as stack:
        turns = [
            stack.enter_context(Turn(groups, options, device, folder, clock, report))
            for groups in plan
        ]
        for index, (groups, turn) in enumerate(zip(plan, turns, strict=True)):
            names = [f"{group.format}-{role}" for group in groups for role in group.roles]
            report.note(f"turn {index + 1} of {len(plan)}: {' '.join(names)}")
            turn.start(*turns[index + 1 : index + 2])
            parts.run(turn)
            turn.close()
            if wanted := {group.format for later in plan[index + 1 :] for group in later}:
                for format in {group.format for group in groups} - wanted:
                    turn.remove_model(format)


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
    facts |= {"vocabulary": options.vocabulary, "embedding scale": options.embedding_scale}
    report = Report(options.out, clock, facts)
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
