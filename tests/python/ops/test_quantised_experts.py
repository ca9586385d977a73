"""`load_experts` on quantised tensors, against their dequantisation in plain torch."""

import pytest
import reference
import torch
from reference import assert_near, randn

import expertd

EXPERTS, HIDDEN, INTERMEDIATE, TOKENS = 3, 192, 160, 9
SHAPES = {"w13": (EXPERTS, 2 * INTERMEDIATE, HIDDEN), "w2": (EXPERTS, HIDDEN, INTERMEDIATE)}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def randint(low, high, *shape):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def spread(grid, shape, rows, columns):
    """Each entry of the grid, over its rows x columns of the matrix."""
    wide = grid.double().repeat_interleave(rows, 1).repeat_interleave(columns, 2)
    return wide[:, : shape[1], : shape[2]]


def pack(nibbles, dtype):
    """Along the last dimension, the first in the lowest bits."""
    count = 2 * dtype.itemsize
    return (nibbles.unflatten(-1, (-1, count)) << 4 * torch.arange(count)).sum(-1).to(dtype)


def random_scales(shape, rows, columns):
    grid = (shape[0], -(-shape[1] // rows), -(-shape[2] // columns))
    return 2 ** (randint(-20, 0, *grid) / 4) / 16


# Each gives a matrix's stored tensors, by their keywords' suffixes, and what they stand for.


def fp8(shape, rows, columns, rank=3):
    values = randn(*shape, scale=3).to(torch.float8_e4m3fn)
    scales = random_scales(shape, rows, columns)
    stored = {"": values, "_scale": scales.reshape(scales.shape[:rank])}
    return stored, values.double() * spread(scales, shape, rows, columns)


def mxfp4(shape, blocks):
    nibbles = randint(0, 16, *shape)
    scales = randint(118, 124, *shape[:2], shape[2] // 32)
    values = pack(nibbles, torch.uint8)
    stored = {"": values.unflatten(-1, (-1, 16)) if blocks else values, "_scale": scales.byte()}
    signed = E2M1[nibbles % 8] * (1 - 2 * (nibbles // 8))
    return stored, signed * spread(2.0 ** (scales - 127), shape, 1, 32)


def nvfp4(shape):
    """Gate and up have different global scales, and the last expert is dead."""
    nibbles = randint(0, 16, *shape)
    scales = randint(0, 127, *shape[:2], shape[2] // 16).byte().view(torch.float8_e4m3fn)
    parts = 2 if shape == SHAPES["w13"] else 1
    overall = torch.tensor([[1, 3], [4, 2], [0, 0]])[:, :parts] / 2**14
    stored = {"": pack(nibbles, torch.uint8), "_scale": scales, "_global_scale": overall.squeeze(1)}
    signed = E2M1[nibbles % 8] * (1 - 2 * (nibbles // 8))
    factors = spread(overall[..., None], shape, shape[1] // parts, shape[2])
    return stored, signed * spread(scales, shape, 1, 16) * factors


def mxfp8(shape):
    values = randn(*shape, scale=3).to(torch.float8_e4m3fn)
    scales = randint(118, 124, *shape[:2], shape[2] // 32).byte().view(torch.float8_e8m0fnu)
    return {"": values, "_scale": scales}, values.double() * spread(scales, shape, 1, 32)


def int8(shape, columns):
    values = randint(-128, 128, *shape).to(torch.int8)
    scales = (random_scales(shape, 1, columns) / 16).bfloat16()
    return {"": values, "_scale": scales}, values * spread(scales, shape, 1, columns)


def int4(shape, columns, storage, dtype, zero_points=False):
    nibbles = randint(0, 16, *shape)
    scales = random_scales(shape, 1, columns).to(dtype)
    zeros = randint(0, 16, *scales.shape) if zero_points else torch.full(scales.shape, 8)
    stored = {"": pack(nibbles, storage), "_scale": scales}
    if zero_points:
        stored["_zeros"] = zeros.byte() if storage == torch.uint8 else pack(zeros.mT, storage).mT
    exact = (nibbles - spread(zeros, shape, 1, columns)) * spread(scales, shape, 1, columns)
    return stored, exact


FORMS = {
    "fp8_block": (lambda s: fp8(s, 128, 128), {}),
    "fp8_channel": (lambda s: fp8(s, 1, s[2]), {"dtype": torch.float16}),
    "fp8_tensor": (lambda s: fp8(s, s[1], s[2], rank=1), {}),
    "fp8_projection": (lambda s: fp8(s, INTERMEDIATE if s == SHAPES["w13"] else s[1], s[2], 2), {}),
    "mxfp4_blocks": (lambda s: mxfp4(s, blocks=True), {}),
    "mxfp4_rows": (lambda s: mxfp4(s, blocks=False), {}),
    "mxfp4_f16": (lambda s: mxfp4(s, blocks=False), {"dtype": torch.float16}),
    "nvfp4": (nvfp4, {}),
    "nvfp4_f16": (nvfp4, {"dtype": torch.float16}),
    "mxfp8": (mxfp8, {}),
    "int8_groups": (lambda s: int8(s, 32), {}),
    "int8_channel": (lambda s: int8(s, s[2]), {}),
    "int4_words": (lambda s: int4(s, 32, torch.int32, torch.bfloat16), {}),
    "int4_words_zeros": (lambda s: int4(s, 32, torch.int32, torch.float16, True), {}),
    "int4_bytes_zeros": (
        lambda s: int4(s, 128, torch.uint8, torch.float32, True),
        {"format": "int4", "group_size": 128},
    ),
}


def make(form):
    """The keywords of `load_experts`, and w13 and w2 in float64."""
    quantise, keywords = FORMS[form]
    exact = []
    for name, shape in SHAPES.items():
        stored, matrix = quantise(shape)
        keywords = keywords | {name + suffix: tensor for suffix, tensor in stored.items()}
        exact.append(matrix)
    return keywords, exact


def check(client, experts, exact):
    x = randn(TOKENS, HIDDEN, dtype=getattr(torch, experts.info.dtype))
    routing = client.topk_softmax(randn(TOKENS, EXPERTS), 2)
    out = client.fused_moe(x, experts, *routing)
    assert_near(out, reference.fused_moe(x, *exact, *routing), 1e-2)


@pytest.mark.parametrize("form", FORMS)
def test_experts_compute_what_their_tensors_stand_for(any_client, form):
    keywords, exact = make(form)
    experts = any_client.load_experts(**keywords)
    info = experts.info
    assert (info.format, info.hidden, info.intermediate) == (form.split("_")[0], 192, 160)
    f16 = form in ("fp8_channel", "mxfp4_f16", "nvfp4_f16", "int4_words_zeros")
    assert info.dtype == ("float16" if f16 else "bfloat16")
    plain = any_client.load_experts(*(matrix.bfloat16() for matrix in exact)).info
    assert plain.format == "plain"
    assert info.bytes < plain.bytes * (0.6 if info.format.endswith("8") else 0.4)
    check(any_client, experts, exact)


@pytest.mark.parametrize(
    ("form", "name"), [("int4_bytes_zeros", "w13_zeros"), ("mxfp4_rows", "w2_scale")]
)
def test_signed_bytes_are_refused_where_they_would_be_read_as_unsigned(client, form, name):
    keywords, _ = make(form)
    with pytest.raises(TypeError, match=name):
        client.load_experts(**keywords | {name: keywords[name].to(torch.int8)})


def test_numpy_holds_fp8_as_bytes(client):
    keywords, exact = make("fp8_block")
    arrays = {
        name: (tensor.view(torch.uint8) if name in SHAPES else tensor).numpy()
        for name, tensor in keywords.items()
    }
    with pytest.raises(expertd.Error, match=r"w13 is uint8, .*: give format"):
        client.load_experts(**arrays)
    check(client, client.load_experts(**arrays, format="fp8", dtype="float16"), exact)


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("fp8_block", {"w2_scale": None}, "w2_scale is missing"),
        ("fp8_block", {"w13_scale": torch.ones(3, 4, 2)}, "needs [3,3,2] by block"),
        ("fp8_block", {"format": "plain"}, "w13 is f8_e4m3fn, but must be f32, f16 or bf16"),
        ("fp8_block", {"format": "nf4"}, "format is 'nf4', but must be one of"),
        ("fp8_block", {"dtype": torch.int32}, "dtype is 'int32', but must be one of"),
        ("mxfp8", {"dtype": "float16"}, "MXFP8 weights need bf16"),
        ("nvfp4", {"w2_global_scale": None}, "w2_global_scale is missing"),
        ("mxfp4_rows", {"w2_zeros": torch.zeros(3, 192, 5).byte()}, "take no zero points"),
        ("int4_words", {"group_size": 64}, "groups of 64 columns need [3,320,3]"),
    ],
)
def test_tensors_that_disagree_are_refused(client, form, change, message):
    with pytest.raises(expertd.Error) as raised:
        client.load_experts(**make(form)[0] | change)
    assert raised.value.code == "INVALID_ARGUMENT"
    assert message in raised.value.message


@pytest.mark.parametrize(
    ("form", "name", "value", "message"),
    [
        ("fp8_block", "w2", torch.nan, "is nan, but FP8 weights must be finite"),
        ("fp8_block", "w13_scale", torch.inf, "is inf, but a scale must be finite in f32"),
        ("mxfp4_blocks", "w2_scale", 255, "is 255, which is MXFP4's NaN"),
        ("int4_words", "w2_scale", torch.nan, "is nan, but a scale must be finite in bf16"),
        ("int4_bytes_zeros", "w13_zeros", 16, "is 16, but a zero point must be from 0 to 15"),
    ],
)
def test_a_bad_value_is_named(client, form, name, value, message):
    keywords = make(form)[0]
    keywords[name][2, 1, 0] = value
    with pytest.raises(expertd.Error) as raised:
        client.load_experts(**keywords)
    assert raised.value.message == f"{name}[2,1,0] {message}"
