"""Keeps vLLM's LoRA adapters off the daemon's experts, which other frontends share."""

import functools
from typing import Any

import torch
from vllm.lora import model_manager
from vllm.lora.worker_manager import WorkerLoRAManager

from expertd._core._types import Error
from expertd.integrations.vllm._layers import daemon_layer


@functools.cache
def install() -> None:
    is_supported = model_manager.is_supported_lora_module
    load_adapter = WorkerLoRAManager._load_adapter

    def is_supported_without_experts(name: str, module: torch.nn.Module, *args: Any) -> bool:
        return daemon_layer(module) is None and is_supported(name, module, *args)

    @functools.wraps(load_adapter)
    def load_adapter_without_experts(manager: Any, request: Any) -> Any:
        """vLLM would ignore the tensors of a module that it has not wrapped."""
        adapter = load_adapter(manager, request)
        modules = manager._adapter_manager.model.named_modules()
        experts = tuple(f"{name}." for name, module in modules if daemon_layer(module))
        if changed := [name for name in adapter.loras if f"{name}.".startswith(experts)]:
            raise Error(
                "UNIMPLEMENTED",
                f"the LoRA adapter {request.lora_name} changes {changed[0]}, but routed experts "
                "are the daemon's; merge the adapter into a checkpoint, and serve that",
            )
        return adapter

    model_manager.is_supported_lora_module = is_supported_without_experts
    WorkerLoRAManager._load_adapter = load_adapter_without_experts
