"""The command line of `expertd-serve`, and the daemon's flags that follow from it."""

import argparse
import logging
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from expertd._client import launch
from expertd._core._types import Device, Error
from expertd.serve import _engine_needs, _memory, _model, _ranks
from expertd.serve._children import MPS_CONTROL
from expertd.serve._supervisor import Plan, supervise

_logger = logging.getLogger(__package__)

_STOP_SECONDS = 30  # For vLLM to stop, after any --shutdown-timeout.
_OWN_DAEMON_FLAGS = ("parent_fd", "describe", "shard", "ranks")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _daemon_flags(text: str) -> list[str]:
    try:
        flags = shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
    for flag in flags:
        if (
            flag.startswith("-")
            and flag.partition("=")[0].lstrip("-").replace("-", "_") in _OWN_DAEMON_FLAGS
        ):
            raise argparse.ArgumentTypeError(f"{flag} would leave vLLM without its daemon")
    return flags


def _peek(arguments: Sequence[str], *names: str) -> argparse.Namespace:
    """Some values among another program's arguments. Dashes and underscores count alike."""
    parser = argparse.ArgumentParser("expertd-serve", add_help=False, allow_abbrev=False)
    for name in names:
        flags = {f"--{name}", f"--{name.replace('_', '-')}", _ranks.ARGUMENTS.get(name)}
        parser.add_argument(*filter(None, flags), dest=name, nargs="?")
    return parser.parse_known_args(arguments)[0]


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "expertd-serve",
        usage="%(prog)s MODEL [--replicas=N] [--daemon-flags=FLAGS] [vLLM's arguments]",
        description="Serves a Mixture-of-Experts model at an OpenAI endpoint, with vLLM and "
        "expertd. Any argument of `vllm serve`, such as --port, may follow MODEL.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a checkpoint's folder, or its Hub name")
    parser.add_argument(
        "--replicas",
        type=_count,
        default=1,
        metavar="N",
        help="engines that share the endpoint and one copy of the experts",
    )
    parser.add_argument(
        "--daemon-flags",
        type=_daemon_flags,
        action="extend",
        default=[],
        metavar="FLAGS",
        help="for expertd, as in --daemon-flags='--metrics_port=7072 --budget_mib=15000'",
    )
    options, rest = parser.parse_known_args(arguments)
    if rest and arguments.index(rest[0]) < arguments.index(options.model):
        parser.error(f"MODEL must come before vLLM's arguments, such as {rest[0]}")
    if _peek(rest, "model").model:
        parser.error("MODEL names the model, so --model is not taken")
    options.vllm_arguments = rest
    return options


def _check_vllm() -> None:
    """Without the plugin, vLLM would load the experts a second time and never call the daemon."""
    if find_spec("vllm") is None:
        raise Error("NOT_FOUND", f"{sys.executable} has no vLLM; install expertd[vllm]")
    if not entry_points(group="vllm.general_plugins", name="expertd"):
        raise Error("NOT_FOUND", "vLLM cannot find expertd's plugin; install expertd with pip")
    if "expertd" not in os.environ.get("VLLM_PLUGINS", "expertd").split(","):
        raise Error("FAILED_PRECONDITION", "VLLM_PLUGINS is set, and does not list expertd")


def _needs_mps(device: Device, replicas: int) -> bool:
    if replicas == 1 or not device.name.startswith("cuda"):
        return False
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:
        return False  # The user's own server.
    if shutil.which(MPS_CONTROL) is None:
        _logger.warning("%s is not installed, so the replicas take turns on the GPU", MPS_CONTROL)
        return False
    return True


