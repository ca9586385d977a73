"""The indexer under vLLM's and SGLang's names, with positional arguments as they pass them."""

import indexer_reference as reference
import pytest
import torch
from indexer_reference import FN, FNUZ, assert_same, assert_scores, ints, sums
from reference import randn

import expertd

pytest_plugins = ["indexer_fixtures"]


def winners(logits, starts, lengths, k):
    rows = zip(logits, starts, lengths, strict=True)
    return reference.top_k([row[start : start + length] for row, start, length in rows], k)


@pytest.mark.parametrize(("format", "limit"), [(FN, 448.0), (FNUZ, 224.0)])
@pytest.mark.parametrize("scales", ["rows", "columns", "rank 3"])
def test_per_token_group_fp8_quant(indexer, format, limit, scales):
    shape = (3, 2) if scales == "rank 3" else (6,)
    x, output_q = randn(*shape, 256, dtype=torch.bfloat16), indexer.full((*shape, 256), 0, format)
    output_s = indexer.full((*shape, 2), 7, torch.float32)
    if scales == "columns":
        output_s = indexer.full((2, 8), 7, torch.float32).T[:6]
    returned = indexer.client.vllm_ops.per_token_group_fp8_quant(
        indexer.put(x), output_q, output_s, 128, 1e-10, -limit, limit, True, False, False
    )
    assert returned is None
    expected = reference.quantize(x, format, ue8m0=True)
    assert_same(output_q, expected[0])
    assert_same(output_s, expected[1])


@pytest.mark.parametrize("scale_fmt", ["ue8m0", "UE8M0", None])
def test_indexer_k_quant_and_cache(indexer, scale_fmt):
    k, slots = randn(4, 128, dtype=torch.bfloat16), ints([70, -1, 0, -9], torch.int64)
    blank = torch.zeros(2, 64, 132, dtype=torch.uint8)
    cache = indexer.cache(blank)
    op = indexer.client.vllm_ops.indexer_k_quant_and_cache
    assert op(indexer.put(k), cache.blocks, indexer.put(slots), 128, scale_fmt) is None
    keys = reference.quantize_keys(k, ue8m0=scale_fmt == "ue8m0")
    assert_same(indexer.contents(cache), reference.store(blank, slots, *keys))


@pytest.mark.parametrize("dtype", [FN, FNUZ, torch.uint8, torch.int8])
def test_cp_gather_indexer_k_quant_cache(indexer, dtype):
    pages = indexer.pages([70, 0, 9])
    dst_k, dst_scale = (indexer.full((90, width), 7, torch.uint8) for width in (128, 4))
    returned = indexer.client.vllm_ops.cp_gather_indexer_k_quant_cache(
        pages.cache.blocks,
        dst_k.view(dtype),
        dst_scale,
        *indexer.put(pages.table, sums([70, 0, 9])),
    )
    assert returned is None
    assert_same(dst_k[:79], pages.keys.view(torch.uint8))
    assert_same(dst_scale[:79].view(torch.float32), pages.scales)
    assert (dst_k[79:] == 7).all() and (dst_scale[79:] == 7).all()


def test_fp8_mqa_logits(indexer):
    q, weights = reference.quantize(randn(3, 64, 128))[0], randn(3, 64)
    kv, kv_scales = reference.quantize_keys(randn(150, 128))
    window = ints([0, 0, 90]), ints([89, 90, 150])
    logits = indexer.client.vllm_ops.fp8_mqa_logits(
        *indexer.put(q, kv, kv_scales, weights, *window)
    )
    assert_scores(logits, reference.windowed(reference.scores(q, kv, kv_scales, weights), *window))


@pytest.mark.parametrize("format", [FN, FNUZ])
@pytest.mark.parametrize("context_lens", [[130, 0], [[129, 130], [0, 0]]])
def test_fp8_paged_mqa_logits(indexer, format, context_lens):
    pages = indexer.pages([130, 0], format=format)
    q, weights = reference.quantize(randn(2, 2, 32, 128), format)[0], randn(4, 32)
    blocks = pages.cache.blocks.unsqueeze(-2) if indexer.local else pages.cache.blocks
    given, *rest = indexer.put(q, weights, ints(context_lens), pages.table)
    for metadata in None, indexer.full((133, 2), 7):
        logits = indexer.client.vllm_ops.fp8_paged_mqa_logits(given, blocks, *rest, metadata, 1000)
        assert_scores(logits, pages.logits(q, weights, [129, 130, 0, 0], 1000))


