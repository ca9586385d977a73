"""Connecting to a daemon, or starting a private one."""

from __future__ import annotations

import math
import operator
import os
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from expertd import _native, _programs
from expertd._core import _arrays
from expertd._core._arrays import Array, DType
from expertd._core._staging import Stager
from expertd._core._types import Device, Error, LayerRef, Model, layer_scalars
from expertd._ops._all import Ops
from expertd._ops._sglang import SglangOps
from expertd._ops._vllm import VllmOps
from expertd._torch._tracing import untraced

if TYPE_CHECKING:
    from typing_extensions import Self

_Path: TypeAlias = str | os.PathLike[str]
_Launch: TypeAlias = Literal["auto", "mapped", "served"]

_TIMEOUT = 300.0
_TOO_MANY_ELEMENTS = 1 << 56  # Below it, a size in bytes fits the request.


def _close(session: _native.Session, stager: Stager, daemon: _native.Daemon | None) -> None:
    try:
        session.close()
    finally:
        stager.close()
        if daemon is not None:
            daemon.stop()


class Client(Ops):
    """Made by `connect` or `launch`. Threads may share one; a forked child may not use it."""

    def __init__(self, session: _native.Session, daemon: _native.Daemon | None = None) -> None:
        super().__init__(session)
        self.address = session.address
        self.addresses = (self.address,) if daemon is None else tuple(daemon.addresses)
        """`address`, then those that `launch` was given to listen on, with their ports."""
        self.pid = None if daemon is None else daemon.pid
        """Of the private daemon."""
        self._close = weakref.finalize(self, _close, session, self._stager, daemon)

    def close(self) -> None:
        """Frees all that the client owns in the daemon, and stops a private daemon."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def vllm_ops(self) -> VllmOps:
        return VllmOps(self)

    @property
    def sglang_ops(self) -> SglangOps:
        return SglangOps(self)

    @property
    def orders_streams(self) -> bool:
        """Whether calls can be stream-ordered, and so captured in CUDA graphs."""
        return self._session.orders_streams

    @untraced
    def check(self) -> None:
        """Raises the first failure of the stream-ordered calls since the last check.

        It covers those that their streams have got past, and waits for no stream. So call it once
        the results have reached the host, and before they are used.
        """
        self._session.check()

    @untraced
    def map_layer(self, layer: int | LayerRef, gpu: int) -> bool:
        """Maps the layer now, as its first stream-ordered call on that CUDA device would.

        Returns whether such calls are mapped. Otherwise the daemon serves them.
        """
        model, number, shard, shards = layer_scalars(layer)
        mapped = self._session.map_layer(model, number, shard, shards, gpu)
        self._top_k_of(LayerRef(number, model))  # So that no later call has to ask the daemon.
        return mapped

    @untraced
    def check_health(self) -> None:
        """Raises unless the daemon is serving."""
        self._session.check_health()

    @untraced
    def devices(self) -> list[Device]:
        """The default device comes first."""
        return self._session.devices()

    @untraced
    def models(self) -> list[Model]:
        """The one that a layer's bare number stands for, if any does, comes first."""
        return self._session.models()

    @untraced
    def load_model(self, name: str, *, timeout: float | None = None) -> Model:
        """Loads a folder of the daemon's --model_root. A load that fails changes nothing.

        If this client has known other weights by that name, its calls need the result's
        fingerprint in the name's place.
        """
        return self._session.load_model(name, timeout)

    @untraced
    def unload_model(self, name: str, *, timeout: float | None = None) -> None:
        """Refuses new calls on the model, waits for those in flight, and frees it."""
        self._session.unload_model(name, timeout)

    @untraced
    def empty(self, shape: int | Sequence[int], dtype: DType, device: Any = "cpu") -> Array:
        """A tensor in a region: it and its views are passed to ops without a copy.

        A torch dtype gives a torch tensor, and any other a NumPy array. `device` is in this
        process's numbering. Each tensor takes a region of its own, so make few, and slice them.
        Over TCP, where nothing can be shared, the tensor is an ordinary one.
        """
        self._session.check_open()
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if any(size < 0 for size in sizes):
            raise Error("INVALID_ARGUMENT", f"shape {list(sizes)} has a negative size")
        if math.prod(sizes) >= _TOO_MANY_ELEMENTS:
            raise Error("RESOURCE_EXHAUSTED", f"no memory can hold shape {list(sizes)}")
        shared = self._session.local and math.prod(sizes) > 0
        if _arrays.is_torch(dtype, "dtype"):
            if not shared:
                return sys.modules["torch"].empty(sizes, dtype=dtype, device=device)
            region_device = self._region_device(device)
        else:
            dtype, region_device = np.dtype(dtype), "cpu"
            if str(device) != "cpu" or dtype.hasobject:
                raise TypeError(f"a region has no NumPy array of {dtype} on device {device}")
            if not shared:
                return np.empty(sizes, dtype)
        block = self._stager.allocate(
            math.prod(sizes) * dtype.itemsize, region_device, scratch=False
        )
        return _arrays.view(block, sizes, dtype)

    def _region_device(self, device: Any) -> str:
        """The daemon's name for a torch device."""
        torch = sys.modules["torch"]
        device = torch.device(device)
        if device.type == "cpu":
            return "cpu"
        if device.type == "cuda" and (gpus := self._stager.gpus()):
            index = torch.cuda.current_device() if device.index is None else device.index
            if index in gpus:
                # A tensor from DLPack does not start torch's own CUDA state.
                torch.cuda.init()
                return gpus[index]
        raise Error("NOT_FOUND", f"the daemon shares no memory on this process's device {device}")


