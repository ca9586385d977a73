"""The environment of requirements-vllm.txt, which slow tests install on first use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import expertd

ROOT = Path(__file__).parents[2]
REQUIREMENTS = ROOT / "tests/requirements-vllm.txt"


def install_vllm():
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    venv = Path(os.environ.get("EXPERTD_TOOLS", cache / "expertd"), "vllm")
    stamp, python = venv / REQUIREMENTS.name, venv / "bin/python"
    if not stamp.exists() or stamp.read_text() != REQUIREMENTS.read_text():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        # pip cannot override a package's requirements.
        subprocess.run([python, "-m", "pip", "install", "--quiet", "uv==0.13.15"], check=True)
        install = [python, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode"]
        subprocess.run([*install, "-r", REQUIREMENTS, "--override", REQUIREMENTS], check=True)
        shutil.copy(REQUIREMENTS, stamp)
    return python


def record_entry_points(site):
    """Fills the folder with the entry points that pip would record for the package under test."""
    tomllib = pytest.importorskip("tomllib", reason="the engines need Python 3.11")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    record = site / f"expertd-{expertd.__version__}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: expertd\nVersion: {expertd.__version__}\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)
    return site


def install_over(python, requirements, finish=lambda site: None):
    """A folder of packages, without their dependencies, to put before the environment's own."""
    site = python.parents[1].with_name(requirements.stem.removeprefix("requirements-"))
    stamp = site / requirements.name
    if not stamp.exists() or stamp.read_text() != requirements.read_text():
        shutil.rmtree(site, ignore_errors=True)
        install = [python, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", site]
        subprocess.run([*install, "-r", requirements], check=True)
        finish(site)
        shutil.copy(requirements, stamp)
    return site
