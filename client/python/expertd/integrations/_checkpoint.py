"""Finds a frontend's checkpoint among the daemon's models."""

from __future__ import annotations

import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from expertd import _programs
from expertd._client import Client
from expertd._core._types import Error, LayerRef, Model
from expertd._hub import MODELOPT_FILE
from expertd.integrations._remote import Remote
from expertd.integrations._safetensors import is_of_routed_experts, tensors_in

_VIEW_INDEX = "frontend.safetensors.index.json"
_logger = logging.getLogger("expertd")
_Tensor = TypeVar("_Tensor")


def _quantisation_of(config: dict[str, Any]) -> dict[str, Any] | None:
    nested = config.get("text_config") or {}
    return config.get("quantization_config") or nested.get("quantization_config") or None


def quantisation(folder: Path) -> dict[str, Any] | None:
    """The checkpoint's own quantization_config, or else what ModelOpt has saved beside it."""
    stored = _quantisation_of(json.loads((folder / "config.json").read_bytes()))
    if stored is None and (beside := folder / MODELOPT_FILE).exists():
        stored = json.loads(beside.read_bytes())
    return stored


def _stamp(file: Path) -> tuple[int, ...] | None:
    """Differs once the file has been written, replaced or removed."""
    try:
        with file.open("rb") as opened:  # NFS asks its server for the times at an open.
            info = os.fstat(opened.fileno())
    except FileNotFoundError:
        return None
    return info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


class Checkpoint:
    """The files that a frontend is about to load.

    Frontends pick a folder's files by rules of their own, so each is asked for its list. `files` is
    in the order of loading, in which a later copy of a tensor replaces an earlier one. With `mtp`,
    the model is the checkpoint's layers of multi-token prediction.
    """

    def __init__(self, folder: Path, files: Iterable[str], *, mtp: bool = False) -> None:
        self.folder = folder
        self._mtp = mtp
        self._names = [os.path.relpath(file, folder) for file in files]
        for name in self._names:
            if os.pardir in Path(name).parts:
                raise Error("INVALID_ARGUMENT", f"the weights file {name} is outside {folder}")
            if not name.endswith(".safetensors"):
                raise Error(
                    "UNIMPLEMENTED",
                    f"this frontend would load {folder / name}, but the daemon reads only "
                    "safetensors files",
                )
        self._stamps = {name: _stamp(folder / name) for name in ["config.json", *self._names]}
        self.weight_map = {
            tensor: name for name in self._names for tensor in tensors_in(folder / name)
        }

    def check_unchanged(self) -> None:
        """Once the frontend has read its part, which could else be of another model."""
        for name, stamp in self._stamps.items():
            if _stamp(self.folder / name) != stamp:
                raise Error("ABORTED", f"{self.folder / name} was changed while it was read")

    def without_experts(
        self, weights: Iterable[tuple[str, _Tensor]]
    ) -> Iterator[tuple[str, _Tensor]]:
        """The tensors are views of mapped files: one that is dropped was never read."""
        yield from ((name, tensor) for name, tensor in weights if not is_of_routed_experts(name))
        self.check_unchanged()

    def bind(self, client: Client, config: str) -> dict[int, Remote]:
        """The layers of the model that `find` gives, by number."""
        model = self.find(client, config)
        # By fingerprint, as the name may have stood for other weights, or come to.
        return {
            layer.layer: Remote(
                client, LayerRef(layer.layer, model.fingerprint), layer.experts, layer.routing
            )
            for layer in model.layers
        }

    def find(self, client: Client, config: str, logger: logging.Logger | None = _logger) -> Model:
        """The daemon's model that was loaded from this checkpoint. Raises if it has none.

        `config` is the JSON of the settings that the frontend runs with. So an override that the
        daemon would not follow, such as another activation, makes it another checkpoint.
        If the files lack some routed experts, all else is compared, and `logger` gets a warning.
        """
        folder = self.folder
        kind, fingerprint = self._fingerprint(_with_stored_quantisation(folder, config))
        daemon = f"the daemon at {client.address}"
        models = client.models()
        if not models:
            raise Error("NOT_FOUND", f"{daemon} has no model; start it with --model={folder}")
        found = [model for model in models if getattr(model, kind) == fingerprint]
        if not found:
            served = ", ".join(f"{model.name} ({getattr(model, kind)[:12]})" for model in models)
            others = f" and {len(self._names) - 1} more" if len(self._names) > 1 else ""
            raise Error(
                "FAILED_PRECONDITION",
                f"{daemon} serves {served}, not {folder} ({fingerprint[:12]}): the weights differ, "
                "or a setting of the MoE layers differs or was overridden. This frontend loads "
                f"{self._names[0]}{others}",
            )
        if len(found) > 1:
            raise Error(
                "FAILED_PRECONDITION",
                f"{daemon} serves {' and '.join(model.name for model in found)}, which differ only "
                f"in the routed experts that {folder} lacks; give this frontend all the files, or "
                "a daemon with one of these models",
            )
        if kind == "router_fingerprint" and logger is not None:
            logger.warning(
                "The routed experts are unchecked, as %s lacks some or all of them. Its settings, "
                "routers and shared experts are those of the daemon's model %s",
                folder,
                found[0].name,
            )
        return found[0]

    def _fingerprint(self, settings: dict[str, Any]) -> tuple[str, str]:
        """The name of the fullest kind of fingerprint that these files have, and its value.

        The daemon's program computes it, from a folder of links to these files and no others.
        """
        settings = settings | {"transformers_weights": _VIEW_INDEX}
        with tempfile.TemporaryDirectory(prefix="expertd-") as view:
            for name in set(self._names):
                link = Path(view, name)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.folder.absolute() / name)
            Path(view, _VIEW_INDEX).write_text(json.dumps({"weight_map": self.weight_map}))
            Path(view, "config.json").write_text(json.dumps(settings))
            try:
                return _fingerprint_of(Path(view), mtp=self._mtp)
            except Error as error:
                cause = error.message.replace(view, str(self.folder))
                raise Error(error.code, f"expertd cannot serve {self.folder}: {cause}") from None
            finally:
                self.check_unchanged()  # A change would also explain a failure.


def _fingerprint_of(folder: Path, *, mtp: bool) -> tuple[str, str]:
    try:
        return "fingerprint", _programs.describe(folder, mtp=mtp)["fingerprint"]
    except _programs.Refusal as error:
        if error.missing_tensor is None or not is_of_routed_experts(error.missing_tensor):
            raise
    kind = "router_fingerprint"
    return kind, _programs.describe(folder, "--routers_only", mtp=mtp)[kind]


def _with_stored_quantisation(folder: Path, config: str) -> dict[str, Any]:
    """Frontends rename methods and fill in defaults, but the daemon follows the checkpoint."""
    settings: dict[str, Any] = json.loads(config)
    stored = quantisation(folder)
    if (stored is None) != (_quantisation_of(settings) is None):
        change = "added to" if stored is None else "removed from"
        raise Error("UNIMPLEMENTED", f"a quantization_config was {change} the settings of {folder}")
    return settings | {"quantization_config": stored}
