"""The README's table of kernels: short runs of route, indexer and fused_moe, in one process."""

import argparse
from pathlib import Path

import fused_moe
import indexer
import route
import torch
from gpu import vllm_kernels
from harness import DEFAULT_MODULE_DIR

EXPERTS = [
    "--cases",
    "qwen3-30b:bf16",
    "qwen3-30b:fp8",
    "--tokens",
    "1",
    "16",
    "128",
    "1024",
    "8192",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--module-dir", default=DEFAULT_MODULE_DIR)
    parser.add_argument("--out", type=Path, default=DEFAULT_MODULE_DIR.parents[1] / "bench")
    vllm_kernels.add_option(parser)
    options = parser.parse_args()
    common = [f"--module-dir={options.module_dir}"]
    if options.vllm is not None:
        common.append(f"--vllm={options.vllm}")
    lines = []
    for benchmark, own in (
        (route, []),
        (indexer, ["--heads", "64"]),
        (fused_moe, [*EXPERTS, "--peers", "triton", "torch", f"--out={options.out}"]),
    ):
        found = benchmark.main([*own, *common])
        print(*found, sep="\n", end="\n\n", flush=True)
        lines += found
        torch.cuda.empty_cache()
    print("In short:", *lines, sep="\n  ")


if __name__ == "__main__":
    main()
