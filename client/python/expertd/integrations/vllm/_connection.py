"""The one connection of each vLLM worker."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from expertd._client import Client
from expertd._core._types import Error
from expertd.integrations import _daemon

# A process may hold several engines. Each has one CompilationConfig, which its draft model shares.
_daemons: weakref.WeakValueDictionary[int, Daemon] = weakref.WeakValueDictionary()


class Daemon(_daemon.Daemon):
    _key: object = None  # Held, so that no other object gets its id.

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self.others_failed: list[torch.Tensor] = []
        """Flags that `watch_for_other_ranks` sets. The first is in host memory."""

    def check(self) -> None:
        super().check()
        if self.others_failed and self.others_failed[0]:
            cause = "another rank has lost its experts, or the model gives NaN for a whole batch"
            raise Error("UNAVAILABLE", cause)

    def forget_failure(self) -> None:
        for flag in self.others_failed:
            flag.zero_()
        super().forget_failure()

    @staticmethod
    def of(vllm_config: Any) -> Daemon | None:
        """That of the worker with this `VllmConfig`, if it has built any of the daemon's layers."""
        return _daemons.get(id(vllm_config.compilation_config))

    @staticmethod
    def connect(vllm_config: Any) -> Daemon:
        """`of`, or a new connection, which lasts as long as the layers that use it."""
        daemon = Daemon.of(vllm_config) or Daemon(_daemon.connect_for_rank())
        daemon._key = vllm_config.compilation_config
        _daemons[id(daemon._key)] = daemon
        return daemon