def connect(
    address: str | Sequence[str] | None = None,
    *,
    timeout: float | None = _TIMEOUT,
    tls_ca: _Path | None = None,
    tls_cert: _Path | None = None,
    tls_key: _Path | None = None,
    grace: float = 0.0,
    alone: bool = False,
    launch: _Launch | None = None,
) -> Client:
    """Connects to "unix:PATH" or "HOST:PORT"; by default to $EXPERTD_ADDRESS, or the usual socket.

    Several addresses, or a host name that has several, are the shards of the same models.
    `timeout` is the limit, in seconds, of each call that sets none. `tls_ca` turns TLS on for TCP;
    the three PEM files default to $EXPERTD_TLS_CA, $EXPERTD_TLS_CERT and $EXPERTD_TLS_KEY. If the
    connection is lost, the daemon keeps what the client owns for `grace` seconds. `launch` says who
    launches the kernels of stream-ordered calls on a model's layers; by default $EXPERTD_LAUNCH.
    `alone` keeps to the daemon at a single address, even if it holds only a shard.
    """
    ca, cert, key = (
        os.fsencode(os.path.expanduser(path or "")) for path in (tls_ca, tls_cert, tls_key)
    )
    if address is not None and not isinstance(address, str):
        if not address:
            raise Error("INVALID_ARGUMENT", "the list of addresses is empty")
        address = ",".join(address)
    target, modules = os.fsencode(address or ""), os.fsencode(_programs.modules())
    return Client(
        _native.Session(
            target, timeout, ca, cert, key, grace, alone, launch=launch, module_dir=modules
        )
    )


def launch(
    *,
    devices: str | Sequence[str] = "auto",
    model: _Path | Sequence[_Path] | None = None,
    listen: Sequence[str] = (),
    flags: Sequence[str] = (),
    log_file: _Path | None = None,
    timeout: float | None = _TIMEOUT,
    launch: _Launch | None = None,
) -> Client:
    """Starts a private daemon, which ends with the client or with this process.

    `model` is a checkpoint's folder, the ORG/NAME of one in the Hub's cache, or several. `listen`
    adds addresses to the private socket, and `flags` adds arguments of `expertd`. Without a
    `log_file`, the daemon writes its warnings to this process's standard error. `timeout` and
    `launch` are as in `connect`.
    """
    folders = [model] if isinstance(model, (str, bytes, os.PathLike)) else model or []
    words = [f"--model={os.fsdecode(os.path.expanduser(folder))}" for folder in folders]
    words += map(os.fsdecode, _words(flags))
    if log_file is None and not any(
        word.startswith(("--log_level", "--log-level")) for word in words
    ):
        words.insert(0, "--log_level=warning")
    daemon = _native.Daemon(
        os.fsencode(_programs.path("expertd")),
        devices if isinstance(devices, str) else ",".join(devices),
        _words(listen),
        [os.fsencode(flag) for flag in words],
        os.fsencode(log_file or ""),
    )
    try:
        target, modules = os.fsencode(daemon.addresses[0]), os.fsencode(_programs.modules())
        session = _native.Session(target, timeout, alone=True, launch=launch, module_dir=modules)
        return Client(session, daemon)
    except BaseException:
        daemon.stop()
        raise


def _words(words: Sequence[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)
