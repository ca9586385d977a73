"""What goes between a peer's grouped GEMMs. Each step is one launch, so as not to slow the peer.

The sort and the sums are the module's own kernels.
"""

import ctypes as c

import torch
import triton
import triton.language as tl
from harness import Tensor, fields, view

OP_ALIGN, OP_PERMUTE, OP_UNPERMUTE, OP_SUM = 3, 4, 5, 6
GROUP = 128


class _Align(c.Structure):
    _fields_ = (
        *fields(Tensor, "topk_ids expert_map sorted_token_ids expert_ids num_tokens_post_pad"),
        ("status", c.c_void_p),
        *fields(c.c_int64, "num_experts block_size"),
        ("drop_invalid_ids", c.c_uint8),
    )


class _Permute(c.Structure):
    _fields_ = (
        *fields(Tensor, "x topk_ids expert_map permuted offsets slot_rows row_slots"),
        ("status", c.c_void_p),
        ("num_experts", c.c_int64),
        ("drop_invalid_ids", c.c_uint8),
    )


class _Sum(c.Structure):
    _fields_ = (
        *fields(Tensor, "x topk_ids expert_map out"),
        ("status", c.c_void_p),
        ("scale", c.c_float),
    )


class _Unpermute(c.Structure):
    _fields_ = (
        *fields(Tensor, "permuted topk_weights inv_permuted_idx expert_first_token_offset out"),
        ("status", c.c_void_p),
    )


def _run(device, op, args):
    args.status = device.status
    kernel = next(iter(device.kernels(op, args).values()))
    device.launch(kernel, args, device.scratch(kernel, args))


def align(device, ids, experts, block):
    """Slots sorted by expert and padded to blocks, each block's expert, and the padded count."""
    length = min(ids.numel() + experts * (block - 1), ids.numel() * block)
    outputs = [torch.empty(n, dtype=torch.int32) for n in (length, triton.cdiv(length, block), 1)]
    names = ("sorted_token_ids", "expert_ids", "num_tokens_post_pad")
    views = {name: view(output) for name, output in zip(names, outputs, strict=True)}
    _run(
        device, OP_ALIGN, _Align(topk_ids=view(ids), num_experts=experts, block_size=block, **views)
    )
    return outputs


def sort_slots(device, ids, experts):
    """Where each expert's rows start once the slots are sorted by expert, and each slot's row."""
    # MoePermute also moves the tokens, which the peer does itself. So it gets very narrow ones.
    x, permuted = (torch.empty(n, 8, dtype=torch.bfloat16) for n in (len(ids), ids.numel()))
    offsets = torch.empty(experts + 1, dtype=torch.int64)
    slot_rows, row_slots = torch.empty_like(ids), torch.empty_like(ids).flatten()
    tensors = {"x": x, "topk_ids": ids, "permuted": permuted, "offsets": offsets}
    tensors |= {"slot_rows": slot_rows, "row_slots": row_slots}
    views = {name: view(tensor) for name, tensor in tensors.items()}
    _run(device, OP_PERMUTE, _Permute(num_experts=experts, **views))
    return offsets, slot_rows


def sum_slots(device, y, out):
    _run(device, OP_SUM, _Sum(x=view(y), out=view(out), scale=1))


def unpermute(device, y, weights, rows, out):
    args = _Unpermute(
        permuted=view(y), topk_weights=view(weights), inv_permuted_idx=view(rows), out=view(out)
    )
    _run(device, OP_UNPERMUTE, args)


@triton.jit(do_not_specialize=["count", "slots", "top_k", "by_row", "by_group"])
def _rows(
    source, out, scales, order, block_experts, row_experts, slot_rows,
    count, width, slots, top_k, by_row, by_group,
    GATED: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    groups = tl.cdiv(width, GROUP)
    group = tl.program_id(0) % groups
    row = tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS)
    column = group * GROUP + tl.arange(0, GROUP)
    live, taken = row < count, row
    if order is not None:
        slot = tl.load(order + row, mask=live, other=slots)
        if group == 0:
            tl.store(row_experts + row, tl.load(block_experts + row // 128, mask=live), mask=live)
            tl.store(slot_rows + slot, row, mask=slot < slots)
        live, taken = slot < slots, slot // top_k
    mask = live[:, None] & (column < width)[None, :]
    at = source + taken[:, None].to(tl.int64) * (2 * width if GATED else width) + column[None, :]
    values = tl.load(at, mask=mask, other=0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(at + width, mask=mask, other=0.0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-10) / 448
        tl.store(scales + row * by_row + group * by_group, scale, mask=live)
        values /= scale[:, None]
    to = out + row[:, None].to(tl.int64) * width + column[None, :]
    tl.store(to, values.to(out.dtype.element_ty), mask=mask)


def rows(source, *, fp8, gated=False, column_major_scales=False, gather=None):
    """`source`, activated if `gated` and quantised if `fp8`, and its scales or None.

    `gather` is (sorted slots, their blocks' experts, out [rows] experts, out [T, K] rows).
    """
    count = len(gather[2] if gather else source)
    width = source.shape[1] // (2 if gated else 1)
    groups = triton.cdiv(width, GROUP)
    out = torch.empty(count, width, dtype=torch.float8_e4m3fn if fp8 else source.dtype)
    scales = None
    if fp8:
        scales = torch.empty(groups, count).T if column_major_scales else torch.empty(count, groups)
    tokens, top_k = gather[3].shape if gather else (0, 0)
    _rows[(triton.cdiv(count, 16) * groups,)](
        source, out, scales, *(gather or [None] * 4),
        count, width, tokens * top_k, top_k, *(scales.stride() if fp8 else (0, 0)),
        GATED=gated, ROWS=16, GROUP=GROUP,
    )  # fmt: skip
    return out, scales
