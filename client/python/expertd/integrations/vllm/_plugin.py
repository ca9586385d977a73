"""The entry point that vLLM calls in each of its processes.

vLLM only logs a failure to import this module, and then runs without it. So whatever can fail is
inside `register`.
"""

import functools
import os
import pkgutil

from expertd._core._types import Error

# What the plugin overrides, or calls only later. A lost override would silently not be used.
_HOOKS = {
    "vllm.model_executor.layers.fused_moe": (
        "RoutedExperts.register_oot",
        "RoutedExperts._get_quant_method",
        "MoERunner.register_oot",
        "MoERunner._encode_layer_name",
    ),
    "vllm.model_executor.model_loader": (
        "DefaultModelLoader.create_model",
        "DefaultModelLoader.get_all_weights",
        "DefaultModelLoader.get_external_weight_memory",
        "DefaultModelLoader._prepare_weights",
    ),
    "vllm.v1.core.sched.scheduler": ("Scheduler.reset_prefix_cache", "Scheduler.set_pause_state"),
}


def register() -> None:
    """Opens no connection: this process may yet fork its workers, which gRPC does not survive."""
    if os.environ.get("EXPERTD_ADDRESS"):
        _install()


@functools.cache
def _install() -> None:
    import vllm

    try:
        for module, names in _HOOKS.items():
            for name in names:
                pkgutil.resolve_name(f"{module}:{name}")
        from expertd.integrations.vllm import _health, _layers, _loader, _restart

        for part in _layers, _loader, _restart, _health:
            part.install()
    except (ImportError, AttributeError) as error:
        raise Error(
            "FAILED_PRECONDITION",
            f"vLLM {vllm.__version__} lacks what expertd's plugin needs ({error}); it is tested "
            "with 0.32 and 0.36. Unset EXPERTD_ADDRESS to run without it",
        ) from error
