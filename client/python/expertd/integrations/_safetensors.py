"""Which tensors a safetensors file has, found without torch."""

import json
import re
from pathlib import Path
from typing import Any

from expertd._core._types import Error

_MAX_HEADER_BYTES = 100_000_000  # The format's limit.
_ROUTED_EXPERTS = re.compile(
    r"""
    ^(?!talker\.)  # An omni model's second language model is the frontend's.
    (.*\.)?(layers|blocks|mtp|mtp_layers)\.\d+\.((transformer_layer|mtp_block)\.)?
    (
        (?!self_attention\.)(\w+\.)?experts\.(?!e_score_correction_bias)
        | (block_sparse_moe|mlp)\.(input|output)_linear\.  # These two are stacked experts.
        | moe\.(gate|up|down)_proj\.
    )
    """,
    re.VERBOSE,
)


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
