"""Loads an SGLang model whose routed experts are the daemon's.

The first MoE layer that a model builds finds the checkpoint among the daemon's models. The loader
then withholds the experts' tensors. Dense models and draft models load as they would without it.
"""

import functools
import logging
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from sglang.srt.model_loader.loader import DefaultModelLoader

from expertd._core._types import Error, Model
from expertd.integrations import _files
from expertd.integrations._checkpoint import Checkpoint
from expertd.integrations._daemon import DaemonLayer
from expertd.integrations.sglang import _check, _layers
from expertd.integrations.sglang._settings import check_settings

_logger = logging.getLogger("sglang.plugins.expertd")

# The fingerprint of the daemon's model, by the ModelConfig of a model that has its experts.
_taken: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
# A ModelConfig's settings as JSON, from before SGLang padded its sizes for the CPU.
_unpadded: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
# Whether files are being chosen for such a model.
_sparing: ContextVar[bool] = ContextVar("sparing", default=False)


def _without_expert_shards(choose: Callable[[], Any]) -> Any:
    token = _sparing.set(True)
    try:
        return choose()
    finally:
        _sparing.reset(token)


def _prepare_weights(
    stock: Callable[..., Any], loader: Any, model: str, revision: Any, *args: Any, **kwargs: Any
) -> Any:
    def prepare(path: str) -> Any:
        return stock(loader, path, revision, *args, **kwargs)

    if not _sparing.get():
        return prepare(model)
    model = loader._maybe_download_from_modelscope(model, revision)
    cache = loader.load_config.download_dir
    return _files.prepare_without_experts(prepare, model, revision=revision, cache_dir=cache)


def _settings(model_config: Any) -> str:
    return _unpadded.get(model_config) or model_config.hf_config.to_json_string(use_diff=False)


def _pad_for_cpu(stock: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    settings = _settings(model_config)
    padded = stock(model_config, *args, **kwargs)
    _unpadded[padded] = settings
    return padded


def _find(
    loader: Any, model_config: Any, logger: logging.Logger | None
) -> tuple[Checkpoint, Model]:
    folder, files, _ = _without_expert_shards(
        lambda: loader._prepare_weights(model_config.model_path, model_config.revision, False)
    )
    checkpoint = Checkpoint(Path(folder), sorted(files))
    return checkpoint, checkpoint.find(_check.daemon().client, _settings(model_config), logger)


def _initialize_model(
    stock: Callable[..., Any], model_config: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    if model_config.is_draft_model:
        return stock(model_config, load_config, *args, **kwargs)
    layers: dict[int, DaemonLayer] = {}

    @functools.cache
    def held() -> Model:
        check_settings(model_config, load_config)
        # Loading the weights compares again, and logs what is unchecked.
        return _find(DefaultModelLoader(load_config), model_config, logger=None)[1]

    def layer(number: int) -> DaemonLayer:
        info = next((info for info in held().layers if info.layer == number), None)
        if info is None or number in layers:
            raise Error("NOT_FOUND", f"the daemon has no experts for a MoE block of layer {number}")
        device = torch.empty(0).device  # SGLang builds the model with its device as the default.
        layers[number] = DaemonLayer(_check.daemon(), held().fingerprint, info, device)
        return layers[number]

    with _layers.built_from(layer):
        model = stock(model_config, load_config, *args, **kwargs)
    if not layers:
        _logger.info("%s has no MoE layer that expertd can take over", type(model).__name__)
        return model
    if missed := sorted({info.layer for info in held().layers} - set(layers)):
        raise Error(
            "UNIMPLEMENTED",
            f"{type(model).__name__}'s layer {missed[0]} is not one that expertd can take over",
        )
    _taken[model_config] = held().fingerprint
    _logger.info(
        "The experts of %d layers run in expertd: %d mapped, %d cached",
        len(layers),
        sum(layer.mapped for layer in layers.values()),
        sum(layer.cached for layer in layers.values()),
    )
    return model


def _get_weights_iterator(
    stock: Callable[..., Any], loader: Any, source: Any, **kwargs: Any
) -> Any:
    if source.model_config is None or source.model_config not in _taken:
        return stock(loader, source, **kwargs)
    # SGLang can reload a model from another checkpoint, which must have the same experts.
    checkpoint, found = _find(loader, source.model_config, _logger)
    if found.fingerprint != _taken[source.model_config]:
        raise Error(
            "FAILED_PRECONDITION",
            f"{checkpoint.folder} has the daemon's model {found.name}, but this engine was started "
            f"on another ({_taken[source.model_config][:12]})",
        )
    return checkpoint.without_experts(
        _without_expert_shards(lambda: stock(loader, source, **kwargs))
    )


_LOADER = "sglang.srt.model_loader.loader"
HOOKS: dict[str, Callable[..., Any]] = {
    "sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp": _pad_for_cpu,
    f"{_LOADER}._initialize_model": _initialize_model,
    f"{_LOADER}.DefaultModelLoader._prepare_weights": _prepare_weights,
    f"{_LOADER}.DefaultModelLoader._get_weights_iterator": _get_weights_iterator,
}
