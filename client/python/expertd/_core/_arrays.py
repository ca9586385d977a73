"""What differs between NumPy and torch. torch is imported only once a tensor needs it."""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from expertd import _native

Array: TypeAlias = Any
"""A NumPy array, a torch tensor, or any other object with `__dlpack__`."""

DType: TypeAlias = Any
"""A NumPy dtype, a torch dtype, or the name of one."""

_DLPACK_GPUS = (2, 10, 14)  # CUDA, ROCm and oneAPI.


def is_torch(value: object, kind: str = "Tensor") -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, kind))


def torch_drives_other_gpus() -> bool:
    """Whether torch is built for AMD's GPUs, which it also calls "cuda", or for Intel's."""
    version = sys.modules["torch"].version
    return bool(version.hip or getattr(version, "xpu", None))


def adopt(name: str, array: Array) -> Array:
    """The same memory as a NumPy array, or as a torch tensor outside autograd."""
    if is_torch(array):
        return array.detach() if array.requires_grad else array
    if isinstance(array, np.ndarray):
        return array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} is of type {type(array).__name__}, not a tensor")
    if array.__dlpack_device__()[0] not in _DLPACK_GPUS:
        return np.from_dlpack(array)
    from torch.utils.dlpack import from_dlpack

    return from_dlpack(array)


def on_host(name: str, array: Array | None) -> Array | None:
    if array is None:
        return None
    array = adopt(name, array)
    return array.cpu() if is_torch(array) and array.device.type in ("cuda", "xpu") else array


def dtype_name(dtype: DType) -> str:
    """Such as "bfloat16", in either framework."""
    if isinstance(dtype, str) or is_torch(dtype, "dtype"):
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype))


def _dtype_like(like: Array, dtype: DType) -> DType:
    if is_torch(dtype, "dtype"):
        return dtype if is_torch(like) else np.dtype(str(dtype).removeprefix("torch."))
    if not is_torch(like):
        return np.dtype(dtype)
    found = getattr(sys.modules["torch"], dtype, None) if isinstance(dtype, str) else None
    return found or getattr(sys.modules["torch"], np.dtype(dtype).name)


def empty_like(like: Array, shape: Sequence[int], dtype: DType | None = None) -> Array:
    """Ordinary memory, in the framework and on the device of an adopted array."""
    dtype = like.dtype if dtype is None else _dtype_like(like, dtype)
    return like.new_empty(shape, dtype=dtype) if is_torch(like) else np.empty(shape, dtype)


def scratch(size: int, gpu: int) -> Array:
    """Bytes for a mapped launch on torch's current stream. The extension calls this."""
    torch = sys.modules["torch"]
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", gpu))


def reinterpret(array: Array, dtype: DType) -> Array:
    """The bytes of an adopted array, as another dtype."""
    return array.view(_dtype_like(array, dtype))


def framework(array: Array) -> Any:
    """torch or NumPy, for the functions that both have under one name."""
    return sys.modules["torch"] if is_torch(array) else np


def cast(array: Array, dtype: DType) -> Array:
    """An adopted array's values in `dtype`; the array itself if it has that already."""
    dtype = _dtype_like(array, dtype)
    return array.to(dtype) if is_torch(array) else array.astype(dtype, copy=False)


def as_float32(name: str, array: Array | None) -> Array | None:
    return None if array is None else cast(adopt(name, array), "float32")


def widened(name: str, array: Array) -> Array:
    """16-bit floats as float32, which changes no value. Other dtypes stay as they are."""
    array = adopt(name, array)
    return cast(array, "float32") if dtype_name(array.dtype) in ("float16", "bfloat16") else array


def alike(name: str, array: Array, like: Array) -> Array:
    """`array` in the framework and on the device of an adopted one."""
    if is_torch(like):
        return framework(like).as_tensor(adopt(name, array), device=like.device)
    return np.asarray(on_host(name, array))


def arange_like(like: Array, count: int) -> Array:
    """0 to count - 1 as int64, in the framework and on the device of an adopted array."""
    return framework(like).arange(count, device=like.device) if is_torch(like) else np.arange(count)


def copy(to: Array, source: Array) -> None:
    """Between adopted arrays of one framework; on a GPU, in order with the current stream."""
    if isinstance(to, np.ndarray):
        np.copyto(to, source)
    else:
        to.copy_(source)


def view(block: _native.Block, shape: Sequence[int], dtype: DType) -> Array:
    """The start of a block, in the framework of `dtype`."""
    size = math.prod(shape) * dtype.itemsize
    if isinstance(dtype, np.dtype):
        return block.numpy()[:size].view(dtype).reshape(shape)
    torch = sys.modules["torch"]
    # A tensor made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        return torch.from_dlpack(block.capsule())[:size].view(dtype).view(shape)
