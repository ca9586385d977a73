"""What all ops share.

An op writes the outputs given as `out=`. Otherwise it returns ordinary tensors, in the framework
and on the device of its first argument.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from expertd import _native
from expertd._core._arrays import Array, adopt, empty_like
from expertd._core._staging import Stager
from expertd._core._types import CallOptions, Error
from expertd._torch._tracing import register, tracing

_LARGEST_COUNT = 8192


def choose(name: str, choices: Mapping[Any, Any], value: object) -> Any:
    if value not in choices:
        known = ", ".join(map(repr, choices))
        raise Error("INVALID_ARGUMENT", f"{name} is {value!r}, but must be one of {known}")
    return choices[value]


def expect(name: str, value: object, wanted: object) -> None:
    if value != wanted:
        raise Error("INVALID_ARGUMENT", f"{name} is {value}, but must be {wanted}")


def within(name: str, value: int, least: int, most: int) -> int:
    if not least <= value <= most:
        raise Error("INVALID_ARGUMENT", f"{name} is {value}, but must be from {least} to {most}")
    return operator.index(value)  # NumPy's integers would overflow in a product.


def count(value: int) -> int:
    """An argument that sizes an output; 0 if the daemon is bound to refuse it."""
    return value if 0 <= value <= _LARGEST_COUNT else 0


def pair(out: tuple[Array, Array]) -> tuple[Array, Array]:
    # A tensor of two rows would unpack too.
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError("expected a tuple of topk_weights, topk_ids")
    return out[0], out[1]


def new_routing(name: str, like: Array, k: int) -> tuple[Array, Array]:
    like = adopt(name, like)
    shape = (*like.shape[:1], count(k))
    return empty_like(like, shape, "float32"), empty_like(like, shape, "int32")


class Caller:
    def __init__(self, session: _native.Session) -> None:
        self._session = session
        self._stager = Stager(session)
        self._key = register(self)

    def _run(
        self,
        name: str,
        inputs: tuple[Array, ...],
        outputs: tuple[Array, ...],
        options: CallOptions,
        *scalars: float | str | None,
        keep: bool = False,
    ) -> None:
        """With `keep`, what the op does not write of its outputs survives their staging."""
        if tracing():
            from expertd._torch._op import trace

            trace(self, name, inputs, outputs, options, scalars, keep)
            return
        op: _native.Op = getattr(self._session, name)
        if unstaged := op(inputs, outputs, options, *scalars):
            self._stager.run(op, unstaged, inputs, outputs, options, scalars, keep=keep)
