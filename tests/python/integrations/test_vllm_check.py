"""The check before a vLLM worker's tokens leave, on stand-ins for the two classes that it uses."""

import importlib
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import pytest

import expertd
from expertd.integrations import _steps
from expertd.integrations.vllm import _daemon


class AsyncOutput:
    def get_output(self) -> str:
        return "tokens"


class Failing:
    def __init__(self) -> None:
        self.failures = 0

    def check(self) -> None:
        if self.failures:
            self.failures -= 1
            raise expertd.Error("UNAVAILABLE", "the daemon has gone")


@pytest.fixture
def hooked(monkeypatch: pytest.MonkeyPatch) -> Iterator[tuple[Any, Failing]]:
    class Worker:
        vllm_config = SimpleNamespace(
            compilation_config=object(), parallel_config=SimpleNamespace(pipeline_parallel_size=1)
        )

        def execute_model(self, output: object) -> object:
            assert _steps.within()
            return output

        sample_tokens = execute_model

    outputs = SimpleNamespace(AsyncModelRunnerOutput=AsyncOutput)
    monkeypatch.setitem(sys.modules, "vllm.v1.outputs", outputs)
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.gpu_worker", SimpleNamespace(Worker=Worker))
    client = Failing()
    monkeypatch.setattr(_daemon, "connect", lambda: client)
    importlib.import_module("expertd.integrations.vllm._check").install()
    worker = Worker()
    worker.daemon = _daemon.Daemon.connect(worker.vllm_config)
    yield worker, client
    del sys.modules["expertd.integrations.vllm._check"]


@pytest.mark.parametrize("method", ["execute_model", "sample_tokens"])
def test_no_output_leaves_unchecked(hooked: tuple[Any, Failing], method: str) -> None:
    worker, client = hooked
    step = getattr(worker, method)
    assert step("tokens") == step(AsyncOutput()).get_output() == "tokens"
    assert not _steps.within()

    pending = step(AsyncOutput())
    client.failures = 1
    assert isinstance(pending, AsyncOutput) and step(None) is None
    for leave in pending.get_output, lambda: step("tokens"):
        with pytest.raises(expertd.Error, match="has gone"):
            leave()


def test_a_step_without_tokens_takes_no_failure_from_the_one_before(
    hooked: tuple[Any, Failing],
) -> None:
    worker, client = hooked
    pending = worker.sample_tokens(AsyncOutput())
    client.failures = 1
    for leave in lambda: worker.execute_model("no tokens"), pending.get_output:
        with pytest.raises(expertd.Error, match="UNAVAILABLE: the daemon has gone"):
            leave()


def test_no_output_leaves_while_another_thread_finds_the_failure(
    hooked: tuple[Any, Failing], monkeypatch: pytest.MonkeyPatch
) -> None:
    worker, client = hooked
    pending, taken, left = worker.sample_tokens(AsyncOutput()), threading.Event(), threading.Event()

    def check() -> None:
        if not taken.is_set():
            taken.set()
            left.wait(0.2)  # Only a wrong output ends this wait early.
            raise expertd.Error("UNAVAILABLE", "the daemon has gone")

    monkeypatch.setattr(client, "check", check)
    with ThreadPoolExecutor() as pool:
        step = pool.submit(worker.execute_model, "no tokens")
        taken.wait()
        with pytest.raises(expertd.Error, match="has gone"):
            pending.get_output()
            left.set()
        assert isinstance(step.exception(), expertd.Error)
