"""Child processes that end with this one, however it ends.

Each has a socket as its standard input, and stops at that socket's end of file. The kernel closes
the other end when this process dies, so a crash stops them by the same path as a request does.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from expertd import _programs
from expertd._core._types import Error

MPS_CONTROL = "nvidia-cuda-mps-control"

# MPS's control program detaches itself, so a shell stays behind to make it quit. A signal only
# cuts `read` short. The server quits once its clients have ended.
_MPS_SCRIPT = f"""
trap : HUP INT PIPE TERM
{MPS_CONTROL} -d </dev/null || exit
echo ready >&0
read -r line
echo quit | {MPS_CONTROL}
"""


class Child:
    """It has a session of its own, so that Ctrl-C reaches only this process."""

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], log: IO[bytes] | None = None
    ) -> None:
        self._socket, theirs = socket.socketpair()
        self._lines = self._socket.makefile(errors="replace")
        with theirs:
            self.process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env=os.environ | dict(variables),
                start_new_session=True,
            )

    def fileno(self) -> int:
        """Readable once the child has written a line, or has ended."""
        return self._socket.fileno()

    def read_line(self) -> str:
        """Empty if the child has ended."""
        try:
            return self._lines.readline().rstrip("\n")
        except ConnectionResetError:
            return ""

    def write_line(self, line: str) -> None:
        with contextlib.suppress(ConnectionError):  # `read_line` tells that it has ended.
            self._socket.sendall(f"{line}\n".encode())

    def ask_to_stop(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def stop(self) -> str:
        """Waits for the child's end, and says what it was. Each kind bounds its own stop."""
        self.ask_to_stop()
        self.process.send_signal(signal.SIGCONT)
        status = self.process.wait()
        self._lines.close()
        self._socket.close()
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"


class Daemon(Child):
    def __init__(
        self, flags: Sequence[str], variables: Mapping[str, str], log: IO[bytes] | None = None
    ) -> None:
        super().__init__([str(_programs.path("expertd")), "--parent_fd=0", *flags], variables, log)

    def wait_until_ready(self) -> None:
        word, _, rest = self.read_line().partition(" ")
        if word != "ready":
            end = self.stop()
            raise Error("UNAVAILABLE", f"the daemon did not start: {rest or f'it {end}'}")


class Guarded(Child):
    """Any program, with all that it starts. SIGKILL follows SIGTERM after `grace` seconds."""

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        log: IO[bytes] | None = None,
        *,
        grace: float,
    ) -> None:
        guard = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_guard.py"))]
        super().__init__([*guard, str(grace), *command], variables, log)


@contextlib.contextmanager
def mps_server(folder: Path) -> Iterator[dict[str, str]]:
    """Runs a private MPS server, and gives the variables that put a process under it."""
    folder.mkdir(mode=0o700)
    variables = {"CUDA_MPS_PIPE_DIRECTORY": str(folder), "CUDA_MPS_LOG_DIRECTORY": str(folder)}
    # A server that saw only some GPUs would renumber them for its clients.
    keeper = Child(["env", "-u", "CUDA_VISIBLE_DEVICES", "sh", "-c", _MPS_SCRIPT], variables)
    try:
        if keeper.read_line() != "ready":
            raise Error("UNAVAILABLE", f"MPS did not start: {MPS_CONTROL} {keeper.stop()}")
        yield variables
    finally:
        keeper.stop()
