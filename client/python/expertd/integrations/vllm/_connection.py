"""The one connection of each vLLM worker."""

from __future__ import annotations

import weakref
from typing import Any

from expertd._client import connect
from expertd.integrations import _daemon

# A process may hold several engines. Each has one CompilationConfig, which its draft model shares.
_daemons: weakref.WeakValueDictionary[int, Daemon] = weakref.WeakValueDictionary()


class Daemon(_daemon.Daemon):
    _key: object = None  # Held, so that no other object gets its id.

    @staticmethod
    def of(vllm_config: Any) -> Daemon | None:
        """That of the worker with this `VllmConfig`, if it has built any of the daemon's layers."""
        return _daemons.get(id(vllm_config.compilation_config))

    @staticmethod
    def connect(vllm_config: Any) -> Daemon:
        """`of`, or a new connection, which lasts as long as the layers that use it."""
        daemon = Daemon.of(vllm_config) or Daemon(connect())
        daemon._key = vllm_config.compilation_config
        _daemons[id(daemon._key)] = daemon
        return daemon
