"""Runs transformers models on experts that live in the daemon.

Importing this module also registers `experts_implementation="expertd"`.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any, NoReturn, get_args

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from expertd._client import Client, connect
from expertd._core._types import Error
from expertd._hub import MODELOPT_FILE
from expertd._ops._calls import choose
from expertd.integrations import _checkpoint
from expertd.integrations.transformers import _bypass as _transformers_bypass
from expertd.integrations.transformers import _files, _quantised
from expertd.integrations.transformers._blocks import ExpertdLayer, StandIn, replace_blocks
from expertd.integrations.transformers._check import add_checks
from expertd.integrations.transformers._indexers import serve_indexers
from expertd.integrations.transformers._interface import experts_forward, set_client
from expertd.integrations.transformers._selector import Mode

__all__ = ["from_pretrained", "set_client"]

ExpertsInterface.register("expertd", experts_forward)
FP8ExpertsInterface.register("expertd", experts_forward)
_transformers_bypass.install()
_files.install()
_quantised.install()

_HUB_KEYWORDS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED_KEYWORDS = {
    "adapter_kwargs": "the daemon would not apply an adapter",
    "disable_mmap": "it would read the experts",
    **dict.fromkeys(
        ("gguf_file", "key_mapping", "state_dict", "variant"),
        "the daemon reads the folder's default safetensors files, as they are",
    ),
    **dict.fromkeys(
        ("device_mesh", "distributed_config", "tp_plan", "tp_size"),
        "the daemon's layers are not sharded over ranks",
    ),
    **dict.fromkeys(
        ("experts_implementation", "kernel_config", "use_kernels"),
        "the daemon picks the experts' kernels",
    ),
}


def from_pretrained(
    path: str | os.PathLike[str],
    client: Client | None = None,
    *,
    model_class: type[PreTrainedModel] | None = None,
    whole_layers: bool = True,
    indexer: Mode = "auto",
    **kwargs: Any,
) -> Any:
    """Loads a folder or a Hub model, except for its experts, which the daemon must be serving.

    `client` defaults to `expertd.connect()`, and `model_class` to the class that config.json names.
    With `whole_layers=False`, routers and shared experts stay in this process, as
    `output_router_logits` needs.

    A sparse-attention indexer runs in the daemon with `indexer="exact"`, or on quantised keys with
    "fp8" or "mxfp4". "auto" is "exact" where that pays, and "off" leaves it to transformers.
    Other keywords go to the class's own `from_pretrained`.
    """
    choose("indexer", dict.fromkeys(get_args(Mode)), indexer)
    if kwargs.get("experts_implementation") == "expertd":
        del kwargs["experts_implementation"]
    for keyword, reason in _REFUSED_KEYWORDS.items():
        if kwargs.get(keyword) not in (None, False, {}):
            raise Error("UNIMPLEMENTED", f"{keyword} cannot be used with expertd: {reason}")
    if client is not None and not isinstance(client, Client):
        raise TypeError(f"client is of type {type(client).__name__}, not expertd.Client")
    daemon = client or connect()
    hub_options = {keyword: kwargs[keyword] for keyword in _HUB_KEYWORDS if keyword in kwargs}
    folder = _folder(path, hub_options)
    stored = _checkpoint.quantisation(folder)
    kwargs |= _quantised.loading_options(stored, kwargs.get("quantization_config"))
    stock: Any = _model_class(folder) if model_class is None else model_class
    if not (isinstance(stock, type) and issubclass(stock, PreTrainedModel)):
        raise TypeError(f"model_class is {stock!r}, not a concrete class such as OlmoeForCausalLM")
    checkpoint = None

    def build(self: Any, config: PreTrainedConfig, *args: Any, **options: Any) -> None:
        # transformers has fetched the files and applied the overrides. It builds on the meta
        # device, and then reads only the tensors that the modules have.
        nonlocal checkpoint
        files = _weight_files(path, config, kwargs.get("use_safetensors"), hub_options)
        checkpoint = _checkpoint.Checkpoint(folder, files)
        layers = checkpoint.bind(daemon, _quantised.settings_of(config, stored))
        if config._experts_implementation == "expertd":
            config._experts_implementation = None  # The stand-ins need no copy of the experts.
        stock.__init__(self, config, *args, **options)
        whole = whole_layers and not _wants_router_logits(self, {})
        self._keys_to_ignore_on_load_unexpected |= {
            rf"(^|\.){re.escape(name)}\." for name in replace_blocks(self, layers, whole=whole)
        }
        serve_indexers(self, daemon, indexer)
        _quantised.check_local_scales(self, checkpoint.weight_map)

    def set_submodule(self: Any, target: str, *args: Any, **options: Any) -> None:
        # The FP8 quantiser would put weights of its own in any module that is named "experts".
        if not isinstance(self.get_submodule(target), StandIn):
            stock.set_submodule(self, target, *args, **options)

    # transformers looks up a checkpoint's renamings by the class's name and module.
    members = {"__init__": build, "set_submodule": set_submodule, "__module__": stock.__module__}
    if stored is not None and _quantised.dequantises(stored):
        members["_load_pretrained_model"] = _quantised.dequantising_loader(stock, stored)
    builder: Any = type(stock.__name__, (stock,), members)
    try:
        with _quantised.quantisation_hidden(stored), _files.sparing_experts(folder):
            loaded = builder.from_pretrained(path, **kwargs)
    finally:
        if checkpoint is not None:
            checkpoint.check_unchanged()  # A change would also explain a failure.
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    model.__class__ = stock
    _guard(model)
    add_checks(model)
    return loaded


def _folder(path: str | os.PathLike[str], hub_options: dict[str, Any]) -> Path:
    """Where the checkpoint's files are, or will be once transformers has fetched them."""
    config = cached_file(path, "config.json", **hub_options)
    if config is None:
        raise Error("NOT_FOUND", f"{path} has no config.json")
    folder = Path(config).parent
    cached_file(
        path,
        MODELOPT_FILE,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub_options,
    )
    if any(find_adapter_config_file(str(place), **hub_options) for place in (path, folder)):
        raise Error("UNIMPLEMENTED", f"{path} has a PEFT adapter, which the daemon would not apply")
    return folder


