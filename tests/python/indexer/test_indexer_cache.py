"""Quantisation, and the cache: its bytes, its two ops, and where it may lie."""

import gc

import indexer_reference as reference
import numpy as np
import pytest
import torch
from indexer_reference import FN, FNUZ, assert_same, ints, sums
from reference import randn

import expertd

pytest_plugins = ["indexer_fixtures"]


def blank(*shape):
    return torch.full(shape, 0xA5, dtype=torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("format", [FN, FNUZ])
@pytest.mark.parametrize("ue8m0", [False, True])
def test_per_token_group_quant(indexer, dtype, format, ue8m0):
    x = randn(9, 384, dtype=dtype)
    x[2, :128], x[3] = 0, x[3] * 1e-6
    values, scales = indexer.client.per_token_group_quant(indexer.put(x), dtype=format, ue8m0=ue8m0)
    assert values.device == scales.device == torch.device(indexer.device)
    expected = reference.quantize(x, format, ue8m0=ue8m0)
    assert_same(values, expected[0])
    assert_same(scales, expected[1])


def test_per_token_group_quant_options(indexer):
    x = randn(5, 200)
    values, scales = indexer.client.per_token_group_quant(
        indexer.put(x)[:, 8:104], group_size=32, epsilon=2.5, transposed_scales=True
    )
    expected = reference.quantize(x[:, 8:104], group=32, epsilon=2.5)
    assert_same(values, expected[0])
    assert_same(scales, expected[1].T)


def test_scales_of_zeros(indexer):
    zeros = indexer.put(torch.zeros(1, 128))
    assert indexer.client.per_token_group_quant(zeros, ue8m0=True)[1].item() == 2**-33
    cache = indexer.cache(blank(1, 1, 132))
    indexer.client.indexer_k_quant_and_cache(zeros, cache, indexer.put(ints([0])), ue8m0=True)
    assert indexer.contents(cache).numpy().tobytes() == bytes(128) + bytes.fromhex("00008034")


@pytest.mark.parametrize(
    ("format", "ue8m0", "scale", "values"),
    [
        (FN, True, "0000003c", "7cf06880"),
        (FN, False, "b76ddb3b", "7ef16a80"),
        (FNUZ, True, "0000803c", "7cf06800"),
    ],
)
def test_the_worked_example(indexer, format, ue8m0, scale, values):
    k = torch.zeros(1, 128, dtype=torch.bfloat16)
    k[0, :4] = torch.tensor([3, -1, 0.53125, -(2**-20)])
    cache = indexer.cache(blank(2, 64, 132), format)
    k, slots = indexer.put(k, ints([70], torch.int64))
    indexer.client.indexer_k_quant_and_cache(k, cache, slots, ue8m0=ue8m0)
    expected = bytearray(b"\xa5" * 2 * 8448)
    expected[9216 : 9216 + 128] = bytes.fromhex(values) + bytes(124)
    expected[16664:16668] = bytes.fromhex(scale)
    assert indexer.contents(cache).numpy().tobytes() == expected


@pytest.mark.parametrize(
    ("block_size", "size", "format", "preshuffled"),
    [(64, 128, FN, False), (1, 128, FN, False), (7, 384, FN, False), (32, 256, FNUZ, True)],
)
def test_store_and_gather(indexer, block_size, size, format, preshuffled):
    lengths = [70, 0, 1, 129]
    table, count = reference.block_table(lengths, block_size)
    positions = (torch.arange(length) for length in lengths)
    slots = torch.cat(
        [reference.slots_of(*pair, block_size) for pair in zip(table, positions, strict=True)]
    )
    k = randn(len(slots), size, dtype=torch.bfloat16)
    before = blank(count, block_size, size + size // 32)
    cache = indexer.cache(before, format, preshuffled)

    assert indexer.client.indexer_k_quant_and_cache(indexer.put(k), cache, slots) is None
    values, scales = reference.quantize_keys(k, format)
    assert_same(
        indexer.contents(cache), reference.store(before, slots, values, scales, preshuffled)
    )

    table, starts = indexer.put(table, sums(lengths))
    gathered = indexer.client.gather_indexer_k_quant_cache(cache, table, starts)
    assert gathered[0].device == gathered[1].device == table.device
    assert_same(gathered[0], values)
    assert_same(gathered[1], scales)


def test_a_slot_of_minus_one_is_skipped_and_the_later_token_wins(indexer):
    k, before = randn(5, 128, dtype=torch.float16), blank(2, 4, 132)
    cache = indexer.cache(before)
    given, slots = indexer.put(k, ints([3, -1, 6, 3, -1]))
    indexer.client.indexer_k_quant_and_cache(given, cache, slots)
    expected = reference.store(before, ints([-1, -1, 6, 3, -1]), *reference.quantize_keys(k))
    assert_same(indexer.contents(cache), expected)


def test_gather_keeps_surplus_rows(indexer):
    pages = indexer.pages([5, 66])
    out = indexer.full((80, 128), 7, torch.uint8), indexer.full((80, 1), 7, torch.float32)
    table, starts = indexer.put(pages.table, sums([5, 66]))
    assert indexer.client.gather_indexer_k_quant_cache(pages.cache, table, starts, out=out) is out
    assert_same(out[0][:71], pages.keys.view(torch.uint8))
    assert_same(out[1][:71], pages.scales)
    assert (out[0][71:] == 7).all() and (out[1][71:] == 7).all()


def test_one_layer_of_a_cache_that_holds_several(indexer_daemon, device):
    """The pitch is odd, and so is the first byte's address."""
    layers = indexer_daemon.empty((3, 3 * 8448 + 5), torch.uint8, device).fill_(0xA5)
    layer = layers[:, 8449 : 8449 + 8448].unflatten(1, (64, 132))
    k, slots = randn(130, 128, dtype=torch.bfloat16), torch.arange(130)
    indexer_daemon.indexer_k_quant_and_cache(k, layer, slots)
    values, scales = reference.quantize_keys(k)
    expected = blank(*layers.shape)
    expected[:, 8449 : 8449 + 8448] = reference.store(
        blank(3, 64, 132), slots, values, scales
    ).flatten(1)
    assert_same(layers, expected)
    gathered = indexer_daemon.gather_indexer_k_quant_cache(layer, ints([[0, 1, 2]]), sums([130]))
    assert_same(gathered[0], values)
    assert_same(gathered[1], scales)


def test_numpy_with_a_cache_in_the_daemon(indexer):
    cache, report = indexer.client.indexer_cache(2, 16), expertd.Report()
    assert (cache.blocks.shape, cache.blocks.device) == ((2, 16, 132), indexer.device)
    assert not cache.blocks.read().any()
    k = randn(20, 128, dtype=torch.float16)
    indexer.client.indexer_k_quant_and_cache(k.numpy(), cache, np.arange(20), report=report)
    assert report.device == indexer.device
    gathered = indexer.client.gather_indexer_k_quant_cache(
        cache.blocks, np.int32([[0, 1]]), np.int32([0, 20])
    )
    assert all(isinstance(array, np.ndarray) for array in gathered)
    values, scales = reference.quantize_keys(k)
    assert_same(gathered[0], values.view(torch.uint8))
    assert_same(gathered[1], scales)


def test_remote_blocks_are_read_and_written_by_range(indexer):
    blocks = indexer.client.indexer_cache(5, 2).blocks
    given = np.random.default_rng(0).integers(1, 256, (4, 2, 132), np.uint8)
    blocks.write(given[::2], 1)
    blocks.write(indexer.put(torch.from_numpy(given[3:])), first=4)
    zeros = np.zeros_like(given[0])
    np.testing.assert_array_equal(blocks.read(), [zeros, given[0], given[2], zeros, given[3]])
    np.testing.assert_array_equal(blocks.read(2, 1), given[2:3])
    assert blocks.read(5).shape == (0, 2, 132)
    for call, message in [
        (lambda: blocks.read(-1), "first is -1, but must be from 0 to 5"),
        (lambda: blocks.write(given, 2), "the number of blocks is 4, but must be from 0 to 3"),
        (lambda: blocks.write(given[:, :1]), r"\[4, 1, 132\], but must be uint8 \[any, 2, 132\]"),
    ]:
        with pytest.raises(expertd.Error, match=message):
            call()


def test_a_cache_in_the_daemon_is_freed_with_its_object():
    with expertd.launch(devices="cpu", flags=["--max_lease_mib=1"]) as client:
        cache = client.indexer_cache(100)
        with pytest.raises(expertd.Error, match="RESOURCE_EXHAUSTED"):
            client.indexer_cache(100)
        del cache
        gc.collect()
        # This leaves idle staging regions, which give way.
        client.topk_softmax(np.zeros((1024, 128), np.float32), 1)
        cache = client.indexer_cache(100)
    with pytest.raises(expertd.Error, match="FAILED_PRECONDITION"):
        cache.blocks.read()


def test_a_cache_outside_a_region_is_refused_by_every_op(indexer):
    client, cache = indexer.client, indexer.put(blank(1, 64, 132))
    k, q, weights = indexer.put(randn(1, 128), randn(1, 32, 128).to(FN), randn(1, 32))
    table, starts, one = indexer.put(ints([[0]]), sums([1]), ints([1]))
    for call in [
        lambda: client.indexer_k_quant_and_cache(k, cache, one),
        lambda: client.gather_indexer_k_quant_cache(cache, table, starts),
        lambda: client.fp8_paged_mqa_logits(q[None], cache, weights, one, table),
        lambda: client.indexer_select(q, weights, cache, table, starts, one, 4),
        lambda: client.vllm_ops.indexer_k_quant_and_cache(k, cache, one, 128, "ue8m0"),
    ]:
        with pytest.raises(expertd.Error, match=r"INVALID_ARGUMENT: cache .*Client.indexer_cache"):
            call()
    assert (cache == 0xA5).all()


def test_another_clients_cache_is_refused(indexer, indexer_daemon, device):
    own = indexer.client.indexer_cache(1)
    for foreign, message in [
        (indexer_daemon.indexer_cache(1), "NOT_FOUND: cache belongs to another client"),
        (indexer_daemon.empty((1, 64, 132), torch.uint8, device), "not in a region of this client"),
    ]:
        with pytest.raises(expertd.Error, match=message):
            indexer.client.indexer_k_quant_and_cache(randn(1, 128), foreign, ints([0]))
    assert not own.blocks.read().any()


def test_a_cache_never_moves_between_devices(cuda):
    with expertd.launch(devices=[cuda, "cpu"]) as client:
        k, slots, report = randn(1, 128), ints([0]), expertd.Report()
        for home, other in (cuda, "cpu"), ("cpu", cuda):
            cache = client.indexer_cache(1, device=home)
            with pytest.raises(expertd.Error, match=f"but the call runs on {other}"):
                client.indexer_k_quant_and_cache(k, cache, slots, device=other)
            assert not cache.blocks.read().any()
            client.indexer_k_quant_and_cache(k, cache, slots, report=report)
            assert report.device == home
        with pytest.raises(expertd.Error, match="cache is in a region of host memory"):
            client.indexer_k_quant_and_cache(k, client.empty((1, 64, 132), np.uint8), slots)
