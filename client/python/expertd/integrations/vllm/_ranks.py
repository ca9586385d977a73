"""vLLM's parallel ranks, each of which runs an even share of a layer's routed experts.

vLLM would cut every expert apart under tensor parallelism, and deal out whole ones under expert
parallelism. Either way it sums the ranks' results, so whole ones serve for both. It runs the router
and the shared experts, and applies the routed scale, as it does with its own experts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_ep_group, get_tp_group

from expertd._core._types import Error
from expertd.integrations import _steps
from expertd.integrations._daemon import DaemonLayer
from expertd.integrations.vllm._connection import Daemon


def rank_of(moe_config: Any) -> tuple[int, int]:
    """This worker's index among those that share a layer, and their number."""
    own = moe_config.moe_parallel_config
    # Without expert parallelism, vLLM counts data-parallel ranks among the tensor-parallel ones.
    return (own.ep_rank, own.ep_size) if own.use_ep else (own.tp_rank, own.tp_size)


def agree(layer: DaemonLayer) -> None:
    """Every rank of the layer calls this. Their daemons may be on different machines."""
    if layer.ranks == 1:
        return
    # A draft model may have the tensor-parallel ranks alone.
    group = get_tp_group() if get_tp_group().world_size == layer.ranks else get_ep_group()
    answers: list[Any] = [None] * layer.ranks
    own = (layer.ref.model, layer.needs_daemon)
    torch.distributed.all_gather_object(answers, own, group=group.cpu_group)
    for rank, (fingerprint, needs_daemon) in enumerate(answers):
        if fingerprint != layer.ref.model:
            raise Error(
                "FAILED_PRECONDITION",
                f"the daemon of rank {rank} has another model ({fingerprint[:12]}) than this "
                f"rank's ({layer.ref.model[:12]})",
            )
        if needs_daemon:  # Then all ranks' graphs are split alike, and captured anew together.
            layer.note_need()


def watch_for_other_ranks(model: Any, daemon: Daemon, device: torch.device) -> None:
    """Has the daemon's check fail once another rank's call has.

    A failed call's output is NaN, which the sum brings to every token on every rank, and which
    stays in the residual stream. So the ranks need not ask each other after each step.
    """
    seen = torch.zeros((), dtype=torch.bool, device=device)
    seen_on_host = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=device.type == "cuda")
    daemon.others_failed += [seen_on_host, seen]

    def watch(hidden_states: torch.Tensor, *_: Any, **__: Any) -> None:
        # Outside a step, vLLM runs on garbage.
        if _steps.within() and hidden_states.numel() > 0:
            seen.logical_or_(hidden_states[..., 0].isnan().all())
            seen_on_host.copy_(seen, non_blocking=True)

    def watching(compute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compute)
        def run(*args: Any, **kwargs: Any) -> Any:
            watch(*args, **kwargs)
            return compute(*args, **kwargs)

        return run

    for name in "compute_logits", "compute_logits_local":
        if hasattr(model, name):
            setattr(model, name, watching(getattr(model, name)))
    # A pooling model computes no logits.
    if isinstance(pooler := getattr(model, "pooler", None), torch.nn.Module):
        pooler.register_forward_pre_hook(
            lambda _, args, kwargs: watch(*args, **kwargs), with_kwargs=True
        )
