"""Stands in for SGLang's compiled kernels, whose CPU build is not published.

SGLang imports their names, but on a CPU without AMX it runs torch's ops in their place.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return absent
