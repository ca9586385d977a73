"""Keeps transformers from fetching or opening the shards that hold only routed experts."""

from __future__ import annotations

import contextlib
import contextvars
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import modeling_utils

from expertd.integrations._shards import index_without_experts
from expertd.integrations.transformers._bypass import wrap

# Of the checkpoint that this thread is loading for expertd. Other loads are left alone.
_folder: contextvars.ContextVar[Path | None] = contextvars.ContextVar("folder", default=None)


def _shard_files(stock: Any, model: Any, index_file: str, *args: Any, **kwargs: Any) -> Any:
    folder = _folder.get()
    index = None if folder is None else index_without_experts(Path(index_file), folder)
    if index is None:
        return stock(model, index_file, *args, **kwargs)
    with tempfile.NamedTemporaryFile("w", prefix="expertd-", suffix=".json") as shorter:
        json.dump(index, shorter)
        shorter.flush()
        return stock(model, shorter.name, *args, **kwargs)


def install() -> None:
    wrap(modeling_utils, "get_checkpoint_shard_files", _shard_files)


@contextlib.contextmanager
def sparing_experts(folder: Path) -> Iterator[None]:
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)
