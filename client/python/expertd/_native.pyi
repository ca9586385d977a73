from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from expertd._core._types import CallOptions, Device, ExpertsInfo, Model

version: str
weight_formats: dict[str, int]

def cuda_ordinal(name: str, uuid: bytes, /) -> int | None: ...
def synchronize(ordinal: int, stream: int, /) -> None: ...

class Daemon:
    def __init__(
        self,
        executable: bytes,
        devices: str,
        listen: Sequence[str],
        flags: Sequence[bytes],
        log_file: bytes,
        /,
    ) -> None: ...
    @property
    def addresses(self) -> list[str]: ...
    @property
    def pid(self) -> int: ...
    def stop(self) -> None: ...

class Experts:
    @property
    def handle(self) -> int: ...
    @property
    def info(self) -> ExpertsInfo: ...
    def release(self) -> None: ...

class Op:
    """Returns 0 if it ran. Else bit i is set if the i-th input or output needs staging.

    Bit 31 is then set for a stream-ordered call, which only needs those to be dense.
    """

    def __call__(
        self,
        inputs: tuple[Any, ...],
        outputs: tuple[Any, ...],
        options: CallOptions,
        /,
        *scalars: float | str | None,
    ) -> int: ...

class Session:
    topk_softmax: Op
    route: Op
    moe_align_block_size: Op
    moe_permute: Op
    moe_unpermute: Op
    moe_sum: Op
    fused_moe: Op
    moe_layer: Op
    per_token_group_quant: Op
    indexer_k_quant_and_cache: Op
    gather_indexer_k_quant_cache: Op
    fp8_mqa_logits: Op
    fp8_paged_mqa_logits: Op
    top_k_per_row_prefill: Op
    top_k_per_row_decode: Op
    indexer_select: Op

    def __init__(
        self,
        address: bytes,
        timeout: float | None,
        ca: bytes = ...,
        cert: bytes = ...,
        key: bytes = ...,
        grace: float = ...,
        alone: bool = ...,
        launch: str | None = ...,
        module_dir: bytes = ...,
    ) -> None: ...
    @property
    def address(self) -> str: ...
    @property
    def lease(self) -> str: ...
    @property
    def local(self) -> bool: ...
    @property
    def orders_streams(self) -> bool: ...
    def check(self) -> None: ...
    def check_open(self) -> None: ...
    def check_health(self) -> None: ...
    def close(self) -> None: ...
    def devices(self, timeout: float | None = None, /) -> list[Device]: ...
    def map_layer(self, model: str, layer: int, shard: int, shards: int, gpu: int, /) -> bool: ...
    def models(self) -> list[Model]: ...
    def load_model(self, name: str, timeout: float | None, /) -> Model: ...
    def unload_model(self, name: str, timeout: float | None, /) -> None: ...
    def load_experts(
        self, tensors: tuple[Any, ...], /, *scalars: float | str | None
    ) -> Experts: ...

class Block:
    def __init__(
        self, session: Session, size: int, device: str, scratch: bool, timeout: float | None, /
    ) -> None: ...
    def note_last_use(self, stream: int, /) -> None: ...
    def numpy(self) -> npt.NDArray[np.uint8]: ...
    def capsule(self) -> object: ...

class Remote:
    def __init__(
        self, session: Session, shape: Sequence[int], size: int, device: str, /
    ) -> None: ...
    def read(self, offset: int, to: npt.NDArray[np.uint8], /) -> None: ...
    def write(self, offset: int, source: npt.NDArray[np.uint8], /) -> None: ...
