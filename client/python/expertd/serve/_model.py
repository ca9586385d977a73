"""Finds or downloads a checkpoint, and tells its sizes."""

import os
from pathlib import Path
from typing import Any

from expertd import _hub, _programs
from expertd._core._types import Error
from expertd.integrations._safetensors import is_of_routed_experts, tensors_in

_MISTRAL_FILES = "consolidated*"  # A second copy of the weights, which the daemon does not read.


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


def dense_bytes(folder: Path) -> int:
    """About what each engine holds itself: every tensor but the routed experts, as stored."""
    sizes = {}
    for path in set(folder.glob("*.safetensors")) - set(folder.glob(_MISTRAL_FILES)):
        try:
            tensors = tensors_in(path)
        except Error:
            continue  # `describe` has checked the checkpoint's own files.
        for name, tensor in tensors.items():
            if not is_of_routed_experts(name):
                begin, end = tensor["data_offsets"]
                sizes[name] = end - begin
    return sum(sizes.values())
