"""The measurements. Each takes what it needs of a turn's engines, and times one at a time."""

import bisect
import collections
import contextlib
import statistics
import time

from engines.processes import OUTCOMES, Failure, answers
from engines.turns import OFFLOADING, RESTART_BATCH, Memory

ROUNDS = 3
REPLICA_SECONDS = 4  # After which a cell of replicas starts no further round.
SAMPLE_STEPS = {"decode": 4, "prefill": 32}  # The tokens to compare, as multiples of --steps.
MOST_SAMPLES = 32  # Stock takes a step to score each.
OFFLOADED_STEPS = 8  # Of stock, which takes as long for each.
CACHED_RESTART_TOKENS = 24
MIB = 1 << 20


def _prefill_rounds(tokens):
    """A short prefill waits for the host, whose speed varies by a tenth between rounds."""
    return 45 if tokens <= 512 else 9


def _distance(samples, rescored):
    """The mean difference between the log-probabilities of the same tokens."""
    return statistics.fmean(
        abs(ours - theirs)
        for (_, own), (_, other) in zip(samples, rescored, strict=True)
        for ours, theirs in zip(own, other[-len(own) :], strict=True)
    )


def _rescore(engine, samples):
    return engine.call("score", [text for text, _ in samples])


def _rate(engines, batch, steps, seed=0):
    """Tokens a second of engines that decode at once, while all do, after a quarter of that time.

    The daemon needs that quarter to bring them into step.
    """
    for index, engine in enumerate(engines):
        engine.ask("decode", batch, steps, seed * len(engines) + index)
    runs = answers(engines)
    begin, end = max(times[0] for times in runs), min(times[-1] for times in runs)
    begin += (end - begin) / 4
    rate = 0
    for times in runs:
        inside = times[bisect.bisect_left(times, begin) : bisect.bisect_right(times, end)]
        if len(inside) < 2:
            raise Failure("the engines did not decode at the same time")
        rate += batch * (len(inside) - 1) / (inside[-1] - inside[0])
    return rate


