"""The settings of vLLM that cannot work with experts in the daemon."""

from typing import Any

from expertd._core._types import Error

LOAD_FORMATS = ("auto", "hf", "safetensors")


def check_settings(config: Any) -> None:
    """Raises for a `VllmConfig` that has any, and names them all."""
    parallel, model = config.parallel_config, config.model_config
    lora_targets = (config.lora_config and config.lora_config.target_modules) or ()
    settings = {
        "--enable-eplb, which moves experts between ranks": parallel.enable_eplb,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-dbo and --ubatch-size": parallel.use_ubatching,
        # The others hand tokens to vLLM's own expert kernels.
        "an --all2all-backend other than allgather_reducescatter": (
            parallel.all2all_backend != "allgather_reducescatter"
        ),
        "online quantisation": model.quantization_config is not None
        or (model.quantization is not None and not model.model_arch_config.quantization_config),
        "--lora-target-modules that names the experts": any(
            name.rpartition(".")[2] == "experts" for name in lora_targets
        ),
        "--monokernel, which reads the experts itself": getattr(
            config.kernel_config, "monokernel", False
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
