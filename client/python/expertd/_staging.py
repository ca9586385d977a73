"""Carries tensors that lie outside regions through a pool of regions."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from expertd import _arrays, _native
from expertd._arrays import Array
from expertd._types import CallOptions, Error

_SMALLEST = 64 << 10
_LARGEST_POOLED = 256 << 20
_VIEWS_PER_SLOT = 16
_STAGE_DENSELY = 1 << 31

_Made = TypeVar("_Made")


class _Shelf(NamedTuple):
    """Slots that can stand in for each other.

    A copy out of a GPU slot may still be queued when the slot comes back. Each stream has its
    own slots, and a call waits for its stream, so the daemon never overtakes that copy.
    """

    device: str
    stream: int
    size: int


class _Slot:
    def __init__(self, shelf: _Shelf, block: _native.Block, lease: str) -> None:
        self.shelf = shelf
        self.lease = lease
        self._block = block
        self._views: dict[tuple[Any, ...], Array] = {}

    def view_like(self, array: Array) -> Array:
        key = (type(array), array.dtype, array.shape)
        view = self._views.get(key)
        if view is None:
            if len(self._views) == _VIEWS_PER_SLOT:
                self._views.clear()
            view = self._views[key] = _arrays.view(self._block, array.shape, array.dtype)
        return view


class Stager:
    """Needs no lock, which a fork could inherit held: a slot has one user from pop to append."""

    def __init__(self, session: _native.Session) -> None:
        self._session = session
        self._idle: defaultdict[_Shelf, list[_Slot]] = defaultdict(list)
        # Slots of calls that timed out, which the daemon may still write. Releasing one waits for
        # the daemon, so they are kept until it has answered again.
        self._abandoned: list[_Slot] = []
        self._gpus: dict[int, str] | None = None

    def gpus(self, timeout: float | None = None) -> dict[int, str]:
        """The daemon's names for the GPUs whose regions this process can map, by torch's index."""
        if self._gpus is None:
            if _arrays.torch_drives_other_gpus():
                return {}
            ordinals = {
                device.name: _native.cuda_ordinal(device.name, device.uuid)
                for device in self._session.devices(timeout)
                if device.mappable_regions
            }
            self._gpus = {index: name for name, index in ordinals.items() if index is not None}
        return self._gpus

    def allocate(
        self, size: int, device: str, *, scratch: bool, timeout: float | None = None
    ) -> _native.Block:
        """A new mapped region."""
        return self.making_room(
            lambda: _native.Block(self._session, size, device, scratch, timeout)
        )

    def making_room(self, create: Callable[[], _Made]) -> _Made:
        """The pool gives up its idle regions if the daemon has no room for another."""
        try:
            return create()
        except Error as error:
            if error.code != "RESOURCE_EXHAUSTED":
                raise
        self.clear()
        return create()

    def clear(self) -> None:
        self._idle, self._abandoned = defaultdict(list), []

    def run(
        self,
        op: _native.Op,
        unstaged: int,
        inputs: tuple[Array, ...],
        outputs: tuple[Array, ...],
        options: CallOptions,
        scalars: tuple[Any, ...],
        *,
        keep: bool,
    ) -> None:
        """Runs `op` with stand-ins for the tensors whose bits are set in `unstaged`."""
        tensors = [*inputs, *outputs]
        slots: list[_Slot] = []
        results = []
        if options.get("stream_ordered") and not unstaged & _STAGE_DENSELY:
            options = {**options, "stream_ordered": False}  # It has been tried.
        try:
            for index, given in enumerate(tensors):
                if unstaged >> index & 1:
                    array = _arrays.adopt("an argument", given)
                    if unstaged & _STAGE_DENSELY:
                        stand_in = array.new_empty(array.shape)
                    else:
                        stand_in = self._stand_in(array, slots, options.get("timeout"))
                    tensors[index] = stand_in
                    if index < len(inputs) or keep:
                        _arrays.copy(stand_in, array)
                    if index >= len(inputs):
                        results.append((array, stand_in))
            staged = tuple(tensors[: len(inputs)]), tuple(tensors[len(inputs) :])
            if left := op(*staged, options, *scalars):
                # Made dense for a stream-ordered call, which has to block after all.
                self.run(op, left, *staged, options, scalars, keep=keep)
            for array, stand_in in results:
                _arrays.copy(array, stand_in)
            # Closed by another thread, the session may have lost the results before that copy.
            self._session.check_open()
            if not unstaged & _STAGE_DENSELY:
                self._abandoned = []
        except Error as error:
            if error.code == "DEADLINE_EXCEEDED":
                self._abandoned += slots
                slots = []
            lease = self._session.lease
            if error.code != "NOT_FOUND" or all(slot.lease == lease for slot in slots):
                raise
            # The client has reconnected, and the pool's regions went with its old lease.
            slots, self._gpus = [], None
            self.clear()
            self.run(op, unstaged, inputs, outputs, options, scalars, keep=keep)
        finally:
            for slot in reversed(slots):
                if slot.shelf.size <= _LARGEST_POOLED:
                    self._idle[slot.shelf].append(slot)

    def _stand_in(self, array: Array, slots: list[_Slot], timeout: float | None) -> Array:
        if not self._session.local:
            return array.new_empty(array.shape, device="cpu")
        shelf = self._shelf_for(array, timeout)
        try:
            slot = self._idle[shelf].pop()
        except IndexError:
            block = self.allocate(shelf.size, shelf.device, scratch=True, timeout=timeout)
            slot = _Slot(shelf, block, self._session.lease)
        slots.append(slot)
        return slot.view_like(array)

    def _shelf_for(self, array: Array, timeout: float | None) -> _Shelf:
        size = array.nbytes
        if size <= _LARGEST_POOLED:
            size = max(_SMALLEST, 1 << (size - 1).bit_length())
        if isinstance(array, np.ndarray) or not array.is_cuda:
            return _Shelf("cpu", 0, size)
        index = array.get_device()
        if (name := self.gpus(timeout).get(index)) is None:
            return _Shelf("cpu", 0, size)
        return _Shelf(name, sys.modules["torch"].cuda.current_stream(index).cuda_stream, size)
