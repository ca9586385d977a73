"""Which of a checkpoint's shards a frontend can do without."""

import json
from pathlib import Path
from typing import Any

from expertd.integrations._safetensors import is_of_routed_experts


def index_without_experts(index_file: Path, folder: Path) -> dict[str, Any] | None:
    """The index, less the shards that hold only routed experts and are not in `folder`.

    None if there is no such shard. Shards that are there stay, for the fingerprint.
    """
    try:
        index = json.loads(index_file.read_bytes())
        shard_of = index["weight_map"]
        own = {shard for tensor, shard in shard_of.items() if not is_of_routed_experts(tensor)}
        spared = {shard for shard in set(shard_of.values()) - own if not (folder / shard).exists()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # The frontend reports a bad index in its own way.
    kept = {tensor: shard for tensor, shard in shard_of.items() if shard not in spared}
    return index | {"weight_map": kept} if spared else None
