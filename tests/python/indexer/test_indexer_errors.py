"""A bad index or argument fails its own call, by name, and the daemon goes on."""

import indexer_reference as reference
import numpy as np
import pytest
import torch
from indexer_reference import FN, assert_same, ints, sums
from reference import randn

import expertd

pytest_plugins = ["indexer_fixtures"]


def good_arguments(indexer, op):
    """For two requests, of 100 and 70 keys, in a cache of 5 blocks."""
    pages = indexer.pages([100, 70])
    q, weights = reference.quantize(randn(2, 32, 128))[0], randn(2, 32)
    paged = {"cache": pages.cache, "block_table": pages.table}
    new_keys = {"k": randn(2, 128), "slot_mapping": ints([-1, -1], torch.int64)}
    windows = {"row_starts": ints([0, 100]), "row_ends": ints([100, 170])}
    scored = {"q": q, "weights": weights, "seq_lens": ints([100, 70])}
    logits = {"logits": randn(2, 170), "top_k": 8}
    arguments = {
        "per_token_group_quant": {"x": randn(2, 128)},
        "indexer_k_quant_and_cache": {"cache": pages.cache, **new_keys},
        "gather_indexer_k_quant_cache": {**paged, "cu_seq_lens": sums([100, 70])},
        "fp8_mqa_logits": {
            "q": q,
            "keys": pages.keys,
            "key_scales": pages.scales[:, 0],
            "weights": weights,
            **windows,
        },
        "fp8_paged_mqa_logits": {**paged, **scored, "q": q[:, None]},
        "top_k_per_row_prefill": logits | windows,
        "top_k_per_row_decode": {
            **logits,
            "seq_lens": ints([100, 70]),
            "block_table": pages.table,
            "block_size": 64,
        },
        "indexer_select": {**paged, **scored, **new_keys, "cu_seq_lens": sums([1, 1]), "top_k": 8},
    }[op]
    return pages, {
        name: indexer.put(value) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }


def results(returned):
    parts = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
    return [part.cpu() for part in parts]


@pytest.mark.parametrize(
    ("op", "name", "position", "value", "limit"),
    [
        ("indexer_k_quant_and_cache", "slot_mapping", (1,), 320, "the cache has 320 slots"),
        ("indexer_k_quant_and_cache", "slot_mapping", (0,), 1 << 40, "the cache has 320 slots"),
        ("indexer_k_quant_and_cache", "slot_mapping", (1,), -2, "the cache has 320 slots"),
        ("gather_indexer_k_quant_cache", "block_table", (1, 1), 5, "the cache has 5 blocks"),
        ("gather_indexer_k_quant_cache", "cu_seq_lens", (1,), -1, "it must rise from 0"),
        ("gather_indexer_k_quant_cache", "cu_seq_lens", (2,), 293, "it must rise from 0"),
        ("gather_indexer_k_quant_cache", "cu_seq_lens", (2,), -1, "must be from 0"),
        ("fp8_mqa_logits", "row_starts", (0,), -1, "there are 170 keys"),
        ("fp8_mqa_logits", "row_ends", (1,), 171, "there are 170 keys"),
        ("fp8_paged_mqa_logits", "block_table", (0, 1), -1, "the cache has 5 blocks"),
        ("fp8_paged_mqa_logits", "seq_lens", (1,), 193, "logits has 192 columns"),
        ("top_k_per_row_prefill", "row_starts", (1,), -5, "logits has 170 columns"),
        ("top_k_per_row_prefill", "row_ends", (0,), 171, "logits has 170 columns"),
        ("top_k_per_row_decode", "seq_lens", (1,), 2**31 - 1, "logits has 170 columns"),
        ("top_k_per_row_decode", "block_table", (1, 0), -1, "a block must be from 0"),
        ("indexer_select", "slot_mapping", (1,), 320, "the cache has 320 slots"),
        ("indexer_select", "block_table", (1, 1), 2**31 - 1, "the cache has 5 blocks"),
        ("indexer_select", "seq_lens", (0,), 193, "a request may have 192 tokens"),
        ("indexer_select", "cu_seq_lens", (2,), 3, "it must rise from 0 to at most 2"),
    ],
)
def test_a_bad_index(indexer, op, name, position, value, limit):
    pages, arguments = good_arguments(indexer, op)
    call, contents = getattr(indexer.client, op), indexer.contents(pages.cache).clone()
    before = results(call(**arguments))
    spoilt = arguments[name].clone()
    spoilt[position] = value
    with pytest.raises(expertd.Error) as raised:
        call(**arguments | {name: spoilt})
    assert raised.value.code == "INVALID_ARGUMENT"
    place = ",".join(map(str, position))
    assert raised.value.message.startswith(f"{name}[{place}] is {value}, but {limit}")
    assert_same(indexer.contents(pages.cache), contents)
    for after, expected in zip(results(call(**arguments)), before, strict=True):
        assert_same(after, expected)


