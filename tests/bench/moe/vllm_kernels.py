"""vLLM's Triton kernel and the DeepGEMM that it bundles, from its package's files.

vLLM itself is not imported, so none of its dependencies is needed.
"""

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


def fetch():
    """The package's folder, which pip fills the first time."""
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
