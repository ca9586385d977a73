"""Builds and loads a vLLM model whose routed experts are the daemon's.

The loader checks the checkpoint and withholds the experts' tensors. The method, which vLLM makes
for each MoE layer, allocates nothing and calls the daemon. Routers and shared experts stay in vLLM.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.model_executor.model_loader.weight_utils import _natural_sort_key
from vllm.model_executor.models.utils import extract_layer_index

from expertd._client import connect
from expertd._core._types import Error
from expertd.integrations._checkpoint import Checkpoint
from expertd.integrations._remote import Remote
from expertd.integrations.vllm._check import add_checks
from expertd.integrations.vllm._settings import LOAD_FORMATS, check_graphs, check_settings

_logger = init_logger("vllm.plugins.expertd")

# Granite calls its stacked experts input_linear and output_linear.
_EXPERT_TENSOR = re.compile(r"layers\.\d+\.(\w+\.)?(experts|input_linear|output_linear)\.")

# The daemon's layers, while the loader builds a model.
_layers: ContextVar[dict[int, Remote]] = ContextVar("layers")


@functools.cache
def install() -> None:
    UnquantizedFusedMoEMethod.register_oot(ExpertdMethod)
    # Each kind of quantisation picks among methods of its own, none of which can be replaced.
    RoutedExperts._get_quant_method = _method_for_any_format
    for load_format in LOAD_FORMATS:
        register_model_loader(load_format)(ExpertdLoader)


def _method_for_any_format(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    """An ExpertdMethod, by the registration above. Only the daemon reads the experts."""
    return UnquantizedFusedMoEMethod(moe_config)


class ExpertdMethod(UnquantizedFusedMoEMethod):
    def __init__(self, moe: Any) -> None:
        # Past the parent, which picks a kernel, and fails if none takes this shape.
        super(UnquantizedFusedMoEMethod, self).__init__(moe)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        **_: Any,
    ) -> None:
        layers = _layers.get(None)
        if layers is None:
            raise Error(
                "UNIMPLEMENTED",
                f"expertd's loader did not build {layer.layer_name}; "
                f"--load-format must be one of {', '.join(LOAD_FORMATS)}",
            )
        remote = layers.pop(extract_layer_index(layer.layer_name), None)
        if remote is None:
            raise Error("NOT_FOUND", f"the daemon has no experts for {layer.layer_name}")
        wanted = [num_experts, hidden_size, intermediate_size_per_partition]
        held = [remote.info.experts, remote.info.hidden, remote.info.intermediate]
        if wanted != held:
            raise Error(
                "FAILED_PRECONDITION",
                f"{layer.layer_name} has [E, H, I] = {wanted}, but the daemon's layer has {held}",
            )
        self.remote = remote

    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        on_input = layer.apply_router_weight_on_input
        return self.remote.experts(x, topk_weights, topk_ids, on_input=on_input)


def _remotes_of(model: torch.nn.Module) -> list[Remote]:
    return [module.remote for module in model.modules() if isinstance(module, ExpertdMethod)]


def _settings(model_config: Any) -> str:
    return str(model_config.hf_config.to_json_string(use_diff=False))


def _without_experts(
    weights: Iterator[tuple[str, torch.Tensor]], checkpoint: Checkpoint
) -> Iterator[tuple[str, torch.Tensor]]:
    # The tensors are views of mapped files: one that is dropped was never read.
    yield from ((name, tensor) for name, tensor in weights if not _EXPERT_TENSOR.search(name))
    checkpoint.check_unchanged()


class ExpertdLoader(DefaultModelLoader):
    """Leaves a dense model to the default loader."""

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        if not model_config.is_moe:
            return super().create_model(vllm_config, model_config, prefix)
        check_settings(vllm_config)
        client = connect()
        check_graphs(vllm_config, client)
        token = _layers.set(self._find_files(model_config).bind(client, _settings(model_config)))
        try:
            model = super().create_model(vllm_config, model_config, prefix)
        finally:
            _layers.reset(token)
        remotes = _remotes_of(model)
        # A pipeline stage may hold dense layers only.
        if not remotes and vllm_config.parallel_config.pipeline_parallel_size == 1:
            raise Error(
                "UNIMPLEMENTED",
                f"{type(model).__name__} has no MoE layer of a kind that expertd can take over",
            )
        # A stage hands its activations on before any check, so there each call waits.
        if vllm_config.parallel_config.pipeline_parallel_size == 1:
            add_checks(client)
        # This is part of the compile cache's key. A graph names the remotes that it calls.
        vllm_config.additional_config["expertd"] = [
            (remote.key, remote.capturable) for remote in remotes
        ]
        _logger.info("The experts of %d layers run in expertd", len(remotes))
        return model

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        weights: Iterator[tuple[str, torch.Tensor]] = super().get_all_weights(model_config, model)
        if not model_config.is_moe:
            return weights
        checkpoint = self._find_files(model_config)
        if remotes := _remotes_of(model):
            # vLLM can reload a model from another checkpoint, which must have the same experts.
            checkpoint.bind(remotes[0].client, _settings(model_config))
        # Left unset, it reads whole files ahead on a network file system.
        self.load_config.safetensors_load_strategy = "lazy"
        return _without_experts(weights, checkpoint)

    def _find_files(self, model_config: Any) -> Checkpoint:
        """Unlike the daemon, vLLM ignores `transformers_weights` and prefers an index."""
        folder, files, *_ = self._prepare_weights(
            model_config.model,
            subfolder=None,
            revision=model_config.revision,
            fall_back_to_pt=False,
            allow_patterns_overrides=None,
        )
        if any(Path(file).name.startswith("consolidated") for file in files):
            raise Error(
                "UNIMPLEMENTED",
                f"the daemon does not read Mistral's format, which vLLM picked in {folder}; "
                "pass --config-format=hf --load-format=hf",
            )
        return Checkpoint(Path(folder), sorted(files, key=_natural_sort_key))
