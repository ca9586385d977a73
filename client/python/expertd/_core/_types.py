"""Plain data. The extension fills the records by position."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypedDict


class Error(Exception):
    """A failed call. `code` is the gRPC status name, such as "INVALID_ARGUMENT"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(frozen=True)
class Device:
    name: str
    """Such as "cpu" or "cuda:0", in the daemon's numbering."""
    description: str
    isa: str
    uuid: bytes
    total_bytes: int
    free_bytes: int
    mappable_regions: bool


@dataclass(frozen=True)
class ExpertsInfo:
    """Experts first_expert, first_expert + 1, ... of global_experts."""

    device: str
    dtype: str
    """Of their activations, and of plain weights: "bfloat16", "float16" or "float32"."""
    experts: int
    hidden: int
    intermediate: int
    first_expert: int
    global_experts: int
    bytes: int
    format: str = "plain"
    """As `load_experts` names it."""


@dataclass(frozen=True)
class Share:
    """The part of a layer's routed experts that lies on one of several GPUs."""

    device: str
    first_expert: int
    experts: int
    bytes: int
    """With its copy of the router and the shared experts."""
    cached: bool


@dataclass(frozen=True)
class Layer:
    layer: int
    experts: ExpertsInfo
    hidden: int
    """The width of x and out, which latent experts do not share."""
    top_k: int
    shared_intermediate: int
    """0 without shared experts."""
    bytes: int = 0
    """With the router and the shared experts."""
    stream_device: str = ""
    """If set, the routed experts lie in host memory, and this GPU caches them."""
    stream_tokens: int = 0
    """Unless it is 0, calls of so many tokens or more fetch all their misses, and others none."""
    routing: Literal["scores", "token_ids", "frontend"] = "scores"
    """With "token_ids", `moe_layer` needs `input_ids`. With "frontend" the daemon has the routed
    experts alone, for `fused_moe`."""
    routed_scale: float = 1.0
    """What `moe_layer` multiplies the routed experts' weights by."""
    shares: tuple[Share, ...] = ()
    """Empty unless the layer is spread. `experts` is then of them all, on the first's device."""


@dataclass(frozen=True)
class Model:
    name: str
    family: str
    layers: tuple[Layer, ...]
    """Those that have experts."""
    bytes: int
    fingerprint: str
    """Tells checkpoints apart, wherever they lie."""
    shard: int = 0
    """Which of `shards` shares of the experts this is."""
    shards: int = 1
    router_fingerprint: str = ""
    """Like `fingerprint`, but of all except the routed experts."""


class LayerRef(NamedTuple):
    """A layer as its checkpoint numbers it.

    `model` is a name or a fingerprint, and may be empty if the daemon has one model. For a client,
    a name keeps standing for the first weights that had it.
    """

    layer: int
    model: str = ""
    shard: tuple[int, int] | None = None
    """(I, N) asks for the partial sum of the Ith of N shards: the daemon's, or one of its GPUs'."""


def layer_scalars(layer: int | LayerRef) -> tuple[str, int, int, int]:
    """As the extension takes a layer."""
    if not isinstance(layer, LayerRef):
        return "", layer, 0, 0
    index, count = layer.shard or (0, 0)
    if layer.shard is not None and not 0 <= index < count:
        raise Error("INVALID_ARGUMENT", f"shard is {layer.shard}, but must be (I, N) with I < N")
    return layer.model, layer.layer, index, count


@dataclass
class Report:
    """Given as `report=`, it is filled with how the call ran."""

    device: str = ""
    kernels: list[str] = field(default_factory=list)
    door: str = ""
    batch_calls: int = 0
    """That ran together, this one included."""
    queued: float = 0.0
    """Seconds until the device began on the batch."""
    on_device: float = 0.0
    """Seconds from then until the daemon saw it done."""


class CallOptions(TypedDict, total=False):
    """The keywords that every op takes."""

    device: str | None
    """Where to run, in the daemon's numbering."""
    timeout: float | None
    """In seconds; by default the client's."""
    report: Report | None
    merge: bool
    """False keeps the call out of a batch with others, so that its bits depend on it alone."""
    door: Literal["auto", "unary", "stream", "ring"]
    """By default the fastest that the call can take."""
    stream_ordered: bool
    """Where it can, the call is only enqueued on the current CUDA stream, and `Client.check` raises
    its failure. A call that is captured in a graph always is."""
