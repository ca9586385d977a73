"""Torch tensors in host memory that DLPack describes as a GPU's."""

import ctypes
from typing import Any

import torch

CUDA, ROCM, ONEAPI = 2, 10, 14
_CAPSULE = b"dlpack_exchange_api"

# A DLTensor starts with its address and its device's type.
_Describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_int32))
_CurrentStream = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)
)
_DEVICE_TYPE = 2


class _Api(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("unused", ctypes.c_void_p * 4),
        ("describe", _Describe),
        ("current_stream", _CurrentStream),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_Api), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_Api), ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def tensor_type(device_type: int) -> Any:
    """A subclass for `as_subclass`. Its `streams` counts the times that its stream was asked for.

    ROCm's is "cuda" to torch. CUDA's is not, since it can be staged only through the host.
    """
    real = _open_capsule(torch.Tensor.__dlpack_c_exchange_api__, _CAPSULE).contents

    def describe(tensor: torch.Tensor, view: Any) -> int:
        failed = real.describe(tensor, view)
        view[_DEVICE_TYPE] = device_type
        return failed

    def current_stream(kind: int, index: int, stream: Any) -> int:
        OnGpu.streams += 1
        stream[0] = None
        return 0

    class OnGpu(torch.Tensor):
        api = _Api(real.version, real.unused, _Describe(describe), _CurrentStream(current_stream))
        __dlpack_c_exchange_api__ = _new_capsule(api, _CAPSULE, None)
        streams = 0
        is_cuda = device_type == ROCM
        device = torch.device("xpu:0" if device_type == ONEAPI else "cuda:0")

        def get_device(self) -> int:
            return 0

        def cpu(self) -> torch.Tensor:
            return self.as_subclass(torch.Tensor).clone()

        def new_empty(self, shape: Any, dtype: Any = None, device: Any = None) -> torch.Tensor:
            made = torch.empty(shape, dtype=dtype or self.dtype)
            return made if device == "cpu" else made.as_subclass(OnGpu)

    return OnGpu