@pytest.mark.parametrize("layout", ["padded", "transposed"])
def test_top_k_per_row_prefill(indexer, layout):
    """Only the first num_rows rows are read and written."""
    logits = indexer.put(randn(4, 512))[:, :300]
    logits = logits.T.contiguous().T if layout == "transposed" else logits
    starts, ends = indexer.put(ints([0, 100, 290, -1]), ints([100, 300, 295, 999]))
    indices = indexer.full((5, 20), 7)
    op = indexer.client.vllm_ops.top_k_per_row_prefill
    assert op(logits, starts, ends, indices, 3, *logits.stride(), 20) is None
    assert_same(indices[:3], winners(logits.cpu()[:3], [0, 100, 290], [100, 200, 5], 20))
    assert (indices[3:] == 7).all()


@pytest.mark.parametrize("seq_lens", [[300, 1], [[299, 300], [0, 1]]])
def test_top_k_per_row_decode(indexer, seq_lens):
    logits, indices = randn(4, 300), indexer.full((4, 20), 7)
    op = indexer.client.vllm_ops.top_k_per_row_decode
    assert op(indexer.put(logits), 2, indexer.put(ints(seq_lens)), indices, 4, 300, 1, 20) is None
    assert_same(indices, winners(logits, [0] * 4, [299, 300, 0, 1], 20))


def test_the_pitch_of_indices(indexer):
    logits, lengths = randn(3, 100), [100, 5, 70]
    expected = winners(logits, [0] * 3, lengths, 8)

    def run(indices):
        given, seq_lens = indexer.put(logits, ints(lengths))
        indexer.client.vllm_ops.top_k_per_row_decode(given, 1, seq_lens, indices, 3, 100, 1, 8)

    for shape in (3, 16), (48,):
        dense = indexer.full(shape, 7)
        run(dense)
        assert_same(dense.flatten()[:24].view(3, 8), expected)
        assert (dense.flatten()[24:] == 7).all()
    wide = indexer.full((3, 16), 7)
    run(wide[:, :8])
    assert_same(wide[:, :8], expected)
    assert (wide[:, 8:] == 7).all()
    with pytest.raises(expertd.Error, match="indices has 21 places, but needs 3 x 8"):
        run(indexer.full((3, 7), 7))


@pytest.mark.parametrize("name", ["persistent_topk", "cooperative_topk"])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_the_newer_decode_top_k(indexer, name, shape):
    logits, lengths, indices = randn(4, 900), [900, 0, 513, 100], indexer.full((4, 512), 7)
    given = indexer.put(logits, ints(lengths).view(shape))
    workspace = indexer.full((1024,), 0, torch.uint8)
    assert getattr(indexer.client.vllm_ops, name)(*given, indices, workspace, 512, 900) is None
    assert_same(indices, winners(logits, [0] * 4, lengths, 512))


def test_persistent_topk_ranks_nan_first(indexer):
    logits = torch.tensor([[torch.inf, 3, torch.nan, -torch.inf, -3e38, torch.nan, torch.nan]])
    given = indexer.put(logits, ints([6]))
    for expected in [2, 5], [0, 2, 5], [0, 1, 2, 4, 5]:
        indices = indexer.full((1, len(expected)), 7)
        indexer.client.vllm_ops.persistent_topk(*given, indices, None, len(expected), 6)
        assert indices.tolist() == [expected]
    assert given[0].isnan().sum() == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_top_k_of_16_bit_logits(indexer, dtype):
    vllm, sglang = indexer.client.vllm_ops, indexer.client.sglang_ops
    logits, lengths = indexer.put(randn(2, 512, dtype=dtype))[:, :300], indexer.put(ints([300, 90]))
    expected = winners(logits.cpu().float(), [0, 0], [300, 90], 20)
    zeros, table = indexer.put(ints([0, 0]), torch.arange(300, dtype=torch.int32).repeat(2, 1))
    for op in (
        lambda out: vllm.top_k_per_row_prefill(logits, zeros, lengths, out, 2, 512, 1, 20),
        lambda out: vllm.top_k_per_row_decode(logits, 1, lengths, out, 2, 512, 1, 20),
        lambda out: vllm.persistent_topk(logits, lengths, out, None, 20, 300),
        lambda out: sglang.deepseek_v4_topk_transform_512(logits, lengths, table, out, 1),
    ):
        op(indices := indexer.full((2, 20), 7))
        assert_same(indices, expected)
    assert_same(sglang.fast_topk_v2(logits, lengths, 20), expected)
    assert_same(sglang.fast_topk_transform_ragged_fused(logits, lengths, zeros, 20), expected)
    rows = indexer.put(sums([1, 1]))
    assert_same(sglang.fast_topk_transform_fused(logits, lengths, table, rows, 20), expected)