def _weight_files(
    path: str | os.PathLike[str],
    config: PreTrainedConfig,
    use_safetensors: bool | None,
    hub_options: Any,
) -> list[str]:
    """Those that transformers has just picked and fetched, by the function that did so."""
    files, _ = _get_resolved_checkpoint_files(
        path,
        variant=None,
        gguf_file=None,
        use_safetensors=use_safetensors,
        user_agent=None,
        is_remote_code=True,  # Or it might ask the Hub to convert the checkpoint.
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
        download_kwargs=hub_options | {"commit_hash": config._commit_hash},
    )
    return files or []


def _model_class(folder: Path) -> Any:
    names = json.loads((folder / "config.json").read_bytes()).get("architectures")
    if not names or not hasattr(transformers, names[0]):
        raise Error(
            "INVALID_ARGUMENT",
            f"the architectures in {folder}/config.json are {names}, "
            "which is no class of transformers; pass model_class",
        )
    return getattr(transformers, names[0])


def _wants_router_logits(model: Any, kwargs: dict[str, Any]) -> bool:
    wanted = kwargs.get("output_router_logits")
    if wanted is None:
        wanted = getattr(model.config.get_text_config(), "output_router_logits", False)
    return bool(wanted)


def _refuse_router_logits(model: Any, args: object, kwargs: dict[str, Any]) -> None:
    if _wants_router_logits(model, kwargs):
        raise Error(
            "UNIMPLEMENTED",
            "output_router_logits needs the routers in this process; load with whole_layers=False",
        )


def _refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise Error("UNIMPLEMENTED", "this model cannot be saved: its experts are in expertd")


def _guard(model: PreTrainedModel) -> None:
    """Makes what needs the absent weights fail by name, also on inner ones like `model.model`."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            vars(part)["save_pretrained"] = _refuse_saving
            if any(isinstance(module, ExpertdLayer) for module in part.modules()):
                part.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
