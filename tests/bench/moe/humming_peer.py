"""Humming's GEMMs for 4-bit weights as a peer of peers.py, in the steps that vLLM takes."""

import functools
import importlib.util
import json
from typing import Any, NamedTuple

import torch
from experts import FORMATS, OAI_ALPHA, OAI_LIMIT, Matrices
from harness import Device
from moe import glue
from moe.cases import Call, Case

# C++ expressions of the gate `a` and the up projection `b`.
SILU = "__fdividef(a, 1.f + __expf(-a)) * b"
OAI = (
    f"__fdividef(fminf(a, {OAI_LIMIT}f), 1.f + __expf(-{OAI_ALPHA}f * fminf(a, {OAI_LIMIT}f)))"
    f" * (fminf(fmaxf(b, -{OAI_LIMIT}f), {OAI_LIMIT}f) + 1.f)"
)


class Gemm(NamedTuple):
    config: Any
    tensors: dict[str, torch.Tensor]
    outputs: int


@functools.cache
def _settings(config: Any, layout: str, slots: int) -> tuple[dict[str, str], int]:
    """Its own choice for so many rows, and how many of them a block has."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(config, shape_m=max(slots, 8), gemm_type=layout)
    compute = {"gemm_type": layout, "use_f16_accum": False, "use_batch_invariant": False}
    settings = {"compute_config": json.dumps(compute), "tuning_config": json.dumps(tuning)}
    return settings, tuning["block_shape"][0]


class Humming:
    """It runs if the package humming-kernels is installed. FP8 activations have a scale a token."""

    name = "humming"

    def __init__(self, device: Device) -> None:
        self._device = device

    def takes(self, case: Case) -> bool:
        return case.format_name in ("int4", "mxfp4") and bool(importlib.util.find_spec("humming"))

    def prepare(self, case: Case, matrices: Matrices) -> list[Gemm]:
        from humming import dtypes
        from humming.ops import get_stream_k_locks_numel
        from humming.schema import HummingInputSchema, HummingWeightSchema
        from humming.transform import prepare_and_transform_humming_tensors

        mx = case.format_name == "mxfp4"
        types = {"b_dtype": dtypes.uint4}
        if mx:
            types = {"b_dtype": dtypes.float4e2m1, "bs_dtype": dtypes.float8e8m0}
        group = FORMATS[case.format_name].group_columns
        inputs = {"a_dtype": dtypes.float8e4m3} if case.fp8_activations else {}
        locks = torch.zeros(get_stream_k_locks_numel(0), dtype=torch.int32)
        gemms = []
        for values, scales, bias in (matrices[0::2], matrices[1::2]):
            experts, rows, pairs = values.shape
            tensors = {
                "weight": values.contiguous().view(torch.int32),
                "weight_scale": scales.contiguous().view(
                    torch.float8_e8m0fnu if mx else scales.dtype
                ),
            }
            if bias is not None:
                tensors["bias"] = bias.bfloat16().contiguous()
            with torch.device("cpu"):
                config, tensors = prepare_and_transform_humming_tensors(
                    tensors,
                    shape_n=rows,
                    shape_k=2 * pairs,
                    weight_schema=HummingWeightSchema(weight_scale_group_size=group, **types),
                    input_schema=HummingInputSchema(**inputs),
                    num_experts=experts,
                    pad_n_to_multiple=256,
                    pad_k_to_multiple=128,
                    has_bias=bias is not None,
                    torch_dtype=torch.bfloat16,
                    device=values.device,
                )
            gemms.append(Gemm(config, tensors | {"locks": locks}, rows))
        return gemms

    def variants(self, case: Case, call: Call) -> list[Any]:
        activation = {
            "activation_type": "binary_split",
            "activation_impl": OAI if case.oai else SILU,
        }
        in_order = torch.arange(call.ids.numel(), dtype=torch.int32).view_as(call.ids)
        return [
            functools.partial(self._indexed, activation, in_order),
            functools.partial(self._contiguous, activation),
        ]

    def _indexed(
        self, activation: dict[str, str], in_order: torch.Tensor, call: Call, gemms: list[Gemm]
    ) -> None:
        """The GEMMs gather and scatter their rows."""
        align = functools.cache(functools.partial(glue.align, self._device, call.ids, call.experts))
        rows = call.x
        for gemm, before, top_k in zip(
            gemms, ({}, activation), (call.ids.shape[1], 1), strict=True
        ):
            _, block = _settings(gemm.config, "indexed", call.ids.numel())
            order = dict(
                zip(("sorted_ids", "expert_ids", "num_tokens_padded"), align(block), strict=True)
            )
            rows = self._multiply(gemm, "indexed", call, rows, before, top_k=top_k, **order)
        glue.unpermute(self._device, rows, call.scores, in_order, call.out)

    def _contiguous(self, activation: dict[str, str], call: Call, gemms: list[Gemm]) -> None:
        """The tokens are first copied into their experts' order."""
        offsets, slot_rows = glue.sort_slots(self._device, call.ids, call.experts)
        scatter, rows = {"layout": "scatter", "scatter_idx": slot_rows}, call.x
        for gemm, before in zip(gemms, (scatter, activation), strict=True):
            rows = self._multiply(
                gemm, "grouped_contiguous", call, rows, before, expert_layout=offsets
            )
        glue.unpermute(self._device, rows, call.scores, slot_rows, call.out)

    @staticmethod
    def _multiply(
        gemm: Gemm, layout: str, call: Call, rows: torch.Tensor, before: Any, **order: Any
    ) -> torch.Tensor:
        from humming.forward import humming_forward, may_process_input

        slots = call.ids.numel()
        out = torch.empty(slots, gemm.outputs, dtype=torch.bfloat16)
        with torch.device("cpu"):
            rows, _, scales = may_process_input(gemm.config, rows, **before)
            settings, _ = _settings(gemm.config, layout, slots)
            humming_forward(
                gemm.config, rows, outputs=out, input_scale=scales, valid_shape_m=slots,
                **settings, **order, **gemm.tensors,
            )  # fmt: skip
        return out
