"""Daemons for the tests. The package under test is the one assembled in build/python."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import reference

import expertd
from expertd import _programs

pytest.register_assert_rewrite("sharing")


@pytest.fixture(scope="session")
def cuda():
    """Skips the test without a GPU, or fails it if EXPERTD_REQUIRE_DEVICES lists cuda:0."""
    try:
        with expertd.launch(devices="cuda:0"):
            return "cuda:0"
    except expertd.Error as error:
        cause = error.message
    if "cuda:0" in os.environ.get("EXPERTD_REQUIRE_DEVICES", "").split(","):
        pytest.fail(f"cuda:0 is required, but {cause}")
    pytest.skip("no cuda:0")


@pytest.fixture(scope="session", params=["cpu", "cuda:0"])
def device(request):
    """Each device that a daemon can open here, for `expertd.launch(devices=device)`."""
    return "cpu" if request.param == "cpu" else request.getfixturevalue("cuda")


@pytest.fixture(params=["xpu:0", "cuda:0"])
def gpu(request, monkeypatch):
    """A real GPU module's device: the XPU's on SYCL's CPU device, and then CUDA's."""
    if request.param == "cuda:0":
        return request.getfixturevalue("cuda")
    settings = _programs.path("expertd").resolve().parents[1] / "xpu.env"
    if not settings.exists() and not os.environ.get("CI"):
        pytest.skip("no SYCL toolchain")
    for line in settings.read_text().splitlines():
        monkeypatch.setenv(*line.split("=", 1))
    return request.param


@pytest.fixture
def mock_modules(tmp_path):
    """The flag for a daemon with mock:0 and mock:1, whose switches are files in tmp_path."""
    lib = _programs.path("expertd").resolve().parents[1] / "lib"
    for module in ("expertd/libexpertd_cpu.so", "expertd-test/libexpertd_mock.so"):
        (tmp_path / Path(module).name).symlink_to(lib / module)
    return f"--module_dir={tmp_path}"


@pytest.fixture
def amx_flags():
    """For a daemon whose CPU has AMX: the processor's own, or else the model in tests/cpu."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    if "amx_int8" in features:
        return []
    model = _programs.path("expertd").resolve().parents[1] / "lib/expertd-amx-model"
    if not {"avx512_bf16", "avx512vbmi"} <= features or not model.exists():
        pytest.skip("no AMX, and no model of it")
    return [f"--module_dir={model}"]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "tiny"
    folder.mkdir()
    reference.write_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def granite():
    """The folder of the published checkpoint, which is 2.7 GB."""
    from families import GRANITE
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    except OSError as error:
        pytest.skip(f"{GRANITE} cannot be had: {type(error).__name__}")


@pytest.fixture(scope="session")
def client(checkpoint):
    """A CPU daemon that serves `checkpoint`, and also listens on loopback."""
    with expertd.launch(devices="cpu", model=checkpoint, listen=["127.0.0.1:0"]) as client:
        yield client


@pytest.fixture(scope="session", params=["unix", "tcp"])
def any_client(request, client):
    with expertd.connect(client.addresses[request.param == "tcp"]) as connected:
        yield connected


@pytest.fixture(scope="session")
def python():
    """Runs a new interpreter that finds the package under test, and returns what it printed."""

    def run(*arguments, status=0, **variables):
        path = {"PYTHONPATH": str(Path(expertd.__file__).parents[1])}
        result = subprocess.run(
            [sys.executable, *arguments],
            env=os.environ | path | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == status, result.stderr
        return result.stdout

    return run
