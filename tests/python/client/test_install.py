"""Each kind of pip install gives a package that works once its sources are gone.

Each compiles the daemon, through ccache. CMAKE_ARGS=-DEXPERTD_CUDA=OFF shortens that.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]

SERVE = """
import subprocess, sys, expertd
from importlib.metadata import entry_points

(plugin,) = entry_points(group="vllm.general_plugins")
plugin.load()()  # Without EXPERTD_ADDRESS it needs neither vLLM nor torch.
with expertd.launch(devices="cpu", model=sys.argv[1]) as client:
    subprocess.run([sys.argv[2], "--address", client.address, "bench", "--calls=1"], check=True)
"""


def copy_sources(to):
    """A repository of the working tree, with its uncommitted changes."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, to / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in ["init"], ["add", "."], ["commit", "--message=Sources"]:
        subprocess.run([*git, *arguments], cwd=to, check=True, capture_output=True)


@pytest.mark.parametrize("route", ["folder", "wheel", "git"])
def test_pip_install(route, tmp_path, tmp_path_factory, checkpoint):
    sources, commands = tmp_path / "sources", tmp_path / "venv/bin"
    unset = ("PYTHONPATH", "EXPERTD_ADDRESS")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    # Wherever pip builds, the compiler sees the same relative paths.
    caching = {
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CCACHE_BASEDIR": str(tmp_path_factory.getbasetemp()),
        "CCACHE_NOHASHDIR": "1",
        "SKBUILD_BUILD_DIR": "build",
        "TMPDIR": str(tmp_path),
    }

    def run(program, *arguments):
        env = variables | caching if program == "pip" else variables
        command = [commands / program, *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    copy_sources(sources)
    run(sys.executable, "-m", "venv", "venv")
    requirement = f"git+{sources.as_uri()}" if route == "git" else sources
    if route == "wheel":
        run("pip", "wheel", "--no-deps", sources)
        (requirement,) = tmp_path.glob("expertd-*.whl")
    run("pip", "install", requirement)
    expected = {file.name for file in (sources / "client/python/expertd").iterdir()}
    shutil.rmtree(sources)

    (package,) = tmp_path.glob("venv/lib/*/site-packages/expertd")
    assert expected <= {file.name for file in package.iterdir()}
    assert float(run("python", ROOT / "examples/python/experts.py").split()[-1]) < 1e-2
    assert json.loads(run("expertd", f"--model={checkpoint}", "--describe"))["layers"] == [0]
    assert "moe_layer" in run("python", "-c", SERVE, checkpoint, commands / "expertctl")
