"""The supervisor with a real daemon, and a small program in vLLM's place."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from supervised import Supervised

import expertd

SUPERVISOR = """
import logging, sys
from expertd import Error
from expertd.serve import _supervisor

logging.basicConfig(level=logging.INFO)
_supervisor._RETRY_SECONDS = 0.01
model, engine, grace, mps = sys.argv[1:]
flags = [f"--model={model}", "--devices=cpu", "--log_level=error"]
try:
    _supervisor.supervise(_supervisor.Plan(flags, ["sh", "-c", engine], float(grace), bool(mps)))
except Error as error:
    sys.exit(error.message)
"""

# Like vLLM it has a child, and may need the daemon until it has stopped.
ENGINE = """
trap 'test -S "${EXPERTD_ADDRESS#unix:}" && echo stopped before the daemon; exit' TERM
read -r line || exit
sleep 600 &
echo "engine $$ serves $EXPERTD_ADDRESS"
wait
"""
STUCK_ENGINE = """
trap '' TERM
read -r line
sleep 600 &
echo "engine $$ serves $EXPERTD_ADDRESS"
wait
"""

# Like the real one, it leaves a process behind that only `quit` ends.
MPS_CONTROL = """#!/bin/sh
pid=$(dirname "$0")/pid
if [ "$1" = -d ]; then
  echo "MPS in $CUDA_MPS_PIPE_DIRECTORY for GPUs ${CUDA_VISIBLE_DEVICES-all}"
  setsid sleep 600 &
  echo $! >"$pid"
else
  read -r line && [ "$line" = quit ] && kill "$(cat "$pid")" && sleep 0.1
fi
"""


@pytest.fixture
def start(checkpoint, tmp_path):
    def start(engine=ENGINE, *, model=checkpoint, grace=60, mps=None):
        variables = os.environ | {"PYTHONPATH": str(Path(expertd.__file__).parents[1])}
        variables["TMPDIR"] = str(tmp_path)
        if mps:
            control = tmp_path / "nvidia-cuda-mps-control"
            control.write_text(mps)
            control.chmod(0o755)
            variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "1"}
        command = [sys.executable, "-c", SUPERVISOR, model, engine, str(grace), "1" * bool(mps)]
        return Supervised(command, variables, tmp_path / "log")

    return start


def engine_of(supervisor):
    pid, address = supervisor.expect(r"engine (\d+) serves (\S+)\n")
    return int(pid), address


def folder_of(address):
    return Path(address.removeprefix("unix:")).parent


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_stops_the_engine_and_then_the_daemon(start, number):
    if signal.getsignal(number) == signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("under nohup")
    with start() as supervisor:
        _, address = engine_of(supervisor)
        assert folder_of(address).stat().st_mode & 0o077 == 0
        supervisor.signal_group(number)
        assert supervisor.wait() == 0
        assert "stopped before the daemon" in supervisor.output
        assert not folder_of(address).exists()


def test_a_dead_daemon_comes_back_at_its_address_until_it_has_died_too_often(start):
    with start() as supervisor:
        engine, address = engine_of(supervisor)
        for count in range(1, 6):
            daemon = supervisor.daemon(count)
            with expertd.connect(address) as client:
                assert [model.name for model in client.models()] == ["tiny"]
            assert engine in [process.pid for process in supervisor.family()]
            os.kill(daemon, signal.SIGKILL)
        assert supervisor.wait() == 1
        assert "ended by signal 9 (Killed); it has ended 5 times in a row" in supervisor.output


def test_a_daemon_that_cannot_start_again_stops_the_engine(start, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    with start(model=model) as supervisor:
        engine_of(supervisor)
        (model / "config.json").unlink()
        os.kill(supervisor.daemon(), signal.SIGKILL)
        assert supervisor.wait() == 1
        last = supervisor.output.splitlines()[-1]
        assert "config.json" in last and "5 times in a row" in last


def test_a_daemon_that_never_starts_is_not_tried_again(start, tmp_path):
    with start(model=tmp_path / "absent") as supervisor:
        assert supervisor.wait() == 1
        assert "the daemon did not start" in supervisor.output
        assert "again" not in supervisor.output and "serves" not in supervisor.output


def test_a_killed_engine_takes_its_child_and_the_daemon_along(start):
    with start() as supervisor:
        os.kill(engine_of(supervisor)[0], signal.SIGKILL)
        assert supervisor.wait() == 1
        assert "vLLM exited with status 137" in supervisor.output


def test_an_engine_that_ends_before_the_daemon_is_ready_is_a_failure(start):
    with start("exit 0") as supervisor:
        assert supervisor.wait() == 1
        assert "vLLM exited with status 0" in supervisor.output


def test_an_engine_that_ignores_sigterm_is_killed(start):
    with start(STUCK_ENGINE, grace=0.2) as supervisor:
        engine_of(supervisor)
        supervisor.process.terminate()
        assert supervisor.wait() == 0


def test_a_second_signal_does_not_wait_for_the_engine(start):
    with start(STUCK_ENGINE, grace=600) as supervisor:
        _, address = engine_of(supervisor)
        supervisor.signal_group(signal.SIGINT)
        supervisor.expect("stopping")
        supervisor.signal_group(signal.SIGINT)
        assert supervisor.process.wait(60) == -signal.SIGINT
    shutil.rmtree(folder_of(address))


def test_nothing_outlives_a_killed_supervisor(start):
    with start(STUCK_ENGINE, grace=0.2, mps=MPS_CONTROL) as supervisor:
        _, address = engine_of(supervisor)
        names = [process.name() for process in supervisor.family()]
        assert "expertd" in names and len(names) >= 7
        supervisor.signal_group(signal.SIGKILL)
        supervisor.until(lambda: not supervisor.family())
    shutil.rmtree(folder_of(address))


def test_the_daemon_and_the_engine_share_a_private_mps_server(start):
    with start(mps=MPS_CONTROL) as supervisor:
        engine, address = engine_of(supervisor)
        pipes = str(folder_of(address) / "mps")
        assert f"MPS in {pipes} for GPUs all" in supervisor.output
        variables = {process.pid: process.environ() for process in supervisor.family()}
        for pid in engine, supervisor.daemon():
            assert variables[pid]["CUDA_MPS_PIPE_DIRECTORY"] == pipes
            assert variables[pid]["CUDA_VISIBLE_DEVICES"] == "1"
        supervisor.process.terminate()
        assert supervisor.wait() == 0


def test_an_mps_server_that_does_not_start_is_named(start):
    with start(mps="#!/bin/sh\nexit 3") as supervisor:
        assert supervisor.wait() == 1
        assert "nvidia-cuda-mps-control exited with status 3" in supervisor.output
