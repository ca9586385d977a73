"""The modules that stand in for a transformers model's MoE blocks, or for their experts.

No family is named here. A block's parts and the way in which it is called tell what replaces it.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Callable

import torch
from torch import nn

from expertd._core._types import Error
from expertd.integrations._remote import Remote

_BLOCK = re.compile(r"(?:^|\.)((?:layers|blocks)\.(?P<number>\d+)(?P<attribute>\.\w+)?)$")


def run_experts(
    remote: Remote, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """transformers' convention, in which an id past the last expert skips its slot."""
    return remote.experts(x, weights, ids.masked_fill(ids >= remote.info.experts, -1))


class StandIn(nn.Module):
    def __init__(self, remote: Remote) -> None:
        super().__init__()
        self.remote = remote

    def extra_repr(self) -> str:
        return repr(self.remote)


class ExpertdLayer(StandIn):
    """Router, experts and shared experts, in one call."""

    def __init__(self, remote: Remote, *, returns_pair: bool) -> None:
        super().__init__(remote)
        self.returns_pair = returns_pair

    def forward(
        self, hidden_states: torch.Tensor, input_ids: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, None]:
        ids = None
        if input_ids is not None and self.remote.routing == "token_ids":
            ids = input_ids.to(hidden_states.device).flatten().contiguous()
        out = self.remote.layer(hidden_states.flatten(0, -2), ids).view(hidden_states.shape)
        return (out, None) if self.returns_pair else out


class ExpertdExperts(StandIn):
    """The routed experts, for a router that stays in the frontend.

    With `identities`, an id past the last expert stands for one that returns its input.
    """

    def __init__(self, remote: Remote, *, identities: bool) -> None:
        super().__init__(remote)
        self.identities = identities

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        x = hidden_states.flatten(0, -2)
        out = run_experts(self.remote, x, top_k_index, top_k_weights)
        if self.identities:
            kept = top_k_weights.masked_fill(top_k_index < self.remote.info.experts, 0)
            out = (out + kept.sum(dim=1, keepdim=True) * x).to(x.dtype)
        return out.view(hidden_states.shape)


class ExpertdPickingExperts(StandIn):
    """Experts that are given the router's logits, from which `pick` makes ids and weights."""

    def __init__(
        self, remote: Remote, pick: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        super().__init__(remote)
        self.pick = pick

    def forward(self, hidden_states: torch.Tensor, router_logits: torch.Tensor) -> torch.Tensor:
        return run_experts(self.remote, hidden_states, *self.pick(router_logits))


class ExpertdDenseExperts(StandIn):
    """Experts that are each given every token, [E * T, H], scaled to zero unless it was picked."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        tokens = len(hidden_states) // self.remote.info.experts
        picked = hidden_states.any(dim=1).nonzero()  # [N, 1]
        rows = picked[:, 0]
        ones = torch.ones_like(picked, dtype=torch.float32)
        out = self.remote.experts(hidden_states[rows], ones, picked // tokens)
        return torch.zeros_like(hidden_states).index_copy_(0, rows, out)


def _is_block(module: nn.Module) -> bool:
    parts = dict(module.named_children()).keys()
    return bool(parts & {"gate", "router"}) and bool(parts & {"experts", "input_linear"})


def _find_blocks(model: nn.Module) -> dict[int, tuple[re.Match[str], nn.Module]]:
    """By layer number, those of the first stack of layers that has any: the language model's."""
    stacks: dict[str, dict[int, tuple[re.Match[str], nn.Module]]] = {}
    for name, module in model.named_modules():
        if (match := _BLOCK.search(name)) and _is_block(module):
            stacks.setdefault(name[: match.start()], {})[int(match["number"])] = match, module
    return next(iter(stacks.values()), {})


def _returns_pair(block: nn.Module) -> bool | None:
    """Some blocks also return scores, which their layers discard. None if there is no source."""
    try:
        source = textwrap.dedent(inspect.getsource(type(block).forward))
    except OSError:
        return None
    returns = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Return))
    return any(isinstance(node.value, ast.Tuple) for node in returns)


def _whole_layer(block: nn.Module, remote: Remote) -> ExpertdLayer | None:
    """None if the block does more than the daemon's layer: it routes otherwise, or normalises."""
    normalises = any(type(part).__name__.endswith("Norm") for part in block.children())
    pair = _returns_pair(block)
    if remote.routing == "frontend" or normalises or pair is None:
        return None
    return ExpertdLayer(remote, returns_pair=pair)


def _experts_alone(block: nn.Module, remote: Remote) -> StandIn:
    experts = getattr(block, "experts", None)
    if experts is None:
        raise Error(
            "UNIMPLEMENTED",
            f"{type(block).__name__} has no experts apart from its router; load it with "
            "whole_layers=True, and without output_router_logits",
        )
    if hasattr(experts, "route_tokens_to_experts"):
        return ExpertdPickingExperts(remote, experts.route_tokens_to_experts)
    if len(inspect.signature(experts.forward).parameters) == 1:
        return ExpertdDenseExperts(remote)
    return ExpertdExperts(remote, identities=hasattr(experts, "identity_expert"))


def replace_blocks(model: nn.Module, layers: dict[int, Remote], *, whole: bool) -> list[str]:
    """Puts stand-ins in `model`. Returns the replaced modules' names, from "layers." on."""
    blocks = _find_blocks(model)
    if blocks.keys() != layers.keys():
        raise Error(
            "FAILED_PRECONDITION",
            f"{type(model).__name__} has experts in layers {sorted(blocks)}, "
            f"but the daemon has layers {sorted(layers)}",
        )
    replaced = []
    for number, (match, block) in blocks.items():
        # Without an attribute, the decoder layer itself calls the router and the experts.
        layer = _whole_layer(block, layers[number]) if whole and match["attribute"] else None
        if layer is not None:
            model.set_submodule(match.string, layer)
            replaced.append(match[1])
        else:
            block.experts = _experts_alone(block, layers[number])
            # Or the model's `_init_weights` might reach through the block for the experts' weights.
            vars(block)["_is_hf_initialized"] = True
            replaced.append(f"{match[1]}.experts")
    return replaced
