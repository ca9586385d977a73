"""Lets a transformers model's layers be stream-ordered, and checks them before it returns."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from transformers import PreTrainedModel

from expertd.integrations import _steps
from expertd.integrations._remote import Remote
from expertd.integrations.transformers._blocks import StandIn


def _begin(model: object, args: object) -> None:
    if not torch.compiler.is_compiling():
        _steps.begin(sys._getframe(1))  # It runs the hooks and then `forward`.


def _end(model: object, args: object, output: object) -> None:
    if not torch.compiler.is_compiling():
        _steps.end()


def _check(remote: Remote, model: object, args: object, output: Any) -> None:
    remote.check(output[0])


def _holds_layers(module: torch.nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and any(
        isinstance(part, StandIn) for part in module.modules()
    )


def add_checks(model: PreTrainedModel) -> None:
    """Hooks the innermost models that have the layers, which every outer one runs through."""
    for body in filter(_holds_layers, model.modules()):
        if any(part is not body and _holds_layers(part) for part in body.modules()):
            continue
        remote = next(part.remote for part in body.modules() if isinstance(part, StandIn))
        if remote.capturable:
            body.register_forward_pre_hook(_begin)
            body.register_forward_hook(_end, always_call=True)
            body.register_forward_hook(functools.partial(_check, remote))
