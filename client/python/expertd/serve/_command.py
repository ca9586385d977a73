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
from expertd.serve import _engine_needs, _memory, _model
from expertd.serve._children import MPS_CONTROL
from expertd.serve._supervisor import Plan, supervise

_logger = logging.getLogger(__package__)

_STOP_SECONDS = 30  # For vLLM to stop, after any --shutdown-timeout.
_OWN_DAEMON_FLAGS = ("parent_fd", "describe", "shard")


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
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, nargs="?")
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
    options: argparse.Namespace, gpu: Device, folder: Path, described: dict[str, Any]
) -> list[str]:
    """The daemon's --reserve_tokens and --budget_mib, unless the user has given them."""
    vllm = _peek(options.vllm_arguments, *_engine_needs.ARGUMENTS)
    needs = _engine_needs.estimate(folder, described, vllm, gpu.total_bytes)
    given = _peek(options.daemon_flags, "budget_mib", "reserve_tokens")
    # A longer call on a cached layer runs in slabs, each of which fetches its own misses.
    flags = [f"--reserve_tokens={needs.batch_tokens}"] if given.reserve_tokens is None else []
    if given.budget_mib is not None:
        return flags
    shares = _memory.share_gpu(gpu, described["bytes"], needs, options.replicas)
    flags.append(f"--budget_mib={shares.daemon >> 20}")
    _logger.info(
        "the daemon may take %.1f GiB of %s to %s %.1f GiB of experts, which leaves %d engine(s) "
        "%.1f GiB each (%s)",
        shares.daemon / 2**30,
        gpu.name,
        "hold all" if shares.experts_fit else "cache part of",
        described["bytes"] / 2**30,
        options.replicas,
        shares.engine / 2**30,
        " ".join(flags),
    )
    return flags


def make_plan(options: argparse.Namespace, device: Device) -> Plan:
    """`device` is the one that the engines share with the daemon."""
    vllm = _peek(options.vllm_arguments, "revision", "download_dir", "hf_token", "shutdown_timeout")
    folder = _model.find(options.model, vllm.revision, vllm.download_dir, vllm.hf_token)
    flags = [f"--model={folder}"]
    given = _peek(options.daemon_flags, "devices", "quantize")
    described = _model.describe(folder, given.quantize or "off")
    if given.devices is None:
        flags.append(f"--devices={','.join(dict.fromkeys([device.name, 'cpu']))}")
    if device.name != "cpu":
        flags += _sizing_flags(options, device, folder, described)
    drain = vllm.shutdown_timeout or ""  # vLLM refuses one that is no whole number.
    engines = [sys.executable, "-m", "expertd.serve._engines", str(options.replicas)]
    return Plan(
        daemon_flags=flags + options.daemon_flags,
        engines=[*engines, os.path.expanduser(options.model), *options.vllm_arguments],
        grace=_STOP_SECONDS + (int(drain) if drain.isdecimal() else 0),
        mps=_needs_mps(device, options.replicas),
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
        # With --devices=cpu,GPU the first device is the CPU, and the GPU has the cache.
        device = next((each for each in devices if each.name != "cpu"), devices[0])
        supervise(make_plan(options, device))
    except Error as error:
        sys.exit(f"expertd-serve: {error.message}")
    sys.exit(0)
