"""Keeps a daemon running for as long as the engines do, and stops both."""

import contextlib
import logging
import os
import select
import signal
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from expertd._core._types import Error
from expertd.serve._children import Child, Daemon, Guarded, mps_server

_logger = logging.getLogger(__package__)

# A daemon that ends so many times in a row, without serving for long, is not started again.
_MOST_ENDS = 5
_LONG_SECONDS = 600
_RETRY_SECONDS = 2.0  # After a start that failed, as when the last daemon's memory is not yet free.


@dataclass(frozen=True)
class Plan:
    daemon_flags: Sequence[str]
    engines: Sequence[str]
    """A command. It starts at once, and gets a line of input when the daemon is ready."""
    grace: float
    """The seconds that it has to stop."""
    mps: bool = False


@contextlib.contextmanager
def _stop_requests() -> Iterator[socket.socket]:
    """A socket that becomes readable at the first signal to stop. A second ends this process."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        numbers.append(signal.SIGHUP)
    reader, writer = socket.socketpair()

    def request(*_: object) -> None:
        restore()
        writer.send(b"\0")

    def restore() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    with reader, writer:
        for number in numbers:
            signal.signal(number, request)
        try:
            yield reader
        finally:
            restore()


class _Supervisor:
    def __init__(self, plan: Plan, address: str, variables: dict[str, str]) -> None:
        self._plan, self._address, self._variables = plan, address, variables
        self._ends = 0

    def run(self, stop: socket.socket) -> None:
        own = {
            "EXPERTD_ADDRESS": self._address,
            "PYTHONSAFEPATH": "1",  # The working directory has no say in what is imported.
        }
        with contextlib.ExitStack() as stack:
            self._start_daemon()
            stack.callback(lambda: self._daemon.stop())  # After the engines, which may still call.
            engines = Guarded(self._plan.engines, self._variables | own, grace=self._plan.grace)
            stack.callback(engines.stop)
            while True:
                watched: list[socket.socket | Child] = [stop, engines, self._daemon]
                events, _, _ = select.select(watched, [], [])
                if stop in events:
                    _logger.info("stopping")
                    return
                if engines in events:
                    raise Error("UNAVAILABLE", f"vLLM {engines.stop()}")
                if self._ready_since is None:
                    self._finish_start(engines)
                else:
                    if time.monotonic() - self._ready_since > _LONG_SECONDS:
                        self._ends = 0
                    self._restart(f"the daemon {self._daemon.stop()}")

    def _start_daemon(self) -> None:
        flags = [f"--listen={self._address}", *self._plan.daemon_flags]
        self._daemon = Daemon(flags, self._variables)
        self._ready_since: float | None = None

    def _finish_start(self, engines: Guarded) -> None:
        first = self._ends == 0
        try:
            self._daemon.wait_until_ready()
        except Error as error:
            if first:
                raise
            self._restart(error.message, _RETRY_SECONDS)
            return
        self._ready_since = time.monotonic()
        pid = self._daemon.process.pid
        _logger.info("the daemon, process %d, is ready at %s", pid, self._address)
        if first:
            engines.write_line("ready")

    def _restart(self, cause: str, delay: float = 0) -> None:
        self._ends += 1
        if self._ends == _MOST_ENDS:
            raise Error("UNAVAILABLE", f"{cause}; it has ended {_MOST_ENDS} times in a row")
        _logger.warning("%s; starting it again", cause)
        time.sleep(delay)
        self._start_daemon()


def supervise(plan: Plan) -> None:
    """Returns after a signal to stop, and raises after a failure. Every child has then ended."""
    # A socket's path must be short, and $TMPDIR may not be.
    base = None if len(os.fsencode(tempfile.gettempdir())) < 50 else "/tmp"
    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(_stop_requests())
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="expertd-", dir=base))
        variables = stack.enter_context(mps_server(Path(folder, "mps"))) if plan.mps else {}
        _Supervisor(plan, f"unix:{folder}/expertd.sock", variables).run(stop)
