"""The experts of kt-kernel, the CPU half of KTransformers, called through its native module.

Its Python package loads checkpoints and needs its own release of torch, so it is left out.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

Tensors = dict[str, Any]

PACKAGE = "kt-kernel==0.7.2"
MATRICES = ("gate", "up", "down")
MAX_TOKENS = 4096
# For each of our formats, its classes in the order in which kt-kernel prefers them.
CLASSES = {
    "bf16": ("AMXBF16_MOE", "AVX2BF16_MOE"),
    "fp8": ("AMXFP8_MOE", "AVX2FP8_MOE"),
    "mxfp4": ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"),
    "int4_32": ("AMXInt4_KGroup_MOE", "AVX2RawInt4_MOE"),
    "int4_row": ("AMXInt4_MOE",),
}
# Its build for each value of --cpu_isa, best first, and the processor's flag that the build needs.
BUILDS = {
    "amx": ("amx", "amx_bf16"),
    "avx512_bf16": ("avx512_bf16", "avx512_bf16"),
    "avx512_vnni": ("avx512_vnni", "avx512_vnni"),
    "avx512": ("avx512_base", "avx512bw"),
    "avx_vnni": ("avx2", "avx_vnni"),
    "avx2": ("avx2", "avx2"),
}


def _build(isa: str | None) -> str | None:
    flags = Path("/proc/cpuinfo").read_text().split()
    usable = (name for cap, (name, flag) in BUILDS.items() if flag in flags and isa in (None, cap))
    return next(usable, None)


def takes(form: str, biased: bool, isa: str | None) -> bool:
    build = _build(isa)
    return build is not None and not biased and (build != "avx2" or form != "int4_row")


def install(tools: Path, isa: str | None) -> Path:
    """Returns the path of the native module."""
    folder = tools / PACKAGE.replace("==", "-")
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, PACKAGE], check=True)
    return next(folder.glob(f"kt_kernel/_kt_kernel_ext_{_build(isa)}.*.so"))


def _import(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("kt_kernel_ext", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Experts:
    def __init__(self, library: str, layer: Tensors) -> None:
        native, form = _import(library), layer["form"]
        names = [name for name in CLASSES[form] if hasattr(native.moe, name)]
        if not names:
            raise SystemExit(f"kt-kernel has no {form} for this instruction set")
        workers = native.WorkerPoolConfig()
        workers.subpool_count, workers.subpool_numa_map = 1, [0]
        # Its workers are pinned, and the caller spins. With no core left, a call takes time slices.
        spare = len(os.sched_getaffinity(0)) - 1
        workers.subpool_thread_count = [max(1, min(torch.get_num_threads(), spare))]
        self._queue = native.CPUInfer(workers)

        count, (width, hidden) = len(layer["kinds"]), layer["sizes"]
        self._on_gpu = torch.zeros(count, dtype=torch.bool)
        config = native.moe.MOEConfig(count, layer["top_k"], hidden, width, self._on_gpu.data_ptr())
        config.layer_idx, config.max_len, config.pool = 0, MAX_TOKENS, self._queue.backend_
        describe = _describe_rows if form == "int4_row" else _describe_groups
        borrowed = [describe(config, layer, name) for name in MATRICES]
        self._moe = getattr(native.moe, names[0])(config)
        self._order = torch.arange(count)
        self._wait_for(self._moe.load_weights_task(self._order.data_ptr()))
        borrowed.clear()

    def _wait_for(self, task: Any) -> None:
        self._queue.submit(task)
        self._queue.sync()

    def run(self, call: Tensors) -> None:
        if "count" not in call:
            if len(call["x"]) > MAX_TOKENS:
                raise SystemExit(f"kt-kernel is set up for {MAX_TOKENS} tokens at most")
            call["count"] = torch.tensor([len(call["x"])], dtype=torch.int32)
            call["ids"] = call["ids"].long()
        count, *rest = (call[name].data_ptr() for name in ("count", "ids", "scores", "x", "out"))
        self._wait_for(self._moe.forward_task(count, call["ids"].shape[1], *rest, False))


def _describe_rows(config: Any, layer: Tensors, name: str) -> torch.Tensor:
    """This class quantises bf16 weights itself, which finds the layer's own codes again."""
    kinds = []
    for kind in layer["stored"]:
        codes = torch.stack([kind[name] & 15, kind[name] >> 4], -1).flatten(1)
        kinds.append((codes.bfloat16() - 8) * kind[f"{name}_scales"])
    weights = torch.stack(kinds)[layer["kinds"]]
    setattr(config, f"{name}_proj", weights.data_ptr())
    return weights


def _describe_groups(config: Any, layer: Tensors, name: str) -> list[torch.Tensor | None]:
    """These classes copy each expert's values and scales as they are."""
    form, kinds = layer["form"], layer["kinds"].tolist()
    scales = [kind.get(f"{name}_scales") for kind in layer["stored"]]
    if form == "mxfp4":
        scales = [torch.exp2(each - 127.0).bfloat16() for each in scales]
    if form != "bf16":
        grouping = config.quant_config
        grouping.bits, grouping.group_size = (8, 128) if form == "fp8" else (4, 32)
        grouping.zero_point = False
    setattr(config, f"{name}_projs", [[layer["stored"][kind][name].data_ptr() for kind in kinds]])
    addresses = [0 if each is None else each.data_ptr() for each in scales]
    setattr(config, f"{name}_scales", [[addresses[kind] for kind in kinds]])
    return scales
