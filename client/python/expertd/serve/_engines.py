"""REPLICAS LOCAL_RANKS MODEL [ARGUMENT...]: `vllm serve`, once told that the daemon is ready.

It imports vLLM and checks the arguments while the daemon loads.
"""

import argparse
import os
import sys

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.logger import configure_logging_from_args, init_logger
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from expertd._client import connect
from expertd._core._types import Error
from expertd.integrations.vllm._memory import UTILISATION
from expertd.serve import _memory, _replicas

_logger = init_logger("vllm.plugins.expertd")


def _parse(replicas: int, arguments: list[str]) -> argparse.Namespace:
    parser, command = FlexibleArgumentParser(prog="vllm"), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args: argparse.Namespace = parser.parse_args(["serve", *arguments])
    args.model = args.model_tag
    configure_logging_from_args(args)
    command.validate(args)
    if replicas > 1 and (args.headless or args.grpc or args.api_server_count not in (None, 1)):
        parser.error("--replicas does not go with --headless, --grpc or --api-server-count")
    return args


def _wait_for_daemon() -> None:
    if not sys.stdin.readline():
        sys.exit(0)
    # A process that inherited the socket would hide this one's end from the supervisor.
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)


def _share_memory(args: argparse.Namespace, replicas: int, local_ranks: int) -> None:
    on_cpu = current_platform.is_cpu()
    with connect(alone=True) as client:
        shared = [device for device in client.devices() if (device.name == "cpu") == on_cpu]
        layers = [layer for model in client.models() for layer in model.layers]
    if not on_cpu and (count := sum(layer.experts.device == "cpu" for layer in layers)):
        _logger.warning("The experts of %d of %d layers run on the CPU alone", count, len(layers))
    if not on_cpu and args.max_model_len is None:
        args.max_model_len = -1  # As much of the model's length as the KV cache holds.
    if replicas == 1 and not (on_cpu and shared):
        return  # On a GPU, the plugin tells a lone engine what the daemon holds.
    sharers = replicas * (local_ranks if on_cpu else 1)
    if shared:
        fraction = _memory.engine_fraction(shared[0], args.gpu_memory_utilization, sharers)
    else:
        fraction = (args.gpu_memory_utilization or UTILISATION) / sharers
    args.gpu_memory_utilization = fraction


def main(replicas: int, local_ranks: int, arguments: list[str]) -> None:
    # As the `vllm` command has it. Neither CUDA nor gRPC survives a fork.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    args = _parse(replicas, arguments)
    _wait_for_daemon()
    try:
        _share_memory(args, replicas, local_ranks)
    except Error as error:
        sys.exit(f"expertd-serve: {error.message}")
    if replicas == 1:
        ServeSubcommand.cmd(args)
    else:
        _replicas.serve(args, replicas)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