class Parts:
    def __init__(self, options, report, on_gpu):
        self._options, self._report, self._on_gpu = options, report, on_gpu
        self._cells = [("decode", batch) for batch in options.batch]
        self._cells += [("prefill", tokens) for tokens in options.prompt]
        self._samples = {}  # By format, role and cell. They wait here for stock's turn.

    def run(self, turn):
        """In the order of their worth, except that whatever disturbs an engine comes after."""
        self._turn, parts = turn, self._options.parts
        self._speed()
        self._offload()
        if "accuracy" in parts:
            self._accuracy()
        if "replicas" in parts:
            self._summed_batches()
            self._replicas("merged")
        if "bits" in parts and self._on_gpu:
            self._bits()
        if self._on_gpu:
            self._gpu_time()
            self._profile_replica()
        for (format, name), daemon in turn.daemons.items():
            with self._report.attempt("restart"):
                if name == "daemon" and "restart" in parts:
                    tokens = 2 * self._options.steps
                    self._restart(format, daemon, ("plugin", "served"), RESTART_BATCH, tokens)
                elif name == "cache-daemon":
                    batch = max(self._options.offload_batch)
                    self._restart(format, daemon, ("cached",), batch, CACHED_RESTART_TOKENS)
        if "replicas" in parts:
            self._replicas_unmerged()

    def _engines(self, *roles, format=None):
        return [
            (own_format, role, engine)
            for (own_format, role), engine in self._turn.engines.items()
            if role in roles and engine.alive and format in (None, own_format)
        ]

    def _timed(self):
        """Each cell of each format, with this turn's engines of the plugin and of stock."""
        for format in self._options.formats:
            for part, size in self._cells:
                if part in self._options.parts:
                    yield format, part, size, self._engines("plugin", "stock", format=format)

    def _speed(self):
        """The engines alternate, so that a host whose speed drifts favours neither."""
        for format, part, size, engines in self._timed():
            runs = collections.defaultdict(list)
            for seed in range(ROUNDS if part == "decode" else _prefill_rounds(size)):
                for _, role, engine in engines:
                    if engine.alive:
                        with self._report.attempt(part):
                            runs[role].append(self._time(engine, part, size, seed))
            for role, each in runs.items():
                if each:
                    self._report.add(part, format, size, role, statistics.median(each))

    def _time(self, engine, part, size, seed):
        if part == "decode":
            return _rate([engine], size, self._options.steps, seed)
        return 1000 * engine.call("prefill", size, seed)

    def _gpu_time(self):
        """A model of few layers waits for vLLM's Python, which hides what the kernels gain."""
        batch = min(self._options.offload_batch)
        cells = [(part, size, each) for _, part, size, engines in self._timed() for each in engines]
        cells += [("decode", batch, each) for each in self._engines("cached")]
        for part, size, (format, role, engine) in cells:
            with self._report.attempt("profile"):
                micros, kernels, timeline = engine.call("profile", part, size)
                name = f"{format} {part} {size} {role}"
                self._report.kernels[name], self._report.timelines[name] = kernels, timeline
                self._report.add(f"{part}, GPU", format, size, role, micros / 1000)

    def _offload(self):
        options, report = self._options, self._report
        for format, role, engine in self._engines(*OFFLOADING):
            cached = role == "cached"
            for batch in options.offload_batch:
                with report.attempt("offload"), self._noting_outcomes(format, role):
                    rate = _rate([engine], batch, options.steps if cached else OFFLOADED_STEPS, 1)
                    report.add("offload decode", format, batch, role, rate)
            with report.attempt("offload"), self._noting_outcomes(format, role):
                # Stock's first has not been warmed up.
                seconds = min(engine.call("prefill", options.offload_prompt, n) for n in (1, 2))
                report.add("offload prefill", format, options.offload_prompt, role, 1000 * seconds)
            if self._on_gpu and not cached:
                with report.attempt("offload"):
                    ours, theirs = (
                        Memory(options).on_gpu(format, role),
                        engine.call("resident_bytes"),
                    )
                    layer = Memory(options).experts(format) / options.layers
                    report.check(
                        abs(ours - theirs) < layer,
                        f"stock has {theirs / MIB:.0f} MiB of experts on the GPU, and expertd a "
                        f"budget of {ours / MIB:.0f} MiB",
                    )

    @contextlib.contextmanager
    def _noting_outcomes(self, format, role):
        """Says who took the picked experts meanwhile, if the role has a cache."""
        daemon = self._turn.daemons.get((format, "cache-daemon")) if role == "cached" else None
        before = daemon.cache_metrics() if daemon else None
        yield
        if daemon:
            counts = daemon.cache_metrics() - before
            if total := sum(counts[outcome] for outcome in OUTCOMES):
                shares = ", ".join(f"{name} {counts[name] / total:.0%}" for name in OUTCOMES)
                self._report.note(f"its experts, with those of its prompts: {shares}", keep=True)

    def _accuracy(self):
        """Stock scores what the plugin and stock in eager mode gave, by teacher forcing."""
        for part, size in self._cells:
            engines = self._engines("plugin", "eager")
            for _, _, engine in engines:
                engine.ask("sample", part, size, SAMPLE_STEPS[part] * self._options.steps)
            for format, role, engine in engines:
                with self._report.attempt("accuracy"):
                    self._samples[format, role, part, size] = engine.answer()[:MOST_SAMPLES]
        for (format, role, part, size), samples in list(self._samples.items()):
            for _, _, stock in self._engines("stock", format=format):
                with self._report.attempt("accuracy"):
                    distance = _distance(samples, _rescore(stock, samples))
                    self._report.add("distance", format, f"{part} {size}", role, distance)
                del self._samples[format, role, part, size]

    def _bits(self):
        counts = sorted({size for _, size in self._cells})
        for format, _, engine in self._engines("plugin"):
            with self._report.attempt("bits"):
                different = engine.call("compare_launches", counts, self._options.shape[0])
                what = f"differ at {different}" if different else f"are the same at {counts}"
                self._report.check(not different, f"{format}: mapped and served bits {what} tokens")

    def _summed_batches(self):
        for format, _, stock in self._engines("stock", format=self._options.formats[0]):
            for count, batch in self._options.replicas:
                with self._report.attempt("replicas"):
                    rate = _rate([stock], count * batch, 4 * self._options.steps)
                    self._report.add("replicas", format, f"{count}x{batch}", "stock", rate)

    def _replica_engines(self):
        return [engine for (_, role), engine in self._turn.engines.items() if "replica" in role]

    def _replicas(self, label):
        format, steps = self._options.formats[0], 4 * self._options.steps
        if engines := self._replica_engines():
            for count, batch in self._options.replicas:
                with self._report.attempt("replicas"):
                    rates, began = [], time.monotonic()
                    while len(rates) < ROUNDS and time.monotonic() - began < REPLICA_SECONDS:
                        rates.append(_rate(engines[:count], batch, steps, len(rates)))
                    rate = statistics.median(rates)
                    self._report.add("replicas", format, f"{count}x{batch}", label, rate)

    def _profile_replica(self):
        """One engine of the last cell, for long enough that it falls into step with the others."""
        count, batch = self._options.replicas[-1]
        if engines := self._replica_engines()[:count]:
            with self._report.attempt("profile"):
                engines[0].ask("profile", "decode", batch, self._options.steps)
                for engine in engines[1:]:
                    engine.ask("decode", batch, 4 * self._options.steps)
                self._report.timelines[f"replicas {count}x{batch}"] = answers(engines)[0][2]

    def _replicas_unmerged(self):
        """The same engines go on with another daemon."""
        if daemon := self._turn.daemons.get((self._options.formats[0], "mps-daemon")):
            with self._report.attempt("replicas"):
                daemon.child.stop()
                daemon.start("--nomerge")
                daemon.wait_until_ready()
                for engine in self._replica_engines():
                    engine.ask("warm_up", [batch for _, batch in self._options.replicas], [])
                answers(self._replica_engines())
                self._replicas("unmerged")

    def _restart(self, format, daemon, roles, batch, tokens):
        """Kills the daemon while the engines of these roles generate.

        Each then scores its own tokens again. Whatever a spoilt step had left in the KV cache
        would put those further off than the tokens of an undisturbed run.
        """
        usual = {}
        for _, _, engine in self._engines(*roles, format=format):
            with self._report.attempt("restart"):
                engine.call("begin", batch, tokens)
                samples, _ = engine.call("finish")
                distance = _distance(samples, _rescore(engine, samples))
                engine.call("begin", batch, tokens)
                usual[engine] = distance
        if not usual:
            return
        free = daemon.free_bytes()
        for engine in usual:
            engine.ask("finish")
        killed = time.monotonic()
        daemon.kill()
        daemon.start()
        daemon.wait_until_ready()
        back = time.monotonic() - killed
        for engine, undisturbed in usual.items():
            with self._report.attempt("restart"):
                samples, pause = engine.answer()
                whole = [sample for sample in samples if len(sample[1]) == tokens]
                distance = _distance(samples, _rescore(engine, samples)) if samples else 0
                self._report.check(
                    len(whole) == batch and distance <= 2 * undisturbed,
                    f"{engine.name}: {len(whole)} of {batch} requests outlived the daemon; "
                    f"longest step {pause:.2f} s; distance {distance:.4f}, and {undisturbed:.4f} "
                    "undisturbed",
                )
        self._report.note(f"{daemon.name} was back in {back:.1f} s", keep=True)
        if self._on_gpu:
            growth = free - daemon.free_bytes()
            experts = Memory(self._options).on_gpu(format, roles[0])
            self._report.check(
                growth < experts / 2,
                f"{daemon.name}: one copy of {experts / MIB:.0f} MiB of experts, as the memory in "
                f"use changed by {growth / MIB:+.0f} MiB",
            )
