"""Which tensors a safetensors file has, found without torch."""

import json
import re
from pathlib import Path
from typing import Any

from expertd._core._types import Error

_MAX_HEADER_BYTES = 100_000_000  # The format's limit.
# Granite calls its stacked experts input_linear and output_linear.
_ROUTED_EXPERTS = re.compile(r"layers\.\d+\.(\w+\.)?(experts|input_linear|output_linear)\.")


def tensors_in(file: Path) -> dict[str, Any]:
    """The header's entries by tensor name, in the file's order."""
    try:
        with file.open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(min(length, _MAX_HEADER_BYTES)))
    except (OSError, ValueError) as error:
        raise Error("INVALID_ARGUMENT", f"{file} has no safetensors header: {error}") from None
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def is_of_routed_experts(name: str) -> bool:
    """Whether the tensor is one that a frontend leaves to the daemon."""
    return _ROUTED_EXPERTS.search(name) is not None
