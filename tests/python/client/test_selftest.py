"""expertctl selftest, on the CPU and on a mock GPU that can be made to fail."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

import expertd
from expertd import _programs

EXPERTCTL = _programs.path("expertctl").resolve()


@pytest.fixture
def address(tmp_path: Path, mock_modules: str) -> Iterator[str]:
    """Of a daemon with cpu and mock:0, whose switches are files in tmp_path."""
    client = expertd.launch(devices="cpu,mock:0", flags=[mock_modules])
    yield client.address
    try:
        client.close()
    except expertd.Error:
        assert (tmp_path / "fail_wait").exists()


def selftest(
    address: str, *arguments: str, program: Path = EXPERTCTL
) -> subprocess.CompletedProcess[str]:
    command = [str(program), f"--address={address}", "selftest", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_every_op_passes_on_the_default_device(address: str) -> None:
    done = selftest(address, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], report["failures"]) == (0, True, {})
    assert report["device"] == "cpu"
    assert len(report["ops"]) == 13
    assert all(op["passed"] > 0 and op["kernels"] for op in report["ops"].values())


def test_the_named_device_does_the_work(address: str, tmp_path: Path) -> None:
    done = selftest(address, "--device=mock:0", "FusedMoe/silu_few")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("mock:0: ")
    assert done.stdout.splitlines()[-1].startswith("PASS: 1 passed, 0 failed")
    assert "[launch experts]" in (tmp_path / "events").read_text()


def test_a_failing_device_gets_each_cause_and_a_verdict(address: str, tmp_path: Path) -> None:
    (tmp_path / "fail_launch").touch()
    done = selftest(address, "--device=mock:0", "Fp8MqaLogits/worked_example")
    assert done.returncode == 1
    assert "\nFp8MqaLogits/worked_example_fnuz: " in done.stdout
    assert done.stdout.splitlines()[-1].startswith("FAIL: 0 passed, 2 failed")


def test_it_stops_when_the_device_is_lost(address: str, tmp_path: Path) -> None:
    (tmp_path / "fail_wait").touch()
    done = selftest(address, "--device=mock:0", "--json", "Route/e")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"], report["complete"]) == (1, False, False)


def test_refusals_name_the_cause(address: str, tmp_path: Path) -> None:
    alone = Path(shutil.copy(EXPERTCTL, tmp_path))
    for done, cause in [
        (selftest(address, "--device=hip:0"), "no device hip:0, only cpu, mock:0"),
        (selftest(address, "Nothing"), 'no case\'s name starts with "Nothing"'),
        (selftest(address, "Route", "MoeSum"), "usage: "),
        (selftest(f"unix:{tmp_path}/none", "--timeout=200ms"), f"{tmp_path}/none"),
        (selftest(address, program=alone), f"cannot run {tmp_path}/expertd_selftest"),
    ]:
        assert (done.returncode, done.stdout) == (1, "")
        assert cause in done.stderr
