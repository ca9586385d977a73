"""A daemon under the limits of a container, or of an older kernel."""

import os
import re
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from daemons import eventually

from expertd import _programs

EXPERTD = _programs.path("expertd").resolve()


def limited_kernel(**switches: object) -> list[str]:
    """A command's prefix. tests/faults/limited_kernel.cc lists the switches."""
    library = EXPERTD.parents[1] / "lib/expertd-test/libexpertd_limited_kernel.so"
    assert library.exists()
    variables = [f"EXPERTD_TEST_{name.upper()}={value}" for name, value in switches.items()]
    return ["env", f"LD_PRELOAD={library}", *variables]


@dataclass
class Confined:
    process: subprocess.Popen[bytes]
    log: Path

    def _logged(self, pattern: str) -> str:
        found = re.search(pattern, self.log.read_text())
        return found[1] if found else ""

    @property
    def addresses(self) -> list[str]:
        """Unix and then TCP; none unless it has begun to serve."""
        return self._logged(r"serving on (.+)\n").replace(",", " ").split()

    @property
    def health_address(self) -> str:
        return "127.0.0.1:" + self._logged(r"health on port (\d+)")


@contextmanager
def confined(folder: Path, prefix: Sequence[str], *flags: str) -> Iterator[Confined]:
    """Runs it behind `prefix`, and yields once it serves or has exited."""
    command = [*prefix, str(EXPERTD), "--devices=cpu", f"--listen=unix:{folder}/s,127.0.0.1:0"]
    command += ["--monitor_host=127.0.0.1", "--health_port=0", *flags]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stderr=log, start_new_session=True) as process,
    ):
        try:
            daemon = Confined(process, folder / "log")
            eventually(lambda: daemon.addresses or process.poll() is not None)
            yield daemon
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