def _sizing_flags(
    options: argparse.Namespace,
    gpus: Sequence[Device],
    folder: Path,
    described: dict[str, Any],
    ranks: _ranks.Ranks,
) -> list[str]:
    """The daemon's --reserve_tokens and --budget_mib, unless the user has given them."""
    vllm = _peek(options.vllm_arguments, *_engine_needs.ARGUMENTS)
    needs = _engine_needs.estimate(folder, described, vllm, gpus[0].total_bytes, ranks)
    given = _peek(options.daemon_flags, "budget_mib", "reserve_tokens")
    # A longer call on a cached layer runs in slabs, each of which fetches its own misses.
    tokens, budgets = needs.batch_tokens, []
    for rank, gpu in zip(ranks.local, gpus, strict=True) if given.budget_mib is None else ():
        layers = ranks.layers_of(ranks.stage_of(rank), _engine_needs.layer_count(folder, described))
        experts = _memory.share_bytes(described, layers, ranks.shares)
        shares = _memory.share_gpu(gpu, experts, needs, options.replicas)
        budgets.append(f"{gpu.name}=" * (len(gpus) > 1) + str(shares.daemon >> 20))
        if not shares.experts_fit:  # A rank runs the tokens of all engines.
            tokens = min(needs.batch_tokens * ranks.engines, _engine_needs.MOST_TOKENS)
        _logger.info(
            "the daemon may take %.1f GiB of %s to %s %.1f GiB of experts, which leaves %d "
            "engine(s) %.1f GiB each (--reserve_tokens=%s --budget_mib=%s)",
            shares.daemon / 2**30,
            gpu.name,
            "hold all" if shares.experts_fit else "cache part of",
            experts / 2**30,
            options.replicas,
            shares.engine / 2**30,
            given.reserve_tokens or tokens,
            budgets[-1],
        )
    flags = [f"--reserve_tokens={tokens}"] if given.reserve_tokens is None else []
    return [*flags, f"--budget_mib={','.join(budgets)}"] if budgets else flags


def _follows_another_node(arguments: Sequence[str]) -> bool:
    """Whether this machine's ranks serve another's endpoint, for which vLLM wants --headless."""
    balanced = ("data_parallel_rank", "data_parallel_external_lb", "data_parallel_hybrid_lb")
    names = {argument.partition("=")[0].lstrip("-").replace("-", "_") for argument in arguments}
    node = _peek(arguments, "node_rank").node_rank
    return int(node or 0) > 0 and names.isdisjoint([*balanced, "dpn", "dpe", "dph", "headless"])


def make_plan(options: argparse.Namespace, devices: Sequence[Device]) -> Plan:
    """`devices` are those that the daemon could open. The engines share its first GPUs."""
    ranks = _ranks.Ranks.of(_peek(options.vllm_arguments, *_ranks.ARGUMENTS))
    if options.replicas > 1 and ranks.shares * ranks.stages > 1:
        raise Error("INVALID_ARGUMENT", "--replicas is for one GPU; use --data-parallel-size")
    gpus = [device for device in devices if device.name != "cpu"][: len(ranks.local)]
    if gpus and len(gpus) < len(ranks.local):
        raise Error(
            "FAILED_PRECONDITION",
            f"vLLM has {len(ranks.local)} ranks here, but the daemon has {len(gpus)} GPU(s)",
        )
    vllm = _peek(options.vllm_arguments, "revision", "download_dir", "hf_token", "shutdown_timeout")
    folder = _model.find(options.model, vllm.revision, vllm.download_dir, vllm.hf_token)
    flags, names = [f"--model={folder}"], [gpu.name for gpu in gpus]
    given = _peek(options.daemon_flags, "devices", "quantize")
    described = _model.describe(folder, given.quantize or "off")
    if given.devices is None:
        flags.append(f"--devices={','.join([*names, 'cpu'])}")
    flags += ranks.daemon_flags(names, _engine_needs.layer_count(folder, described))
    if gpus:
        flags += _sizing_flags(options, gpus, folder, described, ranks)
    drain = vllm.shutdown_timeout or ""  # vLLM refuses one that is no whole number.
    engines = [sys.executable, "-m", "expertd.serve._engines", str(options.replicas)]
    engines += [str(len(ranks.local)), os.path.expanduser(options.model), *options.vllm_arguments]
    return Plan(
        daemon_flags=flags + options.daemon_flags,
        engines=engines + ["--headless"] * _follows_another_node(options.vllm_arguments),
        grace=_STOP_SECONDS + (int(drain) if drain.isdecimal() else 0),
        mps=bool(gpus) and _needs_mps(gpus[0], options.replicas),
    )


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Nothing needs an orderly stop yet.
    options = parse(sys.argv[1:])
    logging.basicConfig(format="expertd-serve: %(message)s")
    _logger.setLevel(logging.INFO)
    try:
        _check_vllm()
        with launch(devices=_peek(options.daemon_flags, "devices").devices or "auto") as probe:
            devices = probe.devices()
        supervise(make_plan(options, devices))
    except Error as error:
        sys.exit(f"expertd-serve: {error.message}")
    sys.exit(0)
