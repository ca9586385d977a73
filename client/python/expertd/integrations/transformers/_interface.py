"""`experts_implementation="expertd"`: a loaded module's experts, copied to the daemon."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.activations import ACT2CLS
from transformers.integrations import moe
from transformers.integrations.finegrained_fp8 import FP8Experts

from expertd._client import Client, connect
from expertd._core._types import Error
from expertd.integrations._remote import Remote
from expertd.integrations.transformers._blocks import run_experts
from expertd.integrations.transformers._bypass import note_served

# By a module's class, or by the function itself.
_ACTIVATIONS: dict[Any, str] = {
    **{ACT2CLS[name]: name for name in ("silu", "gelu", "gelu_pytorch_tanh", "relu2")},
    **{ACT2CLS[name]: "gelu_tanh" for name in ("gelu_new", "gelu_fast", "gelu_accurate")},
    nn.SiLU: "silu",
    nn.functional.silu: "silu",
    nn.functional.gelu: "gelu",
}
_PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SAMPLES_PER_AXIS = 4


class _Copy(NamedTuple):
    remote: Remote
    stamp: list[object]
    samples: torch.Tensor
    # Held so that no other tensor can take their addresses, and so their stamp.
    sources: list[torch.Tensor]


_client: Client | None = None  # As given to set_client.
_default_client: Client | None = None
_copies: weakref.WeakKeyDictionary[torch.nn.Module, _Copy] = weakref.WeakKeyDictionary()


def set_client(client: Client | None) -> None:
    """Picks the daemon of `experts_implementation="expertd"`; None is `expertd.connect()`'s."""
    global _client, _default_client
    _client, _default_client = client, None
    _copies.clear()


def _activation(module: Any) -> dict[str, Any]:
    """As keywords of `load_experts`."""
    name = type(module).__name__
    if name == "GptOssExperts":
        return {"activation": "swigluoai", "alpha": module.alpha, "limit": module.limit}
    if isinstance(module, FP8Experts):
        usual = module.swiglu_alpha is None and module.limit is None
    else:
        usual = module._apply_gate.__func__ is moe._default_apply_gate
    if not usual:
        raise Error("UNIMPLEMENTED", f"{name} has a gate of its own, which expertd does not know")
    function = module.act_fn
    kind = type(function) if isinstance(function, nn.Module) else function
    if kind is nn.GELU:
        return {"activation": "gelu_tanh" if function.approximate == "tanh" else "gelu"}
    if kind not in _ACTIVATIONS:
        applied = getattr(kind, "__name__", kind)
        raise Error("UNIMPLEMENTED", f"{name} applies {applied}, which expertd does not know")
    return {"activation": _ACTIVATIONS[kind]}


def _tensors(module: Any) -> dict[str, torch.Tensor]:
    """By the keywords of `load_experts`. Refuses a quantisation that it would misread."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    names = {"w13": first, "w2": "down_proj"}
    if module.has_bias:
        names |= {"b13": f"{first}_bias", "b2": "down_proj_bias"}
    fp8 = isinstance(module, FP8Experts)
    if fp8:
        names |= {"w13_scale": f"{first}_scale_inv", "w2_scale": "down_proj_scale_inv"}
    tensors = {keyword: getattr(module, name) for keyword, name in names.items()}
    for keyword, tensor in tensors.items():
        ordinary = type(tensor) in (torch.Tensor, nn.Parameter)
        if not ordinary or not (fp8 or tensor.dtype in _PLAIN_DTYPES):
            raise Error(
                "UNIMPLEMENTED",
                f"{type(module).__name__}.{names[keyword]} is "
                f"{tensor.dtype if ordinary else type(tensor).__name__}, but expertd takes "
                "ordinary float tensors, or FP8Experts",
            )
    return {keyword: tensor.detach() for keyword, tensor in tensors.items()}


def _samples(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The bytes of a small grid of each expert's elements.

    torch counts no write through `.data` or in inference mode, which is how adapters are merged
    and a trainer's weights are copied in. Comparing every byte would take longer than the call.
    """
    grids = []
    for tensor in tensors:
        steps = [slice(None, None, -(-size // _SAMPLES_PER_AXIS)) for size in tensor.shape[1:]]
        grid = tensor[(slice(None), *steps)].clone(memory_format=torch.contiguous_format)
        grids.append(grid.flatten().view(torch.uint8))
    return torch.cat(grids)


def _fp8_scales(module: Any, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """As keywords of `load_experts`. Their shapes do not tell one size of block from another."""
    dtype, blocks = module.down_proj.dtype, module.block_size
    if dtype != torch.float8_e4m3fn or (blocks is not None and list(blocks) != [128, 128]):
        raise Error(
            "UNIMPLEMENTED",
            f"FP8Experts holds {dtype} in blocks of {blocks}, but expertd takes e4m3fn in blocks "
            "of [128, 128] or whole",
        )
    w13, w2 = tensors["w13_scale"].float(), tensors["w2_scale"].float()
    if blocks is None:
        w13, w2 = w13.flatten(1), w2.flatten(1)
    return {"w13_scale": w13, "w2_scale": w2}


def _upload(client: Client, module: Any, tensors: dict[str, torch.Tensor]) -> Remote:
    options: dict[str, Any] = _activation(module) | tensors
    if not module.has_gate:
        options["layout"] = "no_gate"
    elif not module.is_concatenated:
        options["layout"] = "interleaved"
    if isinstance(module, FP8Experts):
        options |= _fp8_scales(module, tensors)
    for keyword in "w13", "w2":
        weight = tensors[keyword].mT if module.is_transposed else tensors[keyword]
        kept = weight.dtype == torch.float16 or "w2_scale" in options
        options[keyword] = (weight if kept else weight.bfloat16()).contiguous()
    experts = client.load_experts(**options)
    return Remote(client, experts, experts.info)


def _remote(module: Any) -> Remote:
    """The daemon's copy, which is made anew if the module has changed since."""
    global _default_client
    client = _client or (_default_client := _default_client or connect())
    tensors = _tensors(module)
    sources = list(tensors.values())
    stamp: list[object] = [client, _activation(module)]
    stamp += [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in sources]
    copy = _copies.get(module)
    # Comparing the samples waits for the stream, which a capture forbids.
    capturing = sources[0].is_cuda and torch.cuda.is_current_stream_capturing()
    if capturing and copy is not None and copy.stamp == stamp:
        return copy.remote
    samples = _samples(sources)
    if copy is None or copy.stamp != stamp or not torch.equal(copy.samples, samples):
        # The old copy goes first, so that the daemon needs room for one only.
        del copy
        _copies.pop(module, None)
        copy = _copies[module] = _Copy(_upload(client, module, tensors), stamp, samples, sources)
    return copy.remote


@torch.compiler.disable  # type: ignore[untyped-decorator]
def experts_forward(
    module: torch.nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """Copies the weights at the first call, and again if they change or the daemon loses them."""
    global _default_client
    if module.training and torch.is_grad_enabled():
        raise Error("UNIMPLEMENTED", "experts in expertd cannot be trained; call model.eval()")
    note_served()
    try:
        return run_experts(_remote(module), hidden_states, top_k_index, top_k_weights)
    except Error as error:
        if error.message.startswith("an earlier stream-ordered call"):
            raise
        if error.code == "FAILED_PRECONDITION" and _client is None:
            _default_client = None  # The daemon is back with another --model, which is not used.
        elif error.code != "NOT_FOUND":  # It has restarted, or the lease has ended.
            raise
    _copies.pop(module, None)
    return run_experts(_remote(module), hidden_states, top_k_index, top_k_weights)
