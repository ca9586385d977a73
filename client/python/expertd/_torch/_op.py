"""Any call as one torch op, which torch.compile keeps in its graph.

An op's arguments cannot be objects. So tensors and numbers, which may be symbolic, travel in lists,
and a constant text, the *form*, says where each belongs and holds the rest.
"""

from __future__ import annotations

import ast
import functools
from typing import Any

import torch

from expertd._core._arrays import Array, adopt
from expertd._core._types import CallOptions
from expertd._torch._tracing import RUNNERS, Runner, untraced

_INPUT, _OUTPUT, _INTEGER, _FLOAT, _CONSTANT = range(5)

_parse = functools.lru_cache(1024)(ast.literal_eval)


def _call(
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    integers: list[int],
    floats: list[float],
    form: str,
) -> None:
    name, keep, keywords, groups, constants = _parse(form)
    lists = [iter(values) for values in (inputs, outputs, integers, floats, constants)]
    (key,), given, results, values, scalars = (
        tuple(next(lists[kind]) for kind in group) for group in groups
    )
    options: Any = dict(zip(keywords, values, strict=True))
    RUNNERS[key]._run(name, given, results, options, *scalars, keep=keep)


_ordered = torch.library.custom_op("expertd::call_ordered", _call, mutates_args=["outputs"])
# In one of torch.compile's CUDA graphs it would be stream-ordered, and nobody would check it.
_blocking = torch.library.custom_op(
    "expertd::call", _call, mutates_args=["outputs"], tags=[torch.Tag.cudagraph_unsafe]
)


@untraced
def _outside_the_graph(caller: Runner, *arguments: Any, keep: bool) -> None:
    caller._run(*arguments, keep=keep)


def _kind(value: object, tensor_kind: int) -> int | None:
    if value is None or isinstance(value, (bool, str)):
        return _CONSTANT
    if isinstance(value, torch.Tensor):
        return tensor_kind
    if isinstance(value, (int, torch.SymInt)):
        return _INTEGER
    return _FLOAT if isinstance(value, (float, torch.SymFloat)) else None


def trace(
    caller: Runner,
    name: str,
    inputs: tuple[Array, ...],
    outputs: tuple[Array, ...],
    options: CallOptions,
    scalars: tuple[Any, ...],
    keep: bool,
) -> None:
    """A report, or a tensor that is not torch's, breaks the graph."""
    lists: list[list[Any]] = [[], [], [], [], []]
    groups = []
    for index, group in enumerate([(caller._key,), inputs, outputs, options.values(), scalars]):
        kinds = []
        for value in group:
            kind = _kind(value, _OUTPUT if index == 2 else _INPUT)
            if kind is None:
                _outside_the_graph(caller, name, inputs, outputs, options, *scalars, keep=keep)
                return
            lists[kind].append(adopt("an argument", value) if kind <= _OUTPUT else value)
            kinds.append(kind)
        groups.append(kinds)
    form = repr((name, keep, tuple(options), groups, lists[_CONSTANT]))
    op = _ordered if options.get("stream_ordered") else _blocking
    op(*lists[:_CONSTANT], form)
