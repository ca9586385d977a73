"""The settings of SGLang that cannot work with experts in the daemon."""

from typing import Any

from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from sglang.srt.utils import is_cpu, is_cuda

from expertd._core._types import Error


def check_settings(model_config: Any, load_config: Any) -> None:
    """Raises if there are any, and names them all."""
    parallel, moe = get_parallel(), get_exec().moe
    settings = {
        "a device other than an NVIDIA GPU or the CPU": not (is_cuda() or is_cpu()),
        "tensor or expert parallelism": parallel.tp_size > 1,
        "pipeline parallelism": parallel.pp_size > 1,
        "--moe-a2a-backend": moe.moe_a2a_backend != "none",
        "moving or replicating experts": moe.enable_eplb
        or moe.ep_num_redundant_experts > 0
        or moe.init_expert_location != "trivial",
        "SGLang's own offloading of experts": moe.enable_paged_experts or moe.kt_weight_path,
        "--enable-torch-compile": get_exec().graph.enable_torch_compile,
        "LoRA": get_lora().enable_lora,
        "online quantisation": model_config.quantization is not None
        and not model_config._is_already_quantized(),
        "a --load-format other than auto or safetensors": load_config.load_format
        not in ("auto", "safetensors"),
    }
    if refused := [name for name, present in settings.items() if present]:
        raise Error(
            "UNIMPLEMENTED",
            f"expertd's plugin does not support {', '.join(refused)}; "
            "unset EXPERTD_ADDRESS to run without it",
        )
