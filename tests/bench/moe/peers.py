"""FusedMoe by other people's kernels.

A peer says whether it `takes(case)`, makes its own weights by `prepare(case, matrices)`, and gives
`variants(case, call)`. Each of those is a function of a call and of such weights, and the benchmark
takes the fastest.
"""

import functools

import torch
import triton.language as tl
from gpu import vllm_kernels
from moe import glue
from moe.humming_peer import Humming


class Torch:
    """torch._grouped_mm with its sort and sum."""

    name = "torch"

    def takes(self, case):
        return case.precision == "bf16"

    def prepare(self, case, matrices):
        return matrices

    def variants(self, case, call):
        return [self._run]

    def _run(self, call, weights):
        tokens, top_k = call.ids.shape
        experts, order = call.ids.flatten().sort()
        bounds = torch.arange(1, len(weights.w2) + 1, dtype=torch.int32)
        ends = torch.searchsorted(experts, bounds, out_int32=True)
        gate, up = torch._grouped_mm(call.x[order // top_k], weights.w13.mT, offs=ends).chunk(2, -1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, weights.w2.mT, offs=ends)
        slots = torch.empty_like(rows).index_copy_(0, order, rows).view(tokens, top_k, -1)
        torch.bmm(call.scores.bfloat16()[:, None], slots, out=call.out[:, None])


class Triton:
    """vLLM's kernel, launched as vLLM does it, in each tiling that suits the tokens an expert."""

    name = "triton"
    _KEYS = (
        "BLOCK_SIZE_M",
        "BLOCK_SIZE_N",
        "BLOCK_SIZE_K",
        "GROUP_SIZE_M",
        "num_warps",
        "num_stages",
    )
    _FEW = (
        (16, 32, 256, 1, 4, 3),
        (16, 64, 128, 1, 4, 4),
        (16, 64, 256, 1, 4, 3),
        (16, 128, 128, 1, 4, 3),
        (32, 128, 128, 1, 4, 3),
    )
    _MANY = (
        (64, 128, 64, 1, 4, 4),
        (64, 128, 128, 32, 4, 3),
        (64, 256, 64, 1, 8, 4),
        (128, 128, 64, 1, 8, 3),
        (128, 256, 64, 16, 8, 4),
    )

    def __init__(self, device, package):
        self._device, self._package = device, package

    def takes(self, case):
        return case.precision in ("bf16", "fp8")

    def prepare(self, case, matrices):
        return matrices

    def variants(self, case, call):
        rows = call.ids.numel() / call.experts
        tilings = (self._FEW if rows <= 32 else ()) + (self._MANY if rows >= 16 else ())
        if case.fp8_activations:  # A step is one block of scales.
            tilings = dict.fromkeys((*tiling[:2], 128, *tiling[3:]) for tiling in tilings)
        return [
            functools.partial(self._run, dict(zip(self._KEYS, tiling, strict=True)))
            for tiling in tilings
        ]

    def _run(self, config, call, weights):
        (tokens, top_k), fp8 = call.ids.shape, weights.s2 is not None
        block = config["BLOCK_SIZE_M"]
        if 4 * call.ids.numel() <= call.experts:  # vLLM then gives each slot a block, unsorted.
            order = (
                None,
                call.ids.flatten(),
                torch.full((1,), call.ids.numel() * block, dtype=torch.int32),
            )
        else:
            order = glue.align(self._device, call.ids, call.experts, block)

        def gemm(rows, row_scales, matrix, scales, last):
            out = torch.empty(tokens, top_k, matrix.shape[1], dtype=torch.bfloat16)
            vllm_kernels.triton_gemm(self._package)(
                rows, matrix, out, row_scales, scales, call.scores, *order,
                mul_routed_weight=last, top_k=1 if last else top_k, config=config,
                compute_type=tl.bfloat16, use_fp8_w8a8=fp8, use_int8_w8a8=False,
                use_int8_w8a16=False, use_int4_w4a16=False, per_channel_quant=False,
                block_shape=[128, 128] if fp8 else None,
            )  # fmt: skip
            return out

        x = glue.rows(call.x, fp8=True) if fp8 else (call.x, None)
        h = glue.rows(gemm(*x, weights.w13, weights.s13, False).flatten(0, 1), fp8=fp8, gated=True)
        glue.sum_slots(self._device, gemm(*h, weights.w2, weights.s2, True), call.out)


class DeepGemm:
    """Its contiguous grouped GEMMs, which are for many tokens. It is told the padded row count."""

    name = "deepgemm"

    def __init__(self, device, package):
        self._device, self._package = device, package

    def takes(self, case):
        return case.precision in ("bf16", "fp8") and torch.cuda.get_device_capability()[0] == 9

    def prepare(self, case, matrices):
        return matrices._make(None if part is None else part.contiguous() for part in matrices)

    def variants(self, case, call):
        return [self._run] if call.ids.numel() >= 32 * call.experts else []

    def _run(self, call, weights):
        library, fp8 = vllm_kernels.deep_gemm(self._package), weights.s2 is not None
        order, block_experts, _ = glue.align(self._device, call.ids, call.experts, 128)
        row_experts = torch.empty(call.padded_rows, dtype=torch.int32)
        slot_rows = torch.empty_like(call.ids)

        def gemm(rows, matrix, scales):
            out = torch.empty(len(row_experts), matrix.shape[1], dtype=torch.bfloat16)
            if fp8:
                library.m_grouped_fp8_gemm_nt_contiguous(rows, (matrix, scales), out, row_experts)
            else:
                library.m_grouped_bf16_gemm_nt_contiguous(rows[0], matrix, out, row_experts)
            return out

        prepare = functools.partial(glue.rows, fp8=fp8, column_major_scales=True)
        x = prepare(call.x, gather=(order, block_experts, row_experts, slot_rows))
        h = prepare(gemm(x, weights.w13, weights.s13), gated=True)
        y = gemm(h, weights.w2, weights.s2)
        glue.unpermute(self._device, y, call.scores, slot_rows, call.out)


def all_peers(device, package):
    return [Triton(device, package), DeepGemm(device, package), Humming(device), Torch()]
