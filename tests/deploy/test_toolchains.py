"""How a build from source treats the GPUs' toolchains, with scripts in their place."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CMAKE = Path(__file__).parents[2] / "cmake"
# CMake's own handling of CUDA needs a real nvcc, and comes after all that is tested here.
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(trial NONE)
macro(enable_language)
endmacro()
macro(find_package)
  add_library(CUDA::cudart_static INTERFACE IMPORTED)
endmacro()
include({cmake}/toolchains.cmake)
include({cmake}/{file}.cmake)
message(STATUS "Enabled: ${{EXPERTD_{module}}}")
"""
COMPILERS = {
    "CUDA": "--version) echo release 12.8;; --list-gpu-code) echo sm_75 sm_80 sm_89 sm_90 sm_100"
    " sm_120;;",
    "HIP": "--target=*) echo gfx90a gfx942 gfx950 gfx1100 gfx1201 ' ';;",
    "XPU": "--version) echo Compiler $RELEASE;;",
}


@pytest.fixture
def configure(tmp_path):
    def script(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    def run(module, *options, cards="", builds=True, release="2025.3.2", status=0):
        body = f'case "$1" in {COMPILERS[module]} *) exit {int(not builds)};; esac'
        compiler = script("compiler", f"RELEASE={release}; {body}")
        for lister in ("nvidia-smi", "amdgpu-arch"):
            script(lister, f"echo {cards}" if cards else "echo 9.0 gfx942; exit 9")
        file = "sycl" if module == "XPU" else module.lower()
        text = PROJECT.format(cmake=CMAKE, file=file, module=module)
        (tmp_path / "CMakeLists.txt").write_text(text)
        names = ("CMAKE_CUDA_COMPILER", "EXPERTD_HIP_COMPILER", "EXPERTD_ICPX")
        names += ("EXPERTD_HIP_INCLUDE_DIR", "EXPERTD_HIP_LIBRARY")
        command = [shutil.which("cmake"), "--fresh", "-S", tmp_path, "-B", tmp_path / "build"]
        command += [*(f"-D{name}={compiler}" for name in names), "-GNinja", *options]
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr
        return done.stdout + " ".join(done.stderr.split())

    return run


@pytest.mark.parametrize(
    ("module", "cards", "asked", "built"),
    [
        ("CUDA", "12.0 8.9 8.9", "", "89;120"),
        ("CUDA", "7.5 9.0", "", "90"),
        ("CUDA", "12.1", "", "120"),
        ("CUDA", "7.5", "", "80;90;100;120"),
        ("CUDA", "", "", "80;90;100;120"),
        ("CUDA", "8.9", "all", "80;90;100;120"),
        ("CUDA", "8.9", "90;80;103", "80;90"),
        ("HIP", "gfx1201 gfx803 gfx1201", "", "gfx1201"),
        ("HIP", "", "", "gfx90a;gfx942;gfx950;gfx1100"),
        ("HIP", "gfx1201", "gfx942", "gfx942"),
    ],
)
def test_architectures(configure, module, cards, asked, built):
    options = [f"-DEXPERTD_{module}_ARCHITECTURES={asked}"] if asked else []
    assert f"module is built for {built}\n" in configure(module, *options, cards=cards)


@pytest.mark.parametrize("module", COMPILERS)
def test_unusable_compiler_only_loses_its_module(configure, module):
    assert "Enabled: AUTO" in configure(module)
    output = configure(module, builds=False)
    assert "left out: its compiler cannot build" in output and "Enabled: OFF" in output


@pytest.mark.parametrize(
    ("module", "options", "cause"),
    [
        ("XPU", [], "no icpx of oneAPI 2025.2"),
        ("HIP", ["-DEXPERTD_HIP_ARCHITECTURES=gfx1250"], "knows none"),
        ("CUDA", ["-DEXPERTD_CUDA_ARCHITECTURES=130"], "knows none"),
    ],
)
def test_old_compiler_fails_only_a_module_that_was_asked_for(configure, module, options, cause):
    output = configure(module, *options, release="2025.1.0")
    assert cause in output and "Enabled: OFF" in output
    assert cause in configure(
        module, *options, f"-DEXPERTD_{module}=ON", release="2025.1.0", status=1
    )