def test_a_bad_slot_spoils_no_other(indexer):
    k, blank = randn(3, 128), torch.zeros(1, 4, 132, dtype=torch.uint8)
    cache = indexer.cache(blank)
    with pytest.raises(expertd.Error, match=r"slot_mapping\[1\] is 4, but the cache has 4 slots"):
        indexer.client.indexer_k_quant_and_cache(indexer.put(k), cache, ints([3, 4, 0]))
    expected = reference.store(blank, ints([3, -1, 0]), *reference.quantize_keys(k))
    assert_same(indexer.contents(cache), expected)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("per_token_group_quant", {"group_size": 0}, "group_size is 0, but must be from 1"),
        ("per_token_group_quant", {"group_size": 48}, "does not divide the 128 columns of x"),
        ("per_token_group_quant", {"dtype": "fp8"}, "dtype is 'fp8', but must be one of"),
        ("per_token_group_quant", {"x": randn(128)}, "x has shape [128], but needs rank 2"),
        ("indexer_k_quant_and_cache", {"k": randn(3, 128)}, "slot_mapping has shape [2], but"),
        ("indexer_k_quant_and_cache", {"k": randn(2, 64)}, "k has shape [2,64], but needs"),
        ("gather_indexer_k_quant_cache", {"cu_seq_lens": sums([1])}, "cu_seq_lens has shape [2]"),
        ("fp8_mqa_logits", {"keys": randn(170, 128)}, "keys is f32, but must be f8_e4m3fn"),
        ("fp8_mqa_logits", {"max_keys": 100}, "logits has shape [2,100], but needs [2,170]"),
        ("fp8_mqa_logits", {"max_keys": 99, "relative": True}, "a window may span 99"),
        ("fp8_paged_mqa_logits", {"max_keys": 1 << 40}, "must be from 0 to 2097152"),
        ("fp8_paged_mqa_logits", {"max_keys": 9, "out": randn(2, 8)}, "but max_keys is 9"),
        ("top_k_per_row_prefill", {"top_k": 8193}, "top_k is 8193, but must be from 1 to 8192"),
        ("top_k_per_row_prefill", {"top_k": -1}, "top_k is -1, but must be from 1 to 8192"),
        ("top_k_per_row_prefill", {"out": ints([[0], [0]])}, "[2,1], but top_k is 8"),
        ("top_k_per_row_prefill", {"row_ends": None}, "row_ends is missing"),
        ("top_k_per_row_decode", {"next_n": 3}, "does not divide the 2 rows of logits"),
        ("top_k_per_row_decode", {"block_size": 0}, "block_size is 0, but must be from 1"),
        ("indexer_select", {"slot_mapping": None}, "slot_mapping is missing"),
        ("indexer_select", {"tokens_per_key": 0}, "tokens_per_key is 0, but must be from 1"),
        ("indexer_select", {"max_keys": 99}, "seq_lens[0] is 100, but a request may have 99"),
        ("indexer_select", {"q": randn(2, 32, 64).to(FN)}, "q has shape [2,32,64], but needs"),
        ("indexer_select", {"mask": randn(3, 100)}, "mask has shape [3,100], but needs [2,100]"),
        ("indexer_select", {"row_ends": ints([101, 0])}, "row_ends[0] is 101, but it must not"),
        ("indexer_select", {"local_blocks": 1}, "local_blocks need a sparse_block_size"),
        ("indexer_select", {"sparse_block_size": -1}, "sparse_block_size is -1, but must be"),
        ("indexer_select", {"sparse_block_size": 8, "translate": True}, "translate cannot go"),
    ],
)
def test_a_bad_argument(indexer, op, change, message):
    with pytest.raises(expertd.Error, match="INVALID_ARGUMENT") as raised:
        getattr(indexer.client, op)(**good_arguments(indexer, op)[1] | change)
    assert message in raised.value.message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_blocks": 0}, "INVALID_ARGUMENT: num_blocks is 0, but must be from 1 to 33554432"),
        ({"block_size": 4097}, "INVALID_ARGUMENT: block_size is 4097, but must be from 1 to 4096"),
        ({"key_size": 64}, "INVALID_ARGUMENT: key_size is 64, but must be one of 128, "),
        ({"format": torch.uint8}, "INVALID_ARGUMENT: format is 'uint8', but must be one of"),
        ({"block_size": 8, "preshuffled": True}, "INVALID_ARGUMENT: block_size is 8, but .* 16"),
        ({"device": "cuda:9"}, "NOT_FOUND: .*cuda:9"),
    ],
)
def test_a_bad_cache(client, change, message):
    with pytest.raises(expertd.Error, match=message):
        client.indexer_cache(**{"num_blocks": 1} | change)


def test_numpy_has_no_fp8(client):
    with pytest.raises(TypeError, match="x must be a torch tensor"):
        client.per_token_group_quant(np.zeros((1, 128), np.float32))
