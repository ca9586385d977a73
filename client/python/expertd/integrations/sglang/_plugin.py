"""The entry point that SGLang calls in each of its processes.

SGLang only logs a plugin's exceptions and a hook's missing target, and then runs without them. So
whatever can fail is inside `register`, which ends the process.
"""

import os
import pkgutil


def register() -> None:
    """Opens no connection: only the process that builds the model needs one."""
    if not os.environ.get("EXPERTD_ADDRESS"):
        return
    import sglang

    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        from expertd.integrations.sglang import _check, _layers, _loader

        _layers.install()
        for target, hook in (_check.HOOKS | _layers.HOOKS | _loader.HOOKS).items():
            pkgutil.resolve_name(target)
            HookRegistry.register(target, hook, HookType.AROUND)
    except (ImportError, AttributeError) as error:
        raise SystemExit(
            f"SGLang {sglang.__version__} lacks what expertd's plugin needs ({error}); it is "
            "tested with 1.0. Unset EXPERTD_ADDRESS to run without it"
        ) from error
