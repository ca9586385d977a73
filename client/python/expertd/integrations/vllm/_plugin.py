"""The entry point that vLLM calls in each of its processes.

vLLM only logs a failure to import this module, and then runs without it. So whatever can fail is
inside `register`.
"""

import functools
import os

from expertd._core._types import Error

_RELEASE = "0.32"


def register() -> None:
    """Opens no connection: this process may yet fork its workers, which gRPC does not survive."""
    if not os.environ.get("EXPERTD_ADDRESS"):
        return
    import vllm

    if not vllm.__version__.startswith(f"{_RELEASE}."):
        raise Error(
            "FAILED_PRECONDITION",
            f"expertd's plugin is for vLLM {_RELEASE}, not {vllm.__version__}; "
            "unset EXPERTD_ADDRESS to run without it",
        )
    _install()


@functools.cache
def _install() -> None:
    from expertd.integrations.vllm import _layers, _loader

    _layers.install()
    _loader.install()
