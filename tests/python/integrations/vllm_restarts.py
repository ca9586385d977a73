"""vllm_restarts.py MODEL OTHER sync|async: kills the daemon at $EXPERTD_ADDRESS within steps.

Everything is in f32, so that a recomputed request gives the tokens that it would have given.
"""

import os
import subprocess
import sys
from unittest import mock

import torch
from daemons import eventually
from frontend import Vllm
from vllm import SamplingParams
from vllm.platforms.cpu import CpuPlatform
from vllm_scenarios import worker_of

import expertd
from expertd import _programs
from expertd.integrations.vllm import _restart

model, other, scheduling = sys.argv[1:]
TOKENS = torch.randint(3, 32, (300,), generator=torch.Generator().manual_seed(0)).tolist()
# The long ones take two steps, and fill blocks that the prefix cache keeps.
PROMPTS = [TOKENS[:9], TOKENS, TOKENS[:280], TOKENS[20:50]]


class Daemon:
    process = None

    def start(self, folder=model):
        address = os.environ["EXPERTD_ADDRESS"]
        flags = [f"--model={folder}", f"--listen={address}", "--devices=cpu", "--dtype=f32"]
        self.process = subprocess.Popen([_programs.path("expertd"), *flags])
        eventually(self._is_up)

    def _is_up(self):
        try:
            with expertd.connect() as client:
                return client.models()
        except expertd.Error:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()


def generate(llm, daemon, kills=(), while_away=lambda: None):
    """Each request's tokens and log-probabilities. `kills` counts passes through the model."""
    engine, passes = llm.llm.llm_engine, []

    def count(*_):
        passes.append(None)
        if len(passes) in kills:
            daemon.kill()

    # After the first MoE layer, so that the step is part done.
    layers = worker_of(llm).get_model().modules()
    hook = next(m for m in layers if hasattr(m, "routed_experts")).register_forward_hook(count)
    for index, prompt in enumerate(PROMPTS):
        scored = {"prompt_logprobs": 0} if index == 0 else {}
        sampling = SamplingParams(
            temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, **scored
        )
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling)
    results, idle = {}, 0
    while engine.has_unfinished_requests():
        before = len(passes)
        results |= {result.request_id: result for result in engine.step() if result.finished}
        if daemon.process.poll() is not None and (idle := idle + 1) == 6:
            assert len(passes) == before, "the engine runs the model without its daemon"
            while_away()
            daemon.start()
            idle = 0
    hook.remove()
    assert len(passes) > max(kills, default=0)
    outputs = [results[str(index)].outputs[0] for index in range(len(PROMPTS))]
    scores = results["0"].prompt_logprobs[1:] + [s for output in outputs for s in output.logprobs]
    logprobs = torch.tensor([entry.logprob for score in scores for entry in score.values()])
    return [list(output.token_ids) for output in outputs], logprobs


def error_of(llm):
    try:
        llm.llm.generate({"prompt_token_ids": PROMPTS[0]}, use_tqdm=False)
    except expertd.Error as error:
        return error.message
    raise AssertionError("the engine went on")


def open_session(engine):
    """Leaves a request waiting for more input, with its keys and values in the cache."""
    prompt, sampling = {"prompt_token_ids": PROMPTS[0]}, SamplingParams(max_tokens=1)
    request = engine.input_processor.process_inputs(
        "session", prompt, sampling, supported_tasks=("generate",), resumable=True
    )
    engine.engine_core.add_request(request)
    while not engine.engine_core.get_output().outputs:
        pass


def schedule_asynchronously():
    """As on a GPU, where a step starts before the last has ended. The CPU platform turns it off."""
    update = CpuPlatform.check_and_update_config.__func__

    def update_but_that(platform, config):
        update(platform, config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = classmethod(update_but_that)


def main(daemon):
    if scheduling == "async":
        schedule_asynchronously()
    settings = {"dtype": "float32", "enable_prefix_caching": True, "max_num_batched_tokens": 256}
    llm = Vllm(model, settings)
    engine = llm.llm.llm_engine
    tokens, logprobs = generate(llm, daemon)

    def check(**arguments):
        again = generate(llm, daemon, **arguments)
        assert again[0] == tokens, (arguments, again[0], tokens)
        torch.testing.assert_close(again[1], logprobs, rtol=0, atol=1e-4)

    def poison():
        """What a failed call on a GPU would have left."""
        with torch.inference_mode():
            for cache in worker_of(llm).model_runner.kv_caches:
                cache.fill_(torch.nan)

    def serve_another_model():
        daemon.start(other)
        assert not engine.step()
        daemon.kill()

    # In each chunk of a prefill, in a decode, and again while the requests are being recomputed.
    for kills, while_away in ((1,), poison), ((2,), serve_another_model), ((6, 9), poison):
        assert llm.llm.reset_prefix_cache()
        check(kills=kills, while_away=while_away)
        assert not any(cache.isnan().any() for cache in worker_of(llm).model_runner.kv_caches)
        check()  # From the prefix cache.

    daemon.kill()  # Between requests.
    daemon.start()
    check()

    # The clients gave up an hour ago. That hour does not count against the next requests.
    daemon.kill()
    engine.add_request("left", {"prompt_token_ids": PROMPTS[0]}, SamplingParams())
    for _ in range(3):
        assert not engine.step()
    engine.abort_request(["left"])
    _restart._outage_of(engine.engine_core.engine_core.scheduler).since -= 3600
    check()

    daemon.kill()
    with mock.patch.object(_restart, "_PATIENCE_SECONDS", 0):
        assert "have waited" in error_of(llm)
    daemon.start()
    while engine.has_unfinished_requests():
        engine.step()

    open_session(engine)
    daemon.kill()
    assert "streams its input" in error_of(llm)
    print("no request was lost; overlapping steps:", engine.vllm_config.max_concurrent_batches)


daemon = Daemon()
try:
    daemon.start()
    main(daemon)
finally:
    daemon.kill()
