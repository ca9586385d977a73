"""The commands that pip installs for the package's programs."""

import itertools
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from expertd import _hub, _programs
from expertd._core._types import Error


def _become(name: str) -> NoReturn:
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(_programs.path(name), [name, *sys.argv[1:]])


def _hub_models(arguments: Sequence[str]) -> list[str]:
    """The values of --model and --mtp_model that the daemon will look for in the Hub's cache."""
    models = []
    words = itertools.takewhile(lambda word: word != "--", arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag.startswith(("--help", "-help", "--version", "-version")):
            return []
        if flag.startswith("-") and flag.lstrip("-") in ("model", "mtp_model", "mtp-model"):
            models.append(value if equals else next(words, ""))
    return [m for m in models if "/" in m and _hub.is_name(m) and not os.path.exists(m)]


def expertd() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Else a download's threads would go on.
    try:
        for name in _hub_models(sys.argv[1:]):
            # A daemon that restarts must come back with the weights that its frontends know.
            if not _hub.is_cached(name):
                _hub.download(name)
    except Error as error:
        sys.exit(f"expertd: {error.message}")
    _become("expertd")


def expertctl() -> NoReturn:
    os.environ.setdefault("EXPERTCTL_PYTHON", sys.executable)  # For `doctor`.
    _become("expertctl")
