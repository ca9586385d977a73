"""The check before a vLLM worker's tokens leave, on stand-ins for the two classes that it uses."""

import importlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import pytest

import expertd
from expertd import _steps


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
        def execute_model(self, output: object) -> object:
            assert _steps.within()
            return output

        sample_tokens = execute_model

    outputs = SimpleNamespace(AsyncModelRunnerOutput=AsyncOutput)
    monkeypatch.setitem(sys.modules, "vllm.v1.outputs", outputs)
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.gpu_worker", SimpleNamespace(Worker=Worker))
    client = Failing()
    importlib.import_module("expertd._vllm_check").add_checks(client)
    yield Worker(), client
    del sys.modules["expertd._vllm_check"]


@pytest.mark.parametrize("method", ["execute_model", "sample_tokens"])
def test_no_output_leaves_unchecked(hooked: tuple[Any, Failing], method: str) -> None:
    worker, client = hooked
    step = getattr(worker, method)
    assert step("tokens") == step(AsyncOutput()).get_output() == "tokens"
    assert not _steps.within()

    pending = step(AsyncOutput())
    client.failures = 2
    assert isinstance(pending, AsyncOutput) and step(None) is None
    for leave in pending.get_output, lambda: step("tokens"):
        with pytest.raises(expertd.Error, match="has gone"):
            leave()
