"""Which engines the chosen parts need, which of them fit together, and starting them."""

import contextlib
import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tomllib
from engines.processes import METRICS_FLAGS, ROOT, Daemon, Engine, host_free_bytes, stop_all
from random_model import HEAD_SIZE, KV_HEADS, dense_shapes, write_model

import expertd
from expertd.serve._children import mps_server

GIB = 1 << 30
WORKING_BYTES = 2 * GIB  # A process's context, activations and graphs.
SEQUENCE_SLACK = 64  # A decoding sequence's prompt, and its steps that are not timed.
RESTART_BATCH = 16
OFFLOADING = ("cached", "offloaded")
"""The roles with a share of the experts on the GPU: by expertd's cache, and by vLLM's own means."""


@dataclass(frozen=True)
class Group:
    """Engines on one copy of the experts."""

    format: str
    roles: tuple[str, ...]
    daemon: str = ""
    """Its name, if the copy is a daemon's."""


def groups_of(options):
    """Stock comes last for each format, as it scores the others' samples."""
    parts = set(options.parts)
    for format in options.formats:
        replicas = "replicas" in parts and format == options.formats[0]
        if replicas:
            count = max(count for count, _ in options.replicas)
            yield Group(format, tuple(f"replica{n}" for n in range(count)), "mps-daemon")
        if "accuracy" in parts:
            yield Group(format, ("eager",))
        if parts - {"replicas", "offload"}:
            yield Group(format, ("plugin", "served")[: 1 + ("restart" in parts)], "daemon")
        if replicas or parts & {"decode", "prefill", "accuracy"}:
            yield Group(format, ("stock",))
        if "offload" in parts and format == options.formats[0]:
            yield Group(format, ("cached",), "cache-daemon")
            yield Group(format, ("offloaded",))


def sizes_of(role, options):
    """The batches that an engine decodes, and the prompts that it prefills."""
    parts = options.parts
    if role in OFFLOADING:
        return options.offload_batch, [options.offload_prompt]
    if role.startswith("replica"):
        return sorted({batch for _, batch in options.replicas}), []
    batches = [RESTART_BATCH] if "restart" in parts and role != "stock" else []
    if role == "served":
        return batches, []
    batches += options.batch if {"decode", "accuracy"} & {*parts} else []
    if role == "stock" and "replicas" in parts:
        batches += [count * batch for count, batch in options.replicas]
    return sorted(set(batches)), options.prompt if {"prefill", "accuracy"} & {*parts} else []


class Memory:
    """Estimates, in bytes."""

    def __init__(self, options):
        hidden, width, experts, _ = options.shape
        self._options = options
        self._expert_values = options.layers * experts * 3 * hidden * width
        shapes = dense_shapes(options.layers, hidden, options.vocabulary).values()
        self._dense = 2 * sum(map(math.prod, shapes))

    def longest(self, role):
        """The most tokens of a sequence."""
        options = self._options
        prompts = [options.offload_prompt] if role in OFFLOADING else options.prompt
        return max(*prompts, 4 * options.steps) + SEQUENCE_SLACK

    def experts(self, format):
        return self._expert_values * {"bf16": 2, "fp8": 1}[format]

    def on_gpu(self, format, role):
        """Of the experts."""
        return self.experts(format) * (self._options.cached_share if role in OFFLOADING else 1)

    def kv_cache(self, role):
        batch = max(sizes_of(role, self._options)[0], default=0)
        tokens = max(batch * (4 * self._options.steps + SEQUENCE_SLACK), 2 * self.longest(role))
        return tokens * self._options.layers * 2 * KV_HEADS * HEAD_SIZE * 2

    def engine(self, role):
        """Without the experts."""
        return self._dense + self.kv_cache(role) + WORKING_BYTES

    def group(self, group):
        daemon = WORKING_BYTES if group.daemon else 0
        experts = self.on_gpu(group.format, group.roles[0])
        return experts + daemon + sum(map(self.engine, group.roles))

    def on_host(self, groups):
        """With the checkpoints, which are slow to load from anywhere else.

        vLLM offloads fewer experts than expertd, but rounds each tensor up to a power of two.
        """
        copies = [group.format for group in groups if group.roles[0] in OFFLOADING]
        return sum(map(self.experts, copies + list(set(copies))))


