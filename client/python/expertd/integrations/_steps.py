"""A frontend's step, within which calls need not wait, since a check follows them.

A step is known by the frame that runs it, since no hook of torch's sees a KeyboardInterrupt.
"""

import sys
import threading
from types import FrameType


class _State(threading.local):
    frame: FrameType | None = None


_state = _State()


def within() -> bool:
    """Whether the caller is part of a step."""
    step = _state.frame
    frame = step and sys._getframe()
    while frame is not None and frame is not step:
        frame = frame.f_back
    return frame is not None


def begin(frame: FrameType) -> None:
    """Whoever calls this checks the client before the step's tokens leave."""
    _state.frame = frame


def end() -> None:
    _state.frame = None
