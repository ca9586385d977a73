"""Keeps a serving engine from fetching or opening the shards that hold only routed experts."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from expertd import _hub
from expertd._core._types import Error
from expertd.integrations._shards import index_without_experts


def _folder_with_index(model: str, hub_options: dict[str, Any]) -> Path | None:
    if os.path.isdir(model):
        return Path(model)
    try:
        return _hub.fetch(model, [_hub.INDEX_FILE], **hub_options)
    except Error:
        return None  # The engine tries again, and reports it.


def prepare_without_experts(
    prepare: Callable[[str], tuple[Any, ...]], model: str, **hub_options: Any
) -> tuple[Any, ...]:
    """`prepare` is the engine's choice of a model's files: their folder, them, and more."""
    folder = _folder_with_index(model, hub_options)
    index = None if folder is None else index_without_experts(folder / _hub.INDEX_FILE, folder)
    if folder is None or index is None:
        return prepare(model)
    shards = set(index["weight_map"].values())
    if absent := sorted(shard for shard in shards if not (folder / shard).exists()):
        if os.path.isdir(model):
            raise Error("NOT_FOUND", f"{folder / absent[0]} is missing, and has more than experts")
        _hub.fetch(model, absent, **hub_options | {"revision": folder.name})
    # Engines insist on every shard of an index, so they choose among links beside a shorter one.
    with tempfile.TemporaryDirectory(prefix="expertd-") as view:
        for entry in folder.iterdir():
            if entry.name != _hub.INDEX_FILE:
                Path(view, entry.name).symlink_to(entry.absolute())
        Path(view, _hub.INDEX_FILE).write_text(json.dumps(index))
        _, files, *rest = prepare(view)
    return str(folder), [str(folder / os.path.relpath(file, view)) for file in files], *rest
