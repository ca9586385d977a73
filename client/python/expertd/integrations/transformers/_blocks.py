"""The modules that stand in for a transformers model's MoE blocks, or for their experts."""

from __future__ import annotations

import re

import torch
from torch import nn

from expertd._core._types import Error
from expertd.integrations._remote import Remote

_BLOCK = re.compile(r"(?:^|\.)(layers\.(?P<number>\d+)(?P<attribute>\.\w+)?)$")
# These blocks return the router's scores too, which their decoder layers discard.
_RETURN_PAIRS = ("GptOssMLP", "Llama4TextMoe")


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

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, None]:
        out = self.remote.layer(hidden_states.flatten(0, -2)).view(hidden_states.shape)
        return (out, None) if self.returns_pair else out


class ExpertdExperts(StandIn):
    """The routed experts, for a router that stays in the frontend."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return run_experts(self.remote, hidden_states, top_k_index, top_k_weights)


class ExpertdLlama4Experts(StandIn):
    """Llama-4 gives every expert every token, [E * T, H], scaled to zero unless it was picked."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        tokens = len(hidden_states) // self.remote.info.experts
        picked = hidden_states.any(dim=1).nonzero()  # [N, 1]
        rows = picked[:, 0]
        ones = torch.ones_like(picked, dtype=torch.float32)
        out = self.remote.experts(hidden_states[rows], ones, picked // tokens)
        return torch.zeros_like(hidden_states).index_copy_(0, rows, out)


def replace_blocks(model: nn.Module, layers: dict[int, Remote], *, whole: bool) -> list[str]:
    """Puts stand-ins in `model`. Returns the replaced modules' names, from "layers." on."""
    blocks = {
        int(match["number"]): (match, block)
        for name, block in model.named_modules()
        if (match := _BLOCK.search(name)) and hasattr(block, "experts")
    }
    if blocks.keys() != layers.keys():
        raise Error(
            "FAILED_PRECONDITION",
            f"{type(model).__name__} has experts in layers {sorted(blocks)}, "
            f"but the daemon has layers {sorted(layers)}",
        )
    replaced = []
    for number, (match, block) in blocks.items():
        remote, kind = layers[number], type(block).__name__
        # Gemma-4 has no block: its decoder layer calls the router and the experts itself.
        if whole and match["attribute"]:
            layer = ExpertdLayer(remote, returns_pair=kind in _RETURN_PAIRS)
            model.set_submodule(match.string, layer)
            replaced.append(match[1])
        else:
            experts = ExpertdLlama4Experts if kind == "Llama4TextMoe" else ExpertdExperts
            block.experts = experts(remote)
            replaced.append(f"{match[1]}.experts")
    return replaced
