"""The client of expertd, a daemon that serves Mixture-of-Experts layers over shared memory."""

from expertd._client import Client, connect, launch
from expertd._core._types import (
    CallOptions,
    Device,
    Error,
    ExpertsInfo,
    Layer,
    LayerRef,
    Model,
    Report,
    Share,
)
from expertd._native import version as __version__
from expertd._ops._experts import Experts
from expertd._ops._indexer_cache import IndexerCache, RemoteBlocks

__all__ = [
    "CallOptions",
    "Client",
    "Device",
    "Error",
    "Experts",
    "ExpertsInfo",
    "IndexerCache",
    "Layer",
    "LayerRef",
    "Model",
    "RemoteBlocks",
    "Report",
    "Share",
    "__version__",
    "connect",
    "launch",
]
