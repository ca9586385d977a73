"""Packs a matrix in each published quantised format.

Each packer maps an f32 matrix to its stored tensors, and to the values that those stand for. A
tensor's key follows the matrix's name, or if it starts with a dot replaces its ".weight". Scales
vary from group to group, so that a misplaced one shows. A packer that takes `order` makes
its groups of the columns in that order, as GPTQ's activation order does.
"""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def _spread(groups, rows, columns, shape):
    wide = groups.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return wide[..., : shape[-2], : shape[-1]]


def _scales(matrix, rows, columns, largest):
    """Between one and two times what brings the matrix's largest value to `largest`."""
    grid = (*matrix.shape[:-2], -(-matrix.shape[-2] // rows), -(-matrix.shape[-1] // columns))
    return matrix.abs().max() / largest * (1 + torch.rand(grid))


def fp8(matrix, rows=128, columns=128, suffix="_scale_inv", dtype=torch.float32, powers=False):
    """0 rows or columns are all of them."""
    whole = rows == 0
    rows, columns = rows or matrix.shape[-2], columns or matrix.shape[-1]
    scales = _scales(matrix, rows, columns, 448)
    if powers:
        scales = 2 ** (scales.log2().ceil() + torch.randint(3, scales.shape))
    scales = scales.to(dtype)
    wide = _spread(scales, rows, columns, matrix.shape)
    codes = (matrix / wide).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"": codes, suffix: scales.squeeze() if whole else scales}, codes.float() * wide


def _words(fields, bits=4):
    """Eight or four columns to an i32, the first in its lowest bits."""
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    shifted = fields.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)
    return shifted.sum(-1).int()


def _integers(matrix, columns, zero_points, bits, dtype, order=None):
    """Signed codes, scales, signed zero points, and the values."""
    columns, half = columns or matrix.shape[-1], 2 ** (bits - 1)
    scales = _scales(matrix, 1, columns, half - 1).to(dtype)
    zeros = torch.randint(-3, 4, scales.shape) * zero_points
    groups = column_groups(matrix, columns, order)
    scale, zero = scales.float()[..., groups], zeros[..., groups]
    codes = (matrix / scale + zero).round().clamp(-half, half - 1)
    return codes, scales, zeros, (codes - zero) * scale


def column_groups(matrix, columns, order):
    """The checkpoint's g_idx."""
    return (torch.arange(matrix.shape[-1]) if order is None else order.argsort()).int() // columns


def packed_int(matrix, columns=32, zero_points=False, bits=4, order=None):
    """compressed-tensors' pack-quantized."""
    codes, scales, zeros, values = _integers(
        matrix, columns, zero_points, bits, torch.bfloat16, order
    )
    half = 2 ** (bits - 1)
    tensors = {
        "_packed": _words(codes + half, bits),
        "_scale": scales,
        "_shape": torch.tensor(matrix.shape),
    }
    if zero_points:
        tensors["_zero_point"] = _words(zeros.mT + half, bits).mT
    if order is not None:
        tensors["_g_idx"] = column_groups(matrix, columns, order)
    return tensors, values


def int8(matrix, columns=0):
    codes, scales, _, values = _integers(matrix, columns, False, 8, torch.float32)
    return {"": codes.to(torch.int8), "_scale": scales}, values


def gptq(matrix, columns=32, zero_points=False, bits=4, version=1, order=None):
    codes, scales, zeros, values = _integers(matrix, columns, zero_points, bits, torch.half, order)
    half = 2 ** (bits - 1)
    return {
        ".qweight": _words(codes + half, bits).T,
        ".scales": scales.T,
        ".qzeros": _words(zeros.T + half - int(version == 1), bits),
        ".g_idx": column_groups(matrix, columns, order),
        ".bias": torch.zeros(len(matrix), dtype=torch.half),
    }, values


def awq(matrix, columns=32):
    codes, scales, zeros, values = _integers(matrix, columns, True, 4, torch.half)

    def pack(fields):
        eights = (fields.T + 8).unflatten(-1, (-1, 8))
        return _words(torch.cat([eights[..., 0::2], eights[..., 1::2]], -1).flatten(-2))

    return {".qweight": pack(codes), ".scales": scales.T, ".qzeros": pack(zeros)}, values


def _e2m1(matrix):
    """The nearest codes, two to a byte, and their values."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.bucketize(matrix.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2)
    nibbles = (codes + 8 * (matrix < 0)).to(torch.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, sizes[codes] * matrix.sign()


def nvfp4(matrix, suffixes=("", "_scale", "_scale_2")):
    """Each matrix, or each of a stack, has a global scale of its own."""
    wanted = _scales(matrix, 1, 16, 6)
    multiplier = wanted.max() / 448 * (1 + 7 * torch.rand(matrix.shape[:-2]))
    scales = (wanted / multiplier[..., None, None]).to(torch.float8_e4m3fn)
    wide = _spread(scales, 1, 16, matrix.shape) * multiplier[..., None, None]
    codes, values = _e2m1(matrix / wide)
    stored = 1 / multiplier[None] if suffixes[2] == "_global_scale" else multiplier
    return dict(zip(suffixes, (codes, scales, stored), strict=True)), values * wide


def mx(matrix, bits=4, suffixes=("_packed", "_scale"), dtypes=(None, torch.uint8)):
    """MXFP4 or MXFP8. `dtypes` are those as which the codes and the exponents are stored."""
    exponents = _scales(matrix, 1, 32, 6 if bits == 4 else 448).log2().floor()
    exponents += torch.randint(2, exponents.shape)
    wide = _spread(2**exponents, 1, 32, matrix.shape)
    if bits == 4:
        codes, values = _e2m1(matrix / wide)
    else:
        values = codes = (matrix / wide).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = codes.view(dtypes[0] or codes.dtype), (exponents + 127).byte().view(dtypes[1])
    return dict(zip(suffixes, stored, strict=True)), values.float() * wide


def transposed(pack):
    """For a stack of [E, inputs, outputs]."""

    def pack_stack(matrices):
        tensors, values = pack(matrices.mT)
        return {name: t.mT if t.ndim == 3 else t for name, t in tensors.items()}, values.mT

    return pack_stack


def with_scales_as(shape_of, pack):
    """Stores weight_scale in another shape."""

    def reshape(matrix):
        tensors, values = pack(matrix)
        scales = tensors["_scale"]
        return tensors | {"_scale": scales.reshape(shape_of(*scales.shape))}, values

    return reshape


def mxfp4_blocks(matrices):
    """Of [E, inputs, outputs]. The codes are random, and transformers says what they mean."""
    experts, inputs, outputs = matrices.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    exponent = 127 + int((matrices.abs().max() / 6).log2().floor())
    scales = torch.randint(exponent - 1, exponent + 2, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, values.cpu()
