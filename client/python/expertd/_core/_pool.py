"""The regions that a client keeps for staging, and the thread that frees those it has left idle."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import weakref
from collections import defaultdict
from typing import Any, NamedTuple

from expertd import _native
from expertd._core import _arrays
from expertd._core._arrays import Array

LARGEST_POOLED = 256 << 20
_VIEWS_PER_SLOT = 16
_IDLE_SECONDS = 2.0
_TRIM_EVERY_SECONDS = 0.5


class Shelf(NamedTuple):
    """Slots that can stand in for each other.

    A copy out of a GPU slot may still be queued when the slot comes back. Each stream has its
    own slots, and a call waits for its stream, so the daemon never overtakes that copy.
    """

    device: str
    stream: int
    size: int


class Slot:
    """One region, which is released with the last reference to the slot or to a view of it."""

    def __init__(self, shelf: Shelf, block: _native.Block, lease: str) -> None:
        self.shelf = shelf
        self.lease = lease
        self._block = block
        self.idle_since = 0.0
        self._views: dict[tuple[Any, ...], Array] = {}

    def view_like(self, array: Array) -> Array:
        key = (type(array), array.dtype, array.shape)
        view = self._views.get(key)
        if view is None:
            if len(self._views) == _VIEWS_PER_SLOT:
                self._views.clear()
            view = self._views[key] = _arrays.view(self._block, array.shape, array.dtype)
        return view

    def end_use(self) -> None:
        """Lets any thread release a GPU's slot, even while another captures a graph."""
        if self.shelf.device != "cpu":
            self._block.note_last_use(self.shelf.stream)


class Pool:
    """A call takes no lock: a slot belongs to whichever thread has removed it from its list."""

    def __init__(self) -> None:
        self._idle: defaultdict[Shelf, list[Slot]] = defaultdict(list)
        self._discarded: list[Slot] = []
        self._alive: weakref.WeakSet[Slot] = weakref.WeakSet()  # Those in use too.
        self._freeing = threading.RLock()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_thread = False
        self._closed = False
        self._pid = os.getpid()

    def add(self, slot: Slot) -> None:
        """For a new slot, which stays with the caller."""
        self._alive.add(slot)
        if self._has_thread:
            self._wake.put(None)
            return
        self._has_thread = True
        try:
            threading.Thread(target=self._keep_trimming, name="expertd-pool", daemon=True).start()
        except RuntimeError:
            # No thread can start, so the pool is trimmed whenever it grows.
            self._has_thread = False
            self._trim(_IDLE_SECONDS)

    def take(self, shelf: Shelf) -> Slot | None:
        try:
            return self._idle[shelf].pop()
        except IndexError:
            return None

    def give_back(self, slots: list[Slot]) -> None:
        now = time.monotonic()
        for slot in reversed(slots):
            slot.end_use()
            if slot.shelf.size <= LARGEST_POOLED:
                slot.idle_since = now
                self._idle[slot.shelf].append(slot)

    def discard(self, slots: list[Slot]) -> None:
        """For slots that the daemon may still write. The caller does not wait for their release."""
        for slot in slots:
            slot.end_use()
        self._discarded.extend(slots)
        self._wake.put(None)

    def clear(self) -> None:
        """Returns once every slot that is not in use has been released."""
        self._trim(0)

    def close(self) -> None:
        """Afterwards the thread frees nothing, which it could not do while Python shuts down."""
        if os.getpid() != self._pid:  # A forked child may have inherited the lock held.
            return
        self._closed = True
        self._wake.put(None)
        self.clear()

    def _keep_trimming(self) -> None:
        while not self._closed:
            self._trim(_IDLE_SECONDS)
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=_TRIM_EVERY_SECONDS if self._alive else None)

    def _trim(self, idle_seconds: float) -> None:
        with self._freeing:
            self._discarded.clear()
            for slots in self._idle.copy().values():
                _drop_older(slots, time.monotonic() - idle_seconds)


def _drop_older(slots: list[Slot], limit: float) -> None:
    for slot in slots.copy():
        if slot.idle_since <= limit:
            with contextlib.suppress(ValueError):  # A call has just taken it.
                slots.remove(slot)
