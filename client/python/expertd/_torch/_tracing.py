"""The part of torch.compile's support that needs no torch, and so can always be imported."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar

from expertd._core._arrays import Array
from expertd._core._types import CallOptions

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Runner(Protocol):
    """What a compiled graph needs of a client."""

    _key: int

    def _run(
        self,
        name: str,
        inputs: tuple[Array, ...],
        outputs: tuple[Array, ...],
        options: CallOptions,
        *scalars: float | str | None,
        keep: bool = False,
    ) -> None: ...


RUNNERS: weakref.WeakValueDictionary[int, Runner] = weakref.WeakValueDictionary()
_keys = itertools.count()


def register(runner: Runner) -> int:
    """Returns the key in RUNNERS that stands for `runner` in compiled graphs."""
    key = next(_keys)
    RUNNERS[key] = runner
    return key


def tracing() -> bool:
    """Unlike `is_compiling`, it is false while another thread compiles."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, without importing torch.

    It keeps torch.compile out of the extension, whose methods it would call without `self`.
    """
    disabled: Callable[_Arguments, _Result] | None = None

    @functools.wraps(function)
    def call(*args: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **keywords)
            disabled = sys.modules["torch"].compiler.disable(function)
        return disabled(*args, **keywords)

    return call
