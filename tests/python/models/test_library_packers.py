"""Checkpoints that compressed-tensors, ModelOpt, GPTQModel, AutoAWQ and AutoRound have packed."""

import os
import subprocess
from pathlib import Path

import pytest
from quantised_checkpoints import load_dequantised
from test_quantised_checkpoints import check_layers
from vllm_environment import ROOT, install_over, install_vllm

pytestmark = pytest.mark.slow


def test_what_the_quantisers_write(tmp_path):
    python = install_vllm()
    site = install_over(python, ROOT / "tests/requirements-packers.txt")
    paths = {"PYTHONPATH": f"{site}:{ROOT / 'tests/python'}"}
    script = Path(__file__).with_name("library_packers.py")
    subprocess.run([python, script, tmp_path], env=os.environ | paths, cwd=site, check=True)
    folders = sorted(tmp_path.iterdir())
    assert folders
    for folder in folders:
        print(folder.name)
        assert set(check_layers(folder, load_dequantised(folder))) == {folder.name.split("-")[0]}
