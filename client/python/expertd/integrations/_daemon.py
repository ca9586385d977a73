"""A serving engine's calls to the daemon."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch

from expertd._client import Client, connect
from expertd._core._types import Error, ExpertsInfo, Layer, LayerRef, Share
from expertd.integrations import _drain, _steps

_PROBE_SECONDS = 5.0


class Daemon:
    """The connection of a worker, which its model and its draft model share."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.needed_for: set[str] = set()
        """The fingerprints of the models of which some layer cannot run without the daemon."""
        self.in_piecewise_graphs = False
        """Whether a piecewise graph has captured a call on such a layer."""
        # Steps overlap, so the one whose check finds a failure may not be the one that it has
        # spoilt. So the first failure is kept, and every later check gives it too.
        self.failure: tuple[str, str] | None = None
        self._checking = threading.Lock()  # Outputs are fetched on another thread.
        _drain.install()

    def check(self) -> None:
        """Raises if a call has failed. Call it once a step's results have reached the host."""
        with self._checking:
            try:
                self.client.check()
            except Error as error:
                self.note(error)
            if self.failure is not None:
                raise Error(*self.failure)

    def note(self, error: Error) -> None:
        self.failure = self.failure or (error.code, error.message)

    def forget_failure(self) -> None:
        """Once no step that it may have spoilt is left, on the device or the host."""
        with contextlib.suppress(Error):
            self.check()
        self.failure = None


def connect_for_rank(address: str | None = None, **options: Any) -> Client:
    """A daemon on this machine that holds a shard has it for this machine's ranks."""
    local = (address or os.environ.get("EXPERTD_ADDRESS", "unix:")).startswith("unix:")
    return connect(address, alone=local, **options)


def why_absent(address: str | None, fingerprints: Collection[str]) -> str | None:
    """None if the daemon is serving these models. It answers soon even if the daemon hangs."""
    try:
        with connect_for_rank(address, timeout=_PROBE_SECONDS) as client:
            client.check_health()
            missing = set(fingerprints) - {model.fingerprint for model in client.models()}
    except Error as error:
        return error.message
    return f"the daemon lacks the model {min(missing)[:12]}" if missing else None


def _range_of(part: ExpertsInfo | Share) -> range:
    return range(part.first_expert, part.first_expert + part.experts)


def _experts_of(rank: tuple[int, int], info: Layer) -> range:
    """Raises unless the daemon has them all."""
    (index, count), total, held = rank, info.experts.global_experts, _range_of(info.experts)
    if count > total:
        raise Error("INVALID_ARGUMENT", f"{count} ranks share a layer of only {total} experts")
    own = range(total * index // count, total * (index + 1) // count)
    if own[0] not in held or own[-1] not in held:
        raise Error(
            "FAILED_PRECONDITION",
            f"rank {index} of {count} runs experts {own[0]} to {own[-1]} of layer {info.layer}, "
            f"but its daemon has {held[0]} to {held[-1]} (--shard)",
        )
    return own


class DaemonLayer:
    """Takes x [T, H] of any float dtype, and writes `out` of the same shape and dtype."""

    def __init__(
        self,
        daemon: Daemon,
        fingerprint: str,
        info: Layer,
        device: torch.device,
        rank: tuple[int, int] = (0, 1),
        held: tuple[int, int] = (0, 1),
    ) -> None:
        """With `rank` (I, N), it runs the Ith of N even shares of the routed experts, whose results
        the engine sums. `held` is the daemon's shard.
        """
        self.daemon = daemon
        self.info = info
        self.ranks = rank[1]
        own = _experts_of(rank, info)
        share = next((each for each in info.shares if _range_of(each) == own), None)
        self.picks_own = None if share or _range_of(info.experts) == own else own
        """Its experts, if they are not a share of the daemon's, and so each call must pick them."""
        # By fingerprint, as the model's name may have stood for other weights, or come to.
        self.ref = LayerRef(
            info.layer, fingerprint, rank if share else held if held[1] > 1 else None
        )
        self.mapped = device.type == "cuda" and daemon.client.map_layer(self.ref, device.index)
        """Whether the worker launches the kernels itself. Otherwise the layer is served."""
        self.cached = share.cached if share else bool(info.stream_device)
        """Whether the routed experts lie in host memory, behind the daemon's cache on a GPU."""
        self.needs_daemon = False
        """Whether its calls fail while the daemon is away, and their graphs then go stale."""
        if self.cached or not self.mapped:
            self.note_need()
        self._dtype: torch.dtype = getattr(torch, info.experts.dtype)

    def note_need(self) -> None:
        """It needs a daemon: its own, or that of another rank."""
        self.needs_daemon = True
        self.daemon.needed_for.add(self.ref.model)

    def moe_layer(
        self, x: torch.Tensor, out: torch.Tensor, is_padding: torch.Tensor | None
    ) -> None:
        """The router, the routed experts and the shared experts."""
        self._call(self.daemon.client.moe_layer, x, out, is_padding=is_padding)

    def fused_moe(
        self,
        x: torch.Tensor,
        out: torch.Tensor,
        weights: torch.Tensor,
        ids: torch.Tensor,
        *,
        on_input: bool,
    ) -> None:
        """The routed experts alone, for weights and ids [T, K]. An id of -1 is skipped."""
        op = self.daemon.client.fused_moe
        if own := self.picks_own:
            ids = ids.int()
            others = (ids >= 0) & (ids < self.info.experts.global_experts)
            others &= (ids < own.start) | (ids >= own.stop)
            ids = ids.masked_fill(others, -1)  # A bad id stays, to be reported.
        self._call(op, x, out, weights.float(), ids, apply_router_weight_on_input=on_input)

    def _call(
        self, op: Callable[..., Any], x: torch.Tensor, out: torch.Tensor, *args: Any, **options: Any
    ) -> None:
        if x.dtype != self._dtype:
            # The result is rounded only once on its way to x's dtype.
            exact = torch.empty_like(out, dtype=torch.float32)
            self._call(op, x.to(self._dtype), exact, *args, **options)
            out.copy_(exact)
            return
        _drain.note(x)
        if not _steps.within():
            # No check follows, so a served call waits. But only a stream-ordered call is mapped,
            # and an engine's profiling run must see a mapped call's scratch.
            op(x, self.ref, *args, out=out, stream_ordered=self.mapped, **options)
            # A mapped call on a cached layer can fail, and a pipeline would hand its NaN on.
            if self.mapped and self.cached and _steps.wait_for(out, interruptibly=True):
                self.daemon.check()
            return
        # A step runs to its end even after a failure, which its check reports: an exception from
        # the middle of the model would leave the engine's model runner unable to go on.
        if self.daemon.failure is None:
            try:
                op(x, self.ref, *args, out=out, stream_ordered=True, **options)
                return
            except Error as error:
                self.daemon.note(error)
        # Other ranks must not take the sum without this one's part for a result.
        out.fill_(math.nan if self.ranks > 1 else 0)
