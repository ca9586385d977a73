"""The settings of vLLM that cannot work with experts in the daemon."""

from typing import Any

from expertd._client import Client
from expertd._core._arrays import torch_drives_other_gpus
from expertd._core._types import Error

LOAD_FORMATS = ("auto", "hf", "safetensors")


def _graph_mode(config: Any) -> str:
    mode = config.compilation_config.cudagraph_mode
    return "NONE" if mode is None else str(mode.name)


def check_graphs(config: Any, client: Client) -> None:
    if _graph_mode(config) == "NONE":
        return
    if torch_drives_other_gpus():
        raise Error(
            "UNIMPLEMENTED",
            "calls from an AMD or Intel GPU cannot be captured in graphs; pass --enforce-eager",
        )
    if not client.orders_streams:
        raise Error(
            "UNIMPLEMENTED",
            f"calls to the daemon at {client.address} cannot be captured in CUDA graphs; "
            "use its Unix socket, or pass --enforce-eager",
        )


def check_settings(config: Any) -> None:
    """Raises for a `VllmConfig` that has any, and names them all."""
    parallel, speculative = config.parallel_config, config.speculative_config
    model = config.model_config
    draft = speculative and speculative.draft_model_config
    graphs = _graph_mode(config)
    settings = {
        "tensor parallelism": parallel.tensor_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "data parallelism (start separate servers)": parallel.data_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "online quantisation": model.quantization_config is not None
        or (model.quantization is not None and not model.model_arch_config.quantization_config),
        "LoRA": config.lora_config is not None,
        # Each piece of each batch size would keep a ring and a buffer.
        "piecewise CUDA graphs (pass -cc.cudagraph_mode=FULL_DECODE_ONLY)": "PIECEWISE" in graphs,
        "CUDA graphs in a pipeline or with a --worker-cls (pass --enforce-eager)": graphs != "NONE"
        and (parallel.pipeline_parallel_size > 1 or not parallel.worker_cls.startswith("vllm.")),
        # Methods without a draft model, such as ngram, name the target there.
        "a draft model or MTP layer with experts": (
            draft and draft is not speculative.target_model_config and draft.is_moe
        ),
        "weight transfer": config.weight_transfer_config is not None,
        "a --safetensors-load-strategy that reads the experts": (
            config.load_config.safetensors_load_strategy not in (None, "lazy")
        ),
    }
    if refused := [name for name, present in settings.items() if present]:
        raise Error(
            "UNIMPLEMENTED",
            f"expertd's plugin does not support {', '.join(refused)}; "
            "unset EXPERTD_ADDRESS to run without it",
        )
