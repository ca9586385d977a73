"""One vLLM engine, in a process of its own. Its standard input is a socket, on which each line of
JSON calls a method of `Worker`.
"""

import collections
import itertools
import json
import os
import random
import socket
import time

import torch
import vllm
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.plugins import load_general_plugins
from vllm.sampling_params import RequestOutputKind, SamplingParams

PROMPT_TOKENS = 32  # Of each sequence that decodes.
FIRST_STEPS = 8  # These prefill, and fill the queue of asynchronous scheduling.


def _stacked_bytes(model):
    return sum(weight.nbytes for weight in model.parameters() if weight.dim() == 3)


def _resident_bytes(model):
    """Of the experts that vLLM has not offloaded."""
    stacked = [weight for weight in model.parameters() if weight.dim() == 3]
    return sum(w.nbytes for w in stacked if not getattr(w, "_vllm_is_uva_offloaded", False))


def _chosen(tokens, logprobs):
    return [row[token].logprob for token, row in zip(tokens, logprobs, strict=True)]


def _busy(spans):
    """The length of the spans' union: kernels can overlap."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _one_layer(kernels, layers, steps):
    """[start, duration, name] of the kernels of a middle layer, and of the next layer's first.

    It starts at whichever kernel runs once a layer, and first.
    """
    kernels = sorted(kernels, key=lambda kernel: kernel.time_range.start)
    places = collections.defaultdict(list)
    for place, kernel in enumerate(kernels):
        places[kernel.name].append(place)
    marks = min(places.values(), key=lambda each: abs(len(each) - layers * steps))
    middle = max(0, min(steps // 2 * layers + (layers - 1) // 2, len(marks) - 2))
    first, last = marks[middle], marks[middle : middle + 2][-1]
    origin = kernels[first].time_range.start
    return [
        [round(k.time_range.start - origin, 2), round(k.time_range.elapsed_us(), 2), k.name[:100]]
        for k in kernels[first : last + 1]
    ]


class Worker:
    def __init__(self):
        load_general_plugins()
        # Given only the class's name, vLLM would start another Python to inspect it.
        vllm.ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
        self._ids = map(str, itertools.count())

    def ping(self):
        """Its answer tells that the imports are over."""

    def resident_bytes(self):
        return sum(self._engine.apply_model(_resident_bytes))

    def load(self, arguments, batches, prompts):
        start = time.monotonic()
        llm = vllm.LLM(**arguments)
        if "EXPERTD_ADDRESS" in os.environ and any(llm.apply_model(_stacked_bytes)):
            raise RuntimeError("vLLM has loaded the experts itself, so the plugin is not at work")
        self._engine = llm.llm_engine
        self.warm_up(batches, prompts)
        return vllm.__version__, time.monotonic() - start

    def _texts(self, count, length, seed):
        vocabulary = range(self._engine.model_config.get_vocab_size())
        choices = random.Random(seed).choices
        return [choices(vocabulary, k=length) for _ in range(count)]

    def _submit(self, texts, tokens, **options):
        sampling = SamplingParams(
            temperature=0,
            max_tokens=tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
            **options,
        )
        for text in texts:
            self._engine.add_request(next(self._ids), {"prompt_token_ids": text}, sampling)

    def _step(self, count):
        for _ in range(count):
            self._engine.step()

    def _drain(self):
        """Returns the time before the first step and after each, and the requests' outputs."""
        times, outputs = [time.monotonic()], []
        while self._engine.has_unfinished_requests():
            outputs += self._engine.step()
            times.append(time.monotonic())
        return times, outputs

    def decode(self, batch, steps, seed=0):
        """The times between which each of `steps` steps gave every sequence a token."""
        self._submit(self._texts(batch, PROMPT_TOKENS, seed), steps + 2 * FIRST_STEPS)
        self._step(FIRST_STEPS)
        return self._drain()[0][: steps + 1]

    def prefill(self, tokens, seed=0):
        """The seconds until a prompt's first token."""
        self._submit(self._texts(1, tokens, seed), 1)
        times, _ = self._drain()
        return times[-1] - times[0]

    def warm_up(self, batches, prompts):
        """Compiles the kernels of these sizes, and those that give log-probabilities."""
        self.score([text for text, _ in self.sample("decode", 1, 1)])
        for batch in batches:
            self.decode(batch, 1)
        for tokens in prompts:
            self.prefill(tokens)

    def profile(self, part, size, steps=FIRST_STEPS):
        """The microseconds of a step in which the GPU was busy, those of its main kernels, and
        one layer's kernels in order.
        """
        steps = steps if part == "decode" else 1
        if part == "decode":
            self._submit(self._texts(size, PROMPT_TOKENS, 0), steps + 2 * FIRST_STEPS)
            self._step(FIRST_STEPS)
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            if part == "decode":
                self._step(steps)
            else:
                self.prefill(size)
            torch.cuda.synchronize()
        self._drain()
        kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
        if not kernels:
            raise RuntimeError("torch's profiler saw no kernel")
        totals = collections.Counter()
        for kernel in kernels:
            totals[kernel.name[:100]] += kernel.time_range.elapsed_us() / steps
        busy = _busy((kernel.time_range.start, kernel.time_range.end) for kernel in kernels)
        layers = self._engine.model_config.hf_config.num_hidden_layers
        return busy / steps, dict(totals.most_common(12)), _one_layer(kernels, layers, steps)

    # A sample is a text, and the log-probabilities that the engine gave its last tokens.

    def score(self, texts):
        """Samples by teacher forcing. Each text is a step of its own."""
        samples = []
        for text in texts:
            self._submit([text], 1, prompt_logprobs=0)
            (output,) = self._drain()[1]
            samples.append((text, _chosen(text[1:], output.prompt_logprobs[1:])))
        return samples

    def begin(self, batch, tokens, seed=0):
        """Starts generating, and leaves the engine in the middle of it."""
        self._submit(self._texts(batch, PROMPT_TOKENS, seed), tokens, logprobs=0)
        self._step(FIRST_STEPS)

    def finish(self):
        """Returns the samples of what `begin` started, and the seconds of the longest step."""
        times, outputs = self._drain()
        samples = []
        for output in outputs:
            (answer,) = output.outputs
            if answer.finish_reason == "length":
                text = [*output.prompt_token_ids, *answer.token_ids]
                samples.append((text, _chosen(answer.token_ids, answer.logprobs)))
        return samples, max(end - start for start, end in itertools.pairwise(times))

    def sample(self, part, size, tokens):
        """Samples of about so many tokens, from prompts of `size` or from batches of `size`."""
        if part == "prefill":
            return self.score(self._texts(-(-tokens // size), size, 0))
        self.begin(size, max(4 * FIRST_STEPS, tokens // size))
        return self.finish()[0]

    def compare_launches(self, counts, hidden):
        """The token counts for which mapped and served calls of a layer differ in any bit."""
        import expertd

        with expertd.connect(launch="mapped") as mapped, expertd.connect(launch="served") as served:
            if not mapped.map_layer(0, torch.cuda.current_device()):
                raise RuntimeError("the layer cannot be mapped")
            different = []
            for count in counts:
                x = torch.randn(count, hidden, dtype=torch.bfloat16, device="cuda")
                ours = mapped.moe_layer(x, 0, stream_ordered=True).cpu()
                mapped.check()
                theirs = served.moe_layer(x, 0).cpu()
                if not torch.equal(ours.view(torch.int16), theirs.view(torch.int16)):
                    different.append(count)
            return different


def main():
    """An exception ends the process, and the benchmark then shows the end of its log."""
    worker = Worker()
    with socket.socket(fileno=os.dup(0)) as channel:
        for line in channel.makefile():
            method, *arguments = json.loads(line)
            channel.sendall(json.dumps(getattr(worker, method)(*arguments)).encode() + b"\n")


if __name__ == "__main__":
    main()
