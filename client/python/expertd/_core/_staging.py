"""Carries tensors that lie outside regions through a pool of regions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from expertd import _native
from expertd._core import _arrays
from expertd._core._arrays import Array
from expertd._core._pool import LARGEST_POOLED, Pool, Shelf, Slot
from expertd._core._types import CallOptions, Error

_SMALLEST = 64 << 10
_STAGE_DENSELY = 1 << 31

_Made = TypeVar("_Made")


class Stager:
    def __init__(self, session: _native.Session) -> None:
        self._session = session
        self._pool = Pool()
        self._gpus: dict[int, str] | None = None

    def gpus(self, timeout: float | None = None) -> dict[int, str]:
        """The daemon's names for the GPUs whose regions this process can map, by torch's index."""
        if self._gpus is None:
            if _arrays.torch_drives_other_gpus():
                return {}
            ordinals = {
                device.name: _native.cuda_ordinal(device.name, device.uuid)
                for device in reversed(self._session.devices(timeout))  # A card's first name wins.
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
        self._pool.clear()
        return create()

    def close(self) -> None:
        self._pool.close()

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
        slots: list[Slot] = []
        results: list[tuple[Array, int]] = []  # Each output, and the index of its stand-in.
        split = len(inputs)
        if options.get("stream_ordered") and not unstaged & _STAGE_DENSELY:
            options = {**options, "stream_ordered": False}  # It has been tried.
        reusable = False  # After a timeout or an interrupt, the daemon may be writing the slots.
        try:
            for index, given in enumerate((*inputs, *outputs)):
                if unstaged >> index & 1:
                    array = _arrays.adopt("an argument", given)
                    if unstaged & _STAGE_DENSELY:
                        tensors[index] = array.new_empty(array.shape)
                    else:
                        tensors[index] = self._stand_in(array, slots, options.get("timeout"))
                    if index < split or keep:
                        _arrays.copy(tensors[index], array)
                    if index >= split:
                        results.append((array, index))
            if left := op(tuple(tensors[:split]), tuple(tensors[split:]), options, *scalars):
                # Made dense for a stream-ordered call, which has to block after all.
                dense = tuple(tensors[:split]), tuple(tensors[split:])
                self.run(op, left, *dense, options, scalars, keep=keep)
            reusable = True
            for array, index in results:
                _arrays.copy(array, tensors[index])
            # Closed by another thread, the session may have lost the results before that copy.
            self._session.check_open()
        except Error as error:
            lease = self._session.lease
            if error.code != "NOT_FOUND" or all(slot.lease == lease for slot in slots):
                raise
            # The client has reconnected, and the pool's regions went with its old lease.
            slots, self._gpus = [], None
            self._pool.clear()
            self.run(op, unstaged, inputs, outputs, options, scalars, keep=keep)
        finally:
            tensors.clear()  # A traceback would keep the regions alive.
            (self._pool.give_back if reusable else self._pool.discard)(slots)
            slots.clear()

    def _stand_in(self, array: Array, slots: list[Slot], timeout: float | None) -> Array:
        if not self._session.local:
            return array.new_empty(array.shape, device="cpu")
        shelf = self._shelf_for(array, timeout)
        if (slot := self._pool.take(shelf)) is None:
            block = self.allocate(shelf.size, shelf.device, scratch=True, timeout=timeout)
            slot = Slot(shelf, block, self._session.lease)
            self._pool.add(slot)
        slots.append(slot)
        return slot.view_like(array)

    def _shelf_for(self, array: Array, timeout: float | None) -> Shelf:
        size = array.nbytes
        if size <= LARGEST_POOLED:
            size = max(_SMALLEST, 1 << (size - 1).bit_length())
        if isinstance(array, np.ndarray) or not array.is_cuda:
            return Shelf("cpu", 0, size)
        index = array.get_device()
        if (name := self.gpus(timeout).get(index)) is None:
            return Shelf("cpu", 0, size)
        return Shelf(name, sys.modules["torch"].cuda.current_stream(index).cuda_stream, size)
