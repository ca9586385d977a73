"""The package's programs."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from expertd import _native
from expertd._core._types import Error


class Refusal(Error):
    """Why `expertd --describe` has failed."""

    missing_tensor: str | None = None  # Its name, if that is the cause.


def path(name: str) -> Path:
    return Path(_native.__file__).parent / "bin" / name


def modules() -> str | Path:
    """The folder of the kernel modules that mapped launches use."""
    return os.environ.get("EXPERTD_MODULE_DIR") or Path(_native.__file__).parent / "lib/expertd"


def describe(folder: Path, *flags: str, mtp: bool = False) -> dict[str, Any]:
    """What `expertd --describe` prints. If it refuses, the error's message is the cause alone."""
    source = f"--mtp_model={folder}" if mtp else f"--model={folder}"
    command = [str(path("expertd")), source, "--describe", "--log_format=json", *flags]
    result = subprocess.run(command, capture_output=True, errors="replace")
    if result.returncode == 0:
        return dict(json.loads(result.stdout))
    try:
        failure = json.loads(result.stderr.splitlines()[-1])
    except (IndexError, ValueError):
        ending = f"expertd --describe ended with status {result.returncode}. {result.stderr}"
        failure = {"message": ending}
    error = Refusal("INVALID_ARGUMENT", failure["message"])
    error.missing_tensor = failure.get("missing_tensor")
    raise error
