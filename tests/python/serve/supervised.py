"""A supervisor under test, with its output and every process that it has started."""

import contextlib
import os
import re
import subprocess
import time
import uuid

import psutil


class Supervised:
    """Its descendants are known by a variable, as they may leave its session or outlive it."""

    def __init__(self, command, variables, log, patience=60):
        self._mark, self._log, self._patience = uuid.uuid4().hex, log, patience
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command,
                # With it, vLLM's new titles for its processes leave their environments readable.
                env=variables | {"SUPERVISED": self._mark, "SPT_NOENV": "1"},
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def family(self):
        processes = psutil.process_iter(["environ"])
        return [p for p in processes if (p.info["environ"] or {}).get("SUPERVISED") == self._mark]

    def until(self, condition):
        deadline = time.monotonic() + self._patience
        while not (result := condition()):
            assert time.monotonic() < deadline, self.output
            time.sleep(0.02)
        return result

    def expect(self, pattern, count=1):
        """Waits for so many matches in the output, and returns the last."""

        def matches():
            ended = self.process.poll() is not None
            found = re.findall(pattern, self.output)
            assert len(found) >= count or not ended, self.output
            return found[count - 1 :]

        return self.until(matches)[0]

    def daemon(self, count=1):
        """The process id of the count-th daemon, once it is ready."""
        return int(self.expect(r"the daemon, process (\d+), is ready", count))

    def signal_group(self, number):
        """As a terminal does."""
        os.killpg(self.process.pid, number)

    def wait(self):
        """Returns the exit status. Nothing may be left running by then."""
        status = self.process.wait(self._patience)
        assert not self.family(), self.output
        return status
