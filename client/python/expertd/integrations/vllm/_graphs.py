"""Fits vLLM's CUDA graphs to the layers that need the daemon: the served and the cached ones.

The others are captured like any kernel.
"""

from typing import Any

import torch
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.config import CUDAGraphMode
from vllm.logger import init_logger

from expertd._client import Client
from expertd._core._arrays import torch_drives_other_gpus
from expertd.integrations.vllm._layers import SPLITTING_OP, ExpertdRunner

_logger = init_logger("vllm.plugins.expertd")


def fit_graphs(config: Any, client: Client, runners: list[torch.nn.Module]) -> None:
    """Leaves such layers' runners out of piecewise graphs, and turns off graphs that cannot be had.

    Each graph with such a call goes stale when the daemon restarts, and with a served one it holds
    a ring and a buffer. vLLM makes a full graph for each size of batch, but a piecewise one for
    each size and layer.
    """
    compilation, parallel = config.compilation_config, config.parallel_config
    mode = compilation.cudagraph_mode
    if not runners or mode == CUDAGraphMode.NONE:
        return
    if compilation.splitting_ops and SPLITTING_OP not in compilation.splitting_ops:
        compilation.splitting_ops.append(SPLITTING_OP)

    # A model's own kind of runner has no op to split at.
    splits = all(isinstance(runner, ExpertdRunner) for runner in runners)
    # A captured call is stream-ordered, so a check must follow before its results leave the worker.
    checked = parallel.pipeline_parallel_size == 1 and parallel.worker_cls.startswith("vllm.")
    captures = checked and client.orders_streams and not torch_drives_other_gpus()
    if splits and captures:
        return
    if captures and mode.has_full_cudagraphs():
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    elif splits and mode.has_piecewise_cudagraphs():
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE
    else:
        compilation.cudagraph_mode = CUDAGraphMode.NONE
    if compilation.cudagraph_mode != mode:
        _logger.warning(
            "expertd changes cudagraph_mode from %s to %s, since %s",
            mode.name,
            compilation.cudagraph_mode.name,
            "served and cached layers are captured only from an NVIDIA GPU over a Unix socket, and "
            "not in a pipeline or with a --worker-cls"
            if splits
            else "this model's graph cannot be split at its served and cached layers",
        )


def recapture(runner: Any, *, piecewise: bool) -> None:
    """Captures a model runner's full graphs anew, since they call a daemon that is gone.

    With `piecewise`, it captures the piecewise ones too.
    """
    mode = runner.vllm_config.compilation_config.cudagraph_mode
    if not (piecewise or mode.has_full_cudagraphs()):
        return
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    # They are held until the end, since torch cannot capture into a pool whose graphs are all gone.
    stale = []
    for owner in filter(None, (runner, getattr(runner, "speculator", None))):
        for manager in vars(owner).values():
            if isinstance(manager, CudaGraphManager):
                stale += manager.graphs.values()
                manager.release_graphs()
    # These hold the piecewise graphs, and the older model runner's full ones.
    for wrapper in CUDAGraphWrapper._all_instances:
        if piecewise or wrapper.runtime_mode == CUDAGraphMode.FULL:
            stale += wrapper.concrete_cudagraph_entries.values()
            wrapper.clear_graphs()
    runner.capture_model()
