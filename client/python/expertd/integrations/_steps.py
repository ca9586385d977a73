"""A frontend's step, within which calls need not wait, since a check follows them.

A step is known by the frame that runs it, since no hook of torch's sees a KeyboardInterrupt.
"""

import sys
import threading
from types import FrameType

import torch

from expertd import _native


class Step:
    passed = False
    """Whether its check has found that none of its calls failed."""


class _State(threading.local):
    frame: FrameType | None = None
    unchecked: Step | None = None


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
    _state.frame, _state.unchecked = frame, Step()


def current() -> Step | None:
    return _state.unchecked if within() else None


def take_unchecked() -> Step | None:
    """This thread's latest step, once, for whoever checks it."""
    step, _state.unchecked = _state.unchecked, None
    return step


def end() -> None:
    _state.frame = None


def wait_for(result: torch.Tensor, *, interruptibly: bool) -> bool:
    """Waits for the stream that makes `result`, so that a check can follow.

    Returns False at once during a capture: whoever captures checks after each replay.
    """
    if not result.is_cuda:
        return True
    with torch.cuda.device(result.device):
        if torch.cuda.is_current_stream_capturing():
            return False
        stream = torch.cuda.current_stream()
        if interruptibly:
            # The stream may be waiting for the daemon, and torch's own wait ignores Ctrl-C.
            _native.synchronize(result.get_device(), stream.cuda_stream)
        else:
            stream.synchronize()
    return True
