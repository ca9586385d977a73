"""The package's programs, and the commands that pip installs for them."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from expertd import _native


def path(name: str) -> Path:
    return Path(_native.__file__).parent / "bin" / name


def modules() -> str | Path:
    """The folder of the kernel modules that mapped launches use."""
    return os.environ.get("EXPERTD_MODULE_DIR") or Path(_native.__file__).parent / "lib/expertd"


def _become(name: str) -> NoReturn:
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(path(name), [name, *sys.argv[1:]])


def expertd() -> NoReturn:
    _become("expertd")


def expertctl() -> NoReturn:
    _become("expertctl")