def plan_turns(options, free_bytes):
    """Lists of groups that fit the card and the host's memory together.

    The plugin and stock share a turn if they can, so that they are timed alternately.
    """
    memory, turns, host_bytes = Memory(options), [[]], host_free_bytes()

    def fit(groups):
        on_card = sum(map(memory.group, groups))
        return on_card <= 0.93 * free_bytes and memory.on_host(groups) <= 0.9 * host_bytes

    groups = list(groups_of(options))
    for index, group in enumerate(groups):
        pair = groups[index : index + 2]
        paired = group.daemon == "daemon" and pair[-1].roles == ("stock",) and fit(pair)
        if turns[-1] and not fit(turns[-1] + (pair if paired else [group])):
            turns.append([])
        turns[-1].append(group)
    return turns


def record_entry_points(site):
    """vLLM finds its plugins by what pip records, and a build folder has no such record."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    record = site / f"expertd-{expertd.__version__}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: expertd\nVersion: {expertd.__version__}\n")
    with (record / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)


class Turn(contextlib.ExitStack):
    """The processes of some groups. `engines` are by format and role, and `daemons` likewise."""

    def __init__(self, groups, options, device, folder, clock, report):
        super().__init__()
        self._groups, self._options, self._device = groups, options, device
        self._folder, self._clock, self._report = folder, clock, report
        self._memory = Memory(options)
        self.engines, self.daemons = {}, {}
        self._store = options.keep or folder  # For models, and vLLM's compiled code.

    def spawn(self):
        """The engines import vLLM, and then wait for `start`."""
        if self.engines:
            return
        mps = {}
        if self._device.name != "cpu" and any(g.daemon == "mps-daemon" for g in self._groups):
            self.callback(shutil.rmtree, self._folder / "mps")
            mps = self.enter_context(mps_server(self._folder / "mps"))
        self.callback(self._stop)
        for group in self._groups:
            self._spawn(group, mps if group.daemon == "mps-daemon" else {})

    def start(self, following=None):
        """Engines import vLLM while the models are written, and then all compile at once.

        Meanwhile those of the following turn import it, and are done before anything is timed.
        """
        self.spawn()
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._write, {group.format for group in self._groups}))
        self._report.note("the models are written")
        for daemon in self.daemons.values():
            daemon.start()
        for group in sorted(self._groups, key=lambda group: bool(group.daemon)):
            with self._report.attempt("start"):
                if group.daemon:
                    self.daemons[group.format, group.daemon].wait_until_ready()
            for role in group.roles:
                # Stock's offloading is too slow to run anything twice.
                sizes = ([], []) if role == "offloaded" else sizes_of(role, self._options)
                arguments = self._arguments(group.format, role)
                self.engines[group.format, role].ask("load", arguments, *sizes)
        if following:
            following.spawn()
        deadline = self._clock.deadline(0.8)
        for engine in self.engines.values():
            with self._report.attempt("start"):
                self._report.facts["vLLM"], seconds = engine.answer(deadline)
                self._report.note(f"{engine.name} has loaded and warmed up in {seconds:.0f} s")
        for engine in following.engines.values() if following else ():
            with self._report.attempt("import"):
                engine.call("ping")

    def _stop(self):
        stop_all(self.engines.values())
        stop_all(self.daemons.values())

    def _write(self, format):
        options, folder = self._options, self._store / format
        names = "layers", "shape", "vocabulary", "embedding_scale"
        settings = {name: getattr(options, name) for name in names}
        stamp = folder / "settings.json"
        if stamp.exists() and stamp.read_text() == json.dumps(settings):
            return
        self.remove_model(format)
        folder.mkdir(parents=True)
        stamp.touch()
        write_model(folder, fp8=format == "fp8", runnable=True, **settings)
        stamp.write_text(json.dumps(settings))

    def remove_model(self, format):
        """Only one that `_write` has begun, as the folder may be the user's."""
        if (self._store / format / "settings.json").exists():
            shutil.rmtree(self._store / format)

    def _daemon_flags(self, group):
        devices, flags = [self._device.name], [f"--model={self._store / group.format}"]
        if group.daemon == "cache-daemon":
            devices.append("cpu")
            budget = int(self._memory.on_gpu(group.format, "cached")) >> 20
            tokens = self._arguments(group.format, "cached")["max_num_batched_tokens"]
            flags += [f"--budget_mib={budget}", f"--reserve_tokens={tokens}", *METRICS_FLAGS]
        return [f"--devices={','.join(devices)}", *flags, *self._options.daemon_flags]

    def _spawn(self, group, variables):
        common = self._folder, self._clock
        if group.daemon:
            flags = self._daemon_flags(group)
            daemon = Daemon(f"{group.format}-{group.daemon}", flags, variables, *common)
            self.daemons[group.format, group.daemon] = daemon
            variables = variables | {"EXPERTD_ADDRESS": daemon.address}
        paths = [str(self._folder / "site"), str(Path(expertd.__file__).parents[1])]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        for role in group.roles:
            name = f"{group.format}-{role}"
            own = {
                "PYTHONPATH": ":".join(paths),
                "PYTHONUNBUFFERED": "1",
                "EXPERTD_LAUNCH": "served" if role == "served" else "auto",
                "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
                "VLLM_CACHE_ROOT": str(self._store / f"{name}.cache"),
            }
            if self._device.name != "cpu":
                own["OMP_NUM_THREADS"] = "2"  # All of them load at once.
            command = [self._options.python, str(Path(__file__).with_name("worker.py"))]
            engine = Engine(name, command, variables | own, *common)
            self.engines[group.format, role] = engine

    def _arguments(self, format, role):
        memory, (batches, prompts) = self._memory, sizes_of(role, self._options)
        share = (memory.on_gpu(format, role) + memory.engine(role)) / self._device.total_bytes
        largest, longest = max(batches, default=0), memory.longest(role)
        sequences = max(256, largest)  # With fewer, vLLM would have no graph of 512 tokens.
        arguments = {
            "model": str(self._store / format),
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "enforce_eager": role == "eager",
            "max_model_len": longest,
            # Every prefill is one step.
            "max_num_batched_tokens": max(longest, sequences, SEQUENCE_SLACK * largest),
            "max_num_seqs": sequences,
            # Engines that profiled their memory at the same time would count each other's.
            "kv_cache_memory_bytes": memory.kv_cache(role),
            "gpu_memory_utilization": share,
            # It compiles kernels for every way of sampling, and these requests are greedy.
            "kernel_config": {"enable_jit_warmup": False},
        }
        if role in ("stock", *OFFLOADING) or role.startswith("replica"):
            # Only the graphs that are used, of vLLM's default 51 sizes up to 512.
            sizes = sorted({size for size in batches + prompts if size <= 512} | {1})
            arguments["compilation_config"] = {"cudagraph_capture_sizes": sizes}
        if role in OFFLOADING:
            arguments["max_num_seqs"] = largest  # vLLM's own warm-up runs so many.
        if role == "offloaded":
            # The GPU reads these over PCIe, and only the experts that are picked.
            arguments["cpu_offload_params"] = ["w13_weight", "w2_weight"]
            offloaded = memory.experts(format) - memory.on_gpu(format, role)
            arguments["cpu_offload_gb"] = offloaded / GIB
        return arguments | self._options.engine_arguments
