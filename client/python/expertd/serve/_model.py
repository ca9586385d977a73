"""Finds or downloads a checkpoint, and tells its sizes."""

import os
from pathlib import Path
from typing import Any

from expertd import _hub, _programs
from expertd._core._types import Error


def find(model: str, revision: str | None, cache: str | None, token: str | None) -> Path:
    """As in vLLM, a folder of that name comes before the Hub, and the Hub before its cache."""
    folder = Path(os.path.expanduser(model))
    if model and os.path.isdir(folder):
        return folder.absolute()
    if not _hub.is_name(model):
        raise Error("NOT_FOUND", f"{model!r} is neither a folder nor a Hub name such as ORG/NAME")
    return _hub.download(model, revision=revision, cache_dir=cache, token=token)


def describe(folder: Path, quantize: str) -> dict[str, Any]:
    """What the daemon would hold. Raises for a checkpoint that it cannot serve."""
    try:
        return _programs.describe(folder, f"--quantize={quantize}")
    except Error as error:
        raise Error(error.code, f"{folder} cannot be served: {error.message}") from None
