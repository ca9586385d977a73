"""The check before a vLLM worker's tokens leave, on stand-ins for the classes that it uses."""

import dataclasses
import importlib
import runpy
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import pytest
import torch

import expertd
from expertd.integrations import _daemon, _steps
from expertd.integrations.vllm import _connection


class AsyncOutput:
    def get_output(self) -> str:
        return "tokens"


@dataclasses.dataclass
class Output:
    req_ids: list[str]
    req_id_to_index: dict[str, int]


class Failing:
    def __init__(self) -> None:
        self.failures = 0
        self.code = "INTERNAL"

    def check(self) -> None:
        if self.failures:
            self.failures -= 1
            raise expertd.Error(self.code, "the daemon has gone")


@pytest.fixture
def hooked(monkeypatch: pytest.MonkeyPatch) -> Iterator[tuple[Any, Failing]]:
    class Worker:
        vllm_config = SimpleNamespace(
            compilation_config=object(),
            kv_transfer_config=None,
            parallel_config=SimpleNamespace(pipeline_parallel_size=1, data_parallel_size=1),
        )

        def execute_model(self, output: object) -> object:
            if isinstance(output, Exception):
                raise output
            assert _steps.within()
            return output

        sample_tokens = execute_dummy_batch = execute_model

    outputs = SimpleNamespace(AsyncModelRunnerOutput=AsyncOutput, ModelRunnerOutput=Output)
    monkeypatch.setitem(sys.modules, "vllm.v1.outputs", outputs)
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.gpu_worker", SimpleNamespace(Worker=Worker))
    client = Failing()
    monkeypatch.setattr(_daemon, "connect_for_rank", lambda: client)
    importlib.import_module("expertd.integrations.vllm._check").install()
    worker = Worker()
    worker.daemon = _connection.Daemon.connect(worker.vllm_config)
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
        with pytest.raises(expertd.Error, match="INTERNAL: the daemon has gone"):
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
            raise expertd.Error("INTERNAL", "the daemon has gone")

    monkeypatch.setattr(client, "check", check)
    with ThreadPoolExecutor() as pool:
        step = pool.submit(worker.execute_model, "no tokens")
        taken.wait()
        with pytest.raises(expertd.Error, match="has gone"):
            pending.get_output()
            left.set()
        assert isinstance(step.exception(), expertd.Error)


def test_an_outage_discards_every_step_until_it_is_forgotten(hooked: tuple[Any, Failing]) -> None:
    worker, client = hooked
    pending = worker.sample_tokens(AsyncOutput())
    client.failures, client.code = 1, "UNAVAILABLE"
    for output in worker.execute_model("tokens"), pending.get_output():
        assert (output.cause, output.req_ids) == ("the daemon has gone", [])
    client.failures = 1  # From a discarded step's later calls.
    worker.daemon.forget_failure()
    assert worker.execute_model("tokens") == "tokens"


def test_an_outage_is_fatal_with_a_kv_connector(hooked: tuple[Any, Failing]) -> None:
    worker, client = hooked
    worker.vllm_config.kv_transfer_config = object()
    client.failures, client.code = 1, "UNAVAILABLE"
    with pytest.raises(expertd.Error, match="has gone"):
        worker.execute_model("tokens")


@pytest.mark.parametrize(
    ("method", "stages", "heard"), [("execute_model", 2, 2), ("execute_dummy_batch", 1, 0)]
)
def test_a_rank_that_leaves_a_batch_unheard_exits(hooked, method, stages, heard):
    worker, _ = hooked
    worker.vllm_config.parallel_config = SimpleNamespace(
        pipeline_parallel_size=stages,
        tensor_parallel_size=2,
        prefill_context_parallel_size=1,
        distributed_executor_backend="mp",
    )
    for rank in range(2 * stages):
        worker.rank = rank
        with pytest.raises(expertd.Error if rank == heard else SystemExit):
            getattr(worker, method)(expertd.Error("UNAVAILABLE", "the daemon has gone"))


@pytest.mark.parametrize("head", ["compute_logits", "pooler"])
@pytest.mark.parametrize("by_name", [False, True])
def test_another_ranks_nan_fails_the_check(head, by_name, monkeypatch):
    class Pooler(torch.nn.Module):
        def forward(self, hidden_states):
            return hidden_states

    groups = SimpleNamespace(get_ep_group=None, get_tp_group=None)
    monkeypatch.setitem(sys.modules, "vllm.distributed", groups)
    ranks = runpy.run_module("expertd.integrations.vllm._ranks")
    model = SimpleNamespace(compute_logits=Pooler().forward, pooler=Pooler())
    daemon = _connection.Daemon(Failing())
    ranks["watch_for_other_ranks"](model, daemon, torch.device("cpu"))

    def step(values):
        run, states = getattr(model, head), torch.tensor(values)[:, None]
        _steps.begin(sys._getframe())
        try:
            assert (run(hidden_states=states) if by_name else run(states)) is states
        finally:
            _steps.end()
        daemon.check()

    step([1.0, torch.nan])  # One request's NaN is its own.
    with pytest.raises(expertd.Error, match="another rank has lost its experts"):
        step([torch.nan, torch.nan])
    daemon.forget_failure()
    step([1.0, 2.0])


def test_a_failed_call_raises_outside_a_step_and_at_the_check_within_one(client: Any) -> None:
    (model,) = client.models()
    daemon = _daemon.Daemon(client)
    absent = dataclasses.replace(model.layers[0], layer=999)
    layer = _daemon.DaemonLayer(daemon, model.fingerprint, absent, torch.device("cpu"))
    x, out = torch.ones(2, 2, absent.hidden, dtype=torch.bfloat16)
    with pytest.raises(expertd.Error, match="NOT_FOUND"):
        layer.moe_layer(x, out, None)
    daemon.check()

    _steps.begin(sys._getframe())
    try:
        layer.moe_layer(x, out, None)
    finally:
        _steps.end()
    with pytest.raises(expertd.Error, match="NOT_FOUND"):
        daemon.check()


def test_why_a_daemon_is_absent(client: Any, tmp_path: Any) -> None:
    (model,) = client.models()
    assert _daemon.why_absent(client.address, [model.fingerprint]) is None
    assert "lacks the model 0123" in _daemon.why_absent(client.address, ["0123"])
    assert "absent.sock" in _daemon.why_absent(f"unix:{tmp_path}/absent.sock", [])
