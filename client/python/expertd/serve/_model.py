"""Finds or downloads a checkpoint, and tells its sizes."""

import json
import os
import re
import subprocess
from pathlib import Path

from expertd import _programs
from expertd._core._types import Error
from expertd.integrations._safetensors import is_of_routed_experts, tensors_in

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MISTRAL_FILES = "consolidated*"  # A second copy of the weights, which the daemon does not read.


def find(model: str, revision: str | None, cache: str | None, token: str | None) -> Path:
    """As in vLLM, a folder of that name comes before the Hub."""
    folder = Path(os.path.expanduser(model))
    if model and os.path.isdir(folder):
        return folder.absolute()
    if not _HUB_NAME.fullmatch(model):
        raise Error("NOT_FOUND", f"{model!r} is neither a folder nor a Hub name such as ORG/NAME")
    from huggingface_hub import snapshot_download

    try:
        snapshot = snapshot_download(
            model,
            revision=revision,
            cache_dir=cache,
            token=token,
            allow_patterns=["*.json", "*.safetensors"],
            ignore_patterns=["*/*", _MISTRAL_FILES],
        )
    except Exception as error:  # The library's errors have no common base.
        raise Error(
            "NOT_FOUND", f"{model!r} is no folder, and could not be had from the Hub: {error}"
        ) from error
    return Path(snapshot)


def expert_bytes(folder: Path) -> int:
    """What the daemon would hold. Raises for a checkpoint that it cannot serve."""
    command = [str(_programs.path("expertd")), f"--model={folder}", "--describe"]
    result = subprocess.run([*command, "--log_format=json"], capture_output=True, errors="replace")
    if result.returncode == 0:
        return int(json.loads(result.stdout)["bytes"])
    try:
        cause = json.loads(result.stderr.splitlines()[-1])["message"]
    except (IndexError, ValueError):
        cause = f"expertd --describe ended with status {result.returncode}. {result.stderr}"
    raise Error("INVALID_ARGUMENT", f"{folder} cannot be served: {cause}")


def dense_bytes(folder: Path) -> int:
    """About what each engine holds itself: every tensor but the routed experts, as stored."""
    sizes = {}
    for path in set(folder.glob("*.safetensors")) - set(folder.glob(_MISTRAL_FILES)):
        try:
            tensors = tensors_in(path)
        except Error:
            continue  # `expert_bytes` has checked the checkpoint's own files.
        for name, tensor in tensors.items():
            if not is_of_routed_experts(name):
                begin, end = tensor["data_offsets"]
                sizes[name] = end - begin
    return sum(sizes.values())
