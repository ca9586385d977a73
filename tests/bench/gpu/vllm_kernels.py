"""vLLM's compiled ops, its Triton kernel and its DeepGEMM, from its package's files.

vLLM itself is not imported, so none of its dependencies is needed.
"""

import argparse
import ast
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch

VERSION = "0.36.0"
_WANTED = {
    "utils.py": {"enable_swap_ab"},
    "fused_moe.py": {"write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel"},
}
_IMPORTS = "import functools, torch, triton, triton.language as tl\nfrom typing import Any\n"


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vllm",
        type=Path,
        help=f"the folder of vLLM's package; by default the installed one, or else {VERSION}'s",
    )


def find(given: Path | None) -> Path:
    """The package's folder. If none is given or installed, pip fills one the first time."""
    if given is not None:
        return given
    if (installed := importlib.util.find_spec("vllm")) and installed.origin:
        return Path(installed.origin).parent
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    target = Path(os.environ.get("EXPERTD_TOOLS", cache / "expertd"), f"vllm-{VERSION}")
    if not target.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*install, f"--target={target}", f"vllm=={VERSION}"], check=True)
    return target / "vllm"


def _load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def version(package: Path) -> str:
    return str(_load("vllm_version", package / "_version.py").__version__)


def peer(options: argparse.Namespace, name: str):
    """The namespace "_C" or "_moe_C" of torch.ops, or None with --no-vllm; and all peers' names."""
    if options.no_vllm:
        return None, "torch"
    package = find(options.vllm)
    try:
        torch.ops.load_library(str(package / f"{name}_stable_libtorch.abi3.so"))
    except OSError as error:
        raise SystemExit(
            f"vLLM's kernels do not load: {error.__cause__ or error}. Give --vllm a CUDA build "
            "that suits this torch, or pass --no-vllm"
        ) from None
    return getattr(torch.ops, name), f"the faster of torch and vLLM {version(package)}"


def _functions(path, names):
    lines = path.read_text().splitlines(keepends=True)
    for node in ast.parse("".join(lines)).body:
        if isinstance(node, ast.FunctionDef) and node.name in names:
            first = min(part.lineno for part in [node, *node.decorator_list])
            yield "".join(lines[first - 1 : node.end_lineno])


@functools.cache
def triton_gemm(package):
    """vLLM's invoke_fused_moe_triton_kernel, with its default settings."""
    folder = package / "model_executor/layers/fused_moe"
    parts = [part for file, names in _WANTED.items() for part in _functions(folder / file, names)]
    directory = tempfile.TemporaryDirectory()  # Triton reads a kernel's source from its file.
    path = Path(directory.name) / "vllm_triton.py"
    path.write_text("\n".join([_IMPORTS, *parts]))
    module = _load(path.stem, path)
    module.directory = directory
    major, minor = torch.cuda.get_device_capability()
    module.current_platform = types.SimpleNamespace(
        is_cuda=lambda: True,
        is_device_capability=lambda number: number == 10 * major + minor,
        is_device_capability_family=lambda number: number == 10 * major,
    )
    module.resolve_moe_use_td = lambda: False
    module.warn_if_moe_use_td_ineffective = module.set_triton_allocator = lambda *_, **__: None
    return module.invoke_fused_moe_triton_kernel


@functools.cache
def deep_gemm(package):
    return _load("deep_gemm", package / "third_party/deep_gemm/__init__.py")