def test_bf16_head_weights(indexer):
    ops, pages = indexer.client.vllm_ops, indexer.pages([70])
    q, weights = reference.quantize(randn(1, 32, 128))[0], randn(1, 32, dtype=torch.bfloat16)
    expected = pages.logits(q[None], weights.float(), [70], 70)
    q, weights, length, table = indexer.put(q, weights, ints([70]), pages.table)
    keys = indexer.put(pages.keys, pages.scales)
    assert_scores(ops.fp8_mqa_logits(q, *keys, weights, 0 * length, length), expected)
    paged = ops.fp8_paged_mqa_logits(q[None], pages.cache, weights, length, table, None, 70)
    assert_scores(paged, expected)


@pytest.mark.parametrize("size", [32, 64])
def test_keys_shorter_than_128(indexer, size):
    """They quantise and score as they would with zeros after them."""
    ops, lengths, block = indexer.client.vllm_ops, [37, 0, 16], 16
    k, (table, count) = randn(53, size, dtype=torch.bfloat16), reference.block_table(lengths, block)
    slots = [
        reference.slots_of(r, torch.arange(n), block) for r, n in zip(table, lengths, strict=True)
    ]
    slots = torch.cat(slots).long()
    keys, scales = reference.quantize_keys(torch.nn.functional.pad(k, (0, 128 - size)), ue8m0=True)
    keys = keys[:, :size].contiguous()
    # Other layers' blocks lie between this cache's.
    memory = indexer.full((count, 2, block, 1, size + 4), 0xFF, torch.uint8)
    cache, given = memory[:, 1], indexer.put(table)
    skipped = indexer.put(torch.cat([k, 2 * k[:1]]), torch.cat([slots, ints([-1], torch.int64)]))
    ops.indexer_k_quant_and_cache(skipped[0], cache, skipped[1], size, "ue8m0")
    expected = torch.full((count, 2, block * (size + 4)), 0xFF, dtype=torch.uint8)
    for slot, key, scale in zip(slots.tolist(), keys, scales, strict=True):
        stored, place = expected[slot // block, 1], slot % block
        stored[place * size :][:size] = key.view(torch.uint8)
        stored[block * size + 4 * place :][:4] = scale.view(torch.uint8)
    assert_same(memory.flatten(2), expected)

    dst = indexer.full((55, size), 7, torch.uint8), indexer.full((55, 4), 7, torch.uint8)
    ops.cp_gather_indexer_k_quant_cache(cache, *dst, given, indexer.put(sums(lengths)))
    assert_same(dst[0][:53], keys.view(torch.uint8))
    assert_same(dst[1][:53].view(torch.float32), scales)
    assert all((part[53:] == 7).all() for part in dst)

    q, weights = randn(3, 2, 8, size).to(FN), randn(6, 8)
    rows = torch.full((6, 40), -torch.inf, dtype=torch.float64)
    for row, (first, length) in enumerate([(0, 36), (0, 37), (0, 0), (0, 0), (37, 15), (37, 16)]):
        own = (part[first : first + length] for part in (keys, scales))
        rows[row, :length] = reference.scores([q[row // 2, row % 2]], *own, [weights[row]])[0]
    q, weights = indexer.put(q, weights)

    def score(context_lens, table=given):
        context_lens = indexer.put(ints(context_lens))
        return ops.fp8_paged_mqa_logits(q, cache, weights, context_lens, table, None, 40)

    assert_scores(score(lengths), rows)
    assert_scores(score([[36, 37], [0, 0], [15, 16]]), rows)
    for refused, message in [
        (lambda: score([41, 0, 0]), r"context_lens\[0\] is 41, but must be from 0 to 40"),
        (lambda: score(lengths, given[:, :2]), "request 0's number of keys is 37"),
        (lambda: score(lengths, given * 0 - 1), r"block_table\[0,0\] is -1"),
        (lambda: ops.indexer_k_quant_and_cache(k, cache, slots + 999, size, ""), "slot_mapping"),
        (lambda: ops.indexer_k_quant_and_cache(k, cache, slots, 128, ""), "quant_block_size is"),
        (
            lambda: ops.cp_gather_indexer_k_quant_cache(cache, *dst, given, sums([0, 0, 56])),
            "is 56",
        ),
    ]:
        with pytest.raises(expertd.Error, match=message):
            refused()


def test_what_vllm_would_misread_is_refused(client):
    ops, cache = client.vllm_ops, client.indexer_cache(1)
    x, fp8, scales = randn(2, 128), torch.empty(2, 128, dtype=FN), torch.empty(2, 1)
    two, out = ints([1, 1]), torch.empty(2, 4, dtype=torch.int32)
    table, wide = ints([[0]]), torch.empty(2, 8, dtype=torch.uint8)
    for op, arguments, message in [
        (ops.indexer_k_quant_and_cache, (x, cache, two, 64, ""), "quant_block_size is 64, but"),
        (ops.indexer_k_quant_and_cache, (x, cache, two[:1], 128, ""), "slot_mapping has shape"),
        (ops.cp_gather_indexer_k_quant_cache, (cache, fp8, wide, table, sums([2])), "width is 8"),
        (ops.per_token_group_fp8_quant, (x, fp8, scales, 128, 1, -448, 240, True), "fp8_max is"),
        (ops.per_token_group_fp8_quant, (x, x, scales, 128, 1, -448, 448, True), "output_q's"),
        (ops.top_k_per_row_decode, (x, 1, two, out, 2, 64, 1, 4), "stride0 is 64, but must be 128"),
        (ops.top_k_per_row_decode, (x, 1, two, out, 3, 128, 1, 4), "logits has 2 rows, but 3"),
        (ops.top_k_per_row_decode, (x, 0, two, out, 2, 128, 1, 4), "next_n is 0"),
        (ops.top_k_per_row_prefill, (x, two, two * 129, out, 2, 128, 1, 4), r"row_ends\[0\] is"),
    ]:
        with pytest.raises(expertd.Error, match=f"INVALID_ARGUMENT: .*{message}"):
            op(*arguments)


@pytest.mark.parametrize("starts", [None, [7, 0, 900, 100]])
def test_sglangs_fast_top_k(indexer, starts):
    ops, score, lengths = indexer.client.sglang_ops, randn(4, 3100), [3000, 0, 2049, 30]
    places = winners(score, starts or [0] * 4, lengths, 2048)
    given, row_starts = indexer.put(score, ints(lengths)), starts and indexer.put(ints(starts))
    assert_same(ops.fast_topk_v2(*given, 2048, row_starts), places)

    offsets = ints([5, 6, 70000, 8])
    ragged = ops.fast_topk_transform_ragged_fused(*given, indexer.put(offsets), 2048, row_starts)
    assert_same(ragged, (places + offsets[:, None]).where(places >= 0, -1))

    table = reference.block_table([3000, 2049], 1)[0]
    paged = ops.fast_topk_transform_fused(
        *given, *indexer.put(table, sums([1, 3])), 2048, row_starts
    )
    expected = table[[0, 1, 1, 1]].gather(1, places.clamp(min=0).long())
    assert_same(paged, expected.where(places >= 0, -1))


@pytest.mark.parametrize("with_raw", [False, True])
def test_sglangs_deepseek_v4_top_k(indexer, with_raw):
    scores, lengths = randn(3, 1500), [1500, 0, 40]
    table, places = reference.block_table(lengths, 64)[0], winners(scores, [0] * 3, lengths, 512)
    page_indices, raw = indexer.full((3, 512), 7), indexer.full((3, 512), 7)
    returned = indexer.client.sglang_ops.deepseek_v4_topk_transform_512(
        *indexer.put(scores, ints(lengths), table), page_indices, 64, raw if with_raw else None
    )
    assert returned is None
    slots = [reference.slots_of(*row, 64) for row in zip(table, places, strict=True)]
    assert_same(page_indices, torch.stack(slots).int())
    assert_same(raw, places if with_raw else torch.full_like(places, 7))
