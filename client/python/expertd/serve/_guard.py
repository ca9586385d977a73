"""_guard.py GRACE COMMAND...: runs a command until it ends, or until standard input hangs up.

Then it ends the command's whole process group, and exits as the command did. It is a process apart
so that this works when the command is stuck or was killed, and when whoever started it is gone.
It reads no input, which is the command's, and imports only the standard library.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.1


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _group_has_ended(leader: subprocess.Popen[bytes]) -> bool:
    if leader.poll() is None:
        return False
    try:
        while os.waitpid(-leader.pid, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


def _end_group(leader: subprocess.Popen[bytes], grace: float) -> None:
    """The leader first gets the time to stop the others in its own order."""
    leader.terminate()
    ended = _within(grace, lambda: leader.poll() is not None)
    for number in (signal.SIGTERM, signal.SIGKILL) if ended else (signal.SIGKILL,):
        if _group_has_ended(leader):
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader.pid, number)
        _within(max(grace, 1), lambda: _group_has_ended(leader))


def main(grace: float, command: list[str]) -> int:
    # Orphans become this process's children, so that it can wait for them.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # A service manager signals every process. This one must outlast the others.
    signal.signal(signal.SIGTERM, lambda *_: None)
    leader = subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    hang_up = select.poll()
    hang_up.register(0, select.POLLRDHUP)
    while leader.poll() is None and not hang_up.poll(1000 * _POLL_SECONDS):
        pass
    _end_group(leader, grace)
    status = leader.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
