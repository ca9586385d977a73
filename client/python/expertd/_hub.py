"""Downloads checkpoints from the Hugging Face Hub into its cache."""

import glob
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from expertd import _programs
from expertd._core._types import Error

MODELOPT_FILE = "hf_quant_config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_WORD = r"\w([\w.-]{0,94}\w)?"
_NAME = re.compile(rf"(?!.*(--|\.\.)){_WORD}(/{_WORD})?", re.ASCII)
_QUANTISED_EXPERT = re.compile(r"\.experts\..*(scale|qweight|absmax|SCB)")


def is_name(text: str) -> bool:
    """Whether it has the form ORG/NAME, or NAME, as the Hub's oldest models have."""
    return _NAME.fullmatch(text) is not None


def fetch(name: str, files: Iterable[str], **options: Any) -> Path:
    """Gets those of the files that the repository has, with a progress bar. Returns their folder.

    `options` are those of `snapshot_download`, such as `revision`.
    """
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(file) for file in files]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **options))
    except Exception as error:  # The library's errors have no common base.
        raise Error(
            "NOT_FOUND", f"{name!r} is no folder, and could not be had from the Hub: {error}"
        ) from error


def _absent_weights(folder: Path) -> list[str]:
    """The next files to fetch, of those that the daemon reads. An index comes before its shards."""
    try:
        named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
        choices = [named] if named else [SINGLE_FILE, INDEX_FILE]
        chosen = next((file for file in choices if (folder / file).exists()), None)
        if chosen is None:
            return choices
        if not chosen.endswith(".json"):
            return []
        shards = set(json.loads((folder / chosen).read_bytes())["weight_map"].values())
        return sorted(shard for shard in shards if not (folder / shard).exists())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []  # The daemon will say what is wrong with these files.


def is_cached(name: str) -> bool:
    """Whether the cache has all that the daemon reads of the main revision. Uses no network."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    return isinstance(config, str) and not _absent_weights(Path(config).parent)


def _names_quantised_experts(index_file: Path) -> bool:
    try:
        return any(map(_QUANTISED_EXPERT.search, json.loads(index_file.read_bytes())["weight_map"]))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _check_settings(name: str, folder: Path) -> None:
    """Raises if the settings and the index already show that the daemon will refuse the model."""
    try:
        _programs.describe(folder)
    except Error as error:
        if not error.message.startswith((str(folder / "config.json"), str(folder / MODELOPT_FILE))):
            return  # It is about the weights that are still to come.
        cause, of_quantisation, _ = error.message.partition(". Without that setting: ")
        # Modules that the daemon does not read may have any quantisation.
        if not of_quantisation or _names_quantised_experts(folder / INDEX_FILE):
            raise Error(error.code, f"{name} cannot be served: {cause}") from None


def download(name: str, **options: Any) -> Path:
    """Gets the files that the daemon reads, and no other copy of the weights."""
    folder = fetch(name, ["config.json", MODELOPT_FILE], **options)
    if not (folder / "config.json").exists():
        raise Error("NOT_FOUND", f"{name} has no config.json, as a safetensors checkpoint would")
    for _ in range(2):  # The file or the index, and then the shards.
        if files := _absent_weights(folder):
            _check_settings(name, folder)
            fetch(name, files, **options | {"revision": folder.name})
    return folder
