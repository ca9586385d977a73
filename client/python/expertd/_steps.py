"""A frontend's step, within which calls need not wait, since a check follows them."""

import contextlib
import threading
from collections.abc import Iterator


class _State(threading.local):
    within = False


_state = _State()


def within() -> bool:
    """Whether this thread has begun a step."""
    return _state.within


def begin() -> None:
    _state.within = True


def end() -> None:
    _state.within = False


@contextlib.contextmanager
def step() -> Iterator[None]:
    """The caller checks its client before the step's tokens leave."""
    begin()
    try:
        yield
    finally:
        end()
