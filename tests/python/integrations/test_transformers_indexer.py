"""from_pretrained's indexers, against the stock model at contexts of several times K."""

import copy
import dataclasses
import functools
import os
import signal

import pytest
import torch
import transformers
from families import CASES, make_model, save_as_published
from reference import assert_near
from transformers_models import MORE_CASES

import expertd
from expertd.integrations.transformers import _selector
from expertd.transformers import from_pretrained

TOLERANCE = 1e-4
TOKENS = torch.randint(3, 32, (3, 88), generator=torch.Generator().manual_seed(0))
PROMPT = 77
# With few heads, many keys would tie at a score of 0. Larger weights make the selection matter.
SMALL_K = {"index_n_heads": 24, "index_topk": 16, "initializer_range": 0.1}
SHARED = {"indexer_types": ["full", "full", "shared"]}
FAMILIES = {
    "deepseek-v3.2": SMALL_K,
    "glm-5": SMALL_K | SHARED,
    "a.x-k2": SMALL_K | {"index_head_dim": 96},
    "hy-v4": SMALL_K,
    "glm-5-next": SMALL_K | SHARED | {"index_kpool": 4},
    "deepseek-v4": SMALL_K
    | {"index_topk": 4, "sliding_window": 8, "layer_types": ["compressed_sparse_attention"] * 3},
    "minimax-m3": {
        "index_n_heads": 2,
        "index_block_size": 5,
        "index_topk_blocks": 3,
        "initializer_range": 0.1,
        "layer_types": ["minimax_m3_sparse"] * 3,
    },
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("indexers")


@pytest.fixture(scope="module")
def saved(root):
    """Gives a family's stock model in f32, and its folder."""

    @functools.cache
    def save(name):
        case = (CASES | MORE_CASES)[name]
        case = dataclasses.replace(case, settings=case.settings | FAMILIES[name])
        stock = make_model(case, runnable=True)
        folder = save_as_published(stock, case, root / name)
        return stock.float(), folder

    return save


@pytest.fixture(scope="module")
def daemon(root):
    """It rounds nothing to bf16, so no token goes to another expert than in the stock model."""
    flags = [f"--model_root={root}", "--dtype=f32"]
    with expertd.launch(devices="cpu", flags=flags, listen=["127.0.0.1:0"]) as client:
        yield client


@pytest.fixture(scope="module")
def models(saved, daemon):
    """Gives a family's stock model, and the same on the daemon."""

    @functools.cache
    def load(name, client=daemon, **options):
        stock, folder = saved(name)
        if name not in [model.name for model in daemon.models()]:
            daemon.load_model(name)
        return stock, from_pretrained(folder, client, dtype=torch.float32, **options)

    return load


@pytest.fixture
def sent(monkeypatch):
    """For each call of `indexer_select`, the number of keys that it stored."""
    counts, select = [], expertd.Client.indexer_select

    def counting(*args, k, **options):
        counts.append(0 if k is None else len(k))
        return select(*args, k=k, **options)

    monkeypatch.setattr(expertd.Client, "indexer_select", counting)
    return counts


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def new_cache(model):
    return transformers.DynamicCache(config=model.config)


def in_steps(model, ends=(9, 50, PROMPT, 78, 79, 80, 81, 88), mask=None, cache=None):
    """The logits of TOKENS. The first step is shorter than K."""
    cache, logits = new_cache(model) if cache is None else cache, []
    for first, end in zip((0, *ends), ends, strict=False):
        options = {} if mask is None else {"attention_mask": mask[:, :end].to(model.device)}
        tokens = TOKENS[:, first:end].to(model.device)
        logits.append(model(tokens, past_key_values=cache, **options).logits)
    return torch.cat(logits, dim=1).float().cpu()


def padding():
    """On the left, in the middle, and on the right of a prompt that is then continued."""
    mask = torch.ones_like(TOKENS)
    mask[0, :23] = mask[1, 30:37] = mask[2, 66:PROMPT] = 0
    return mask


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, models, sent):
    stock, model = models(name)
    expected = stock(TOKENS, use_cache=False).logits
    assert_near(model(TOKENS, use_cache=False).logits, expected, TOLERANCE)
    assert sent
    real = padding().bool()
    expected = in_steps(stock, mask=padding())
    assert_near(in_steps(model, mask=padding())[real], expected[real], TOLERANCE)


@pytest.mark.parametrize("name", FAMILIES)
def test_other_keys_would_give_other_logits(name, models, monkeypatch):
    stock, model = models(name)
    select = expertd.Client.indexer_select
    monkeypatch.setattr(
        expertd.Client,
        "indexer_select",
        lambda client, q, *args, **options: select(client, q.flip(-1), *args, **options),
    )
    expected = stock(TOKENS[:1]).logits
    assert (model(TOKENS[:1]).logits - expected).norm() > 100 * TOLERANCE * expected.norm()


@pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4", "minimax-m3"])
def test_a_step_sends_only_its_new_keys(name, models, sent):
    stock, model = models(name)
    ends = (PROMPT, 78, 79, 80)
    assert_near(in_steps(model, ends), in_steps(stock, ends), TOLERANCE)
    new = [19, 0, 0, 1] if name == "deepseek-v4" else [PROMPT, 1, 1, 1]
    assert sent == [len(TOKENS) * count for count in new for _ in range(3)]


def crop_and_select(cache):
    cache.crop(-20)
    cache.batch_select_indices(slice(0, 1))
    cache.batch_repeat_interleave(3)


def write_in_place(cache):
    cache.layers[0].indexer_keys.neg_()


@pytest.mark.parametrize(
    ("change", "keys_sent"),
    [
        (lambda cache: cache.crop(-20), 4),
        (lambda cache: cache.reorder_cache(torch.tensor([2, 2, 0])), PROMPT + 4),
        (crop_and_select, PROMPT - 20 + 4),
        (write_in_place, PROMPT + 4),
        (copy.deepcopy, PROMPT + 4),
    ],
)
def test_a_changed_cache(change, keys_sent, models, sent):
    def continued(model):
        cache = model(TOKENS[:, :PROMPT]).past_key_values
        cache = change(cache) or cache
        sent.clear()
        return model(TOKENS[:, -4:], past_key_values=cache).logits

    expected, actual = map(continued, models("glm-5"))
    assert_near(actual, expected, TOLERANCE)
    assert sent[0] == len(TOKENS) * keys_sent


def test_keys_of_a_step_that_failed_its_check_are_sent_again(models, sent, monkeypatch):
    def fail(client):
        raise expertd.Error("UNAVAILABLE", "a call has failed")

    model = models("glm-5")[1]
    with torch.no_grad():
        cache = model(TOKENS[:, :PROMPT]).past_key_values
        with monkeypatch.context() as patch, pytest.raises(expertd.Error, match="has failed"):
            patch.setattr(expertd.Client, "check", fail)
            model(TOKENS[:, PROMPT : PROMPT + 1], past_key_values=cache)
        cache.crop(-1)
        sent.clear()
        model(TOKENS[:, PROMPT : PROMPT + 1], past_key_values=cache)
    assert sent[0] == len(TOKENS) * (PROMPT + 1)


@pytest.mark.parametrize("prompt_mode", [torch.inference_mode, torch.no_grad])
def test_a_cache_that_is_written_in_inference_mode(prompt_mode, models):
    def continued(model):
        with prompt_mode():
            cache = model(TOKENS[:, :PROMPT]).past_key_values
        with torch.inference_mode():
            write_in_place(cache)
            return model(TOKENS[:, -4:], past_key_values=cache).logits

    expected, actual = map(continued, models("glm-5"))
    assert_near(actual, expected, TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, {"cache_implementation": "static"}],
    ids=str,
)
def test_generate(options, models):
    rows = slice(1 if "prompt_lookup_num_tokens" in options else 2)
    options = options | {"attention_mask": padding()[rows, :PROMPT], "max_new_tokens": 6}
    expected, actual = (
        model.generate(TOKENS[rows, :PROMPT], min_new_tokens=6, **options)
        for model in models("deepseek-v3.2")
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", ["glm-5", "glm-5-next", "minimax-m3"])
def test_a_static_cache(name, models):
    with torch.inference_mode():
        expected, actual = (
            in_steps(model, (PROMPT, 78, 88), cache=transformers.StaticCache(model.config, 100))
            for model in models(name)
        )
    assert_near(actual, expected, TOLERANCE)


def test_packed_sequences_and_a_mask_of_the_callers(models):
    stock, model = models("deepseek-v3.2")
    mask = torch.rand(3, 1, 88, 88, generator=torch.Generator().manual_seed(0))
    for options in (
        {"position_ids": torch.arange(88).expand(3, -1) % 50, "use_cache": False},
        {"attention_mask": mask < 0.6},
        {"attention_mask": mask.log()},
    ):
        assert_near(model(TOKENS, **options).logits, stock(TOKENS, **options).logits, TOLERANCE)


def test_long_steps_go_in_several_calls_over_tcp(models, daemon, sent, monkeypatch):
    monkeypatch.setattr(_selector, "_CALL_BYTES", 50_000)
    with expertd.connect(daemon.addresses[1]) as client:
        stock, model = models("glm-5", client, indexer="exact")
        assert_near(model(TOKENS).logits, stock(TOKENS).logits, TOLERANCE)
        assert max(sent) < TOKENS.numel()
        sent.clear()
        models("glm-5", client)[1](TOKENS)
        assert not sent  # Unasked, the queries do not cross a network.


@pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4", "glm-5-next", "minimax-m3"])
def test_in_bf16_nothing_is_quantised(name, saved, device, sent):
    (_, folder), ends = saved(name), (PROMPT, 78, 88)
    with expertd.launch(devices=device, model=folder) as client:
        # transformers would leave DeepSeek-V4's norms in f32, which its bf16 projections refuse.
        own, exact, auto = (
            in_steps(from_pretrained(folder, client, indexer=mode).to(device, torch.bfloat16), ends)
            for mode in ("off", "exact", "auto")
        )
    assert sent
    assert_near(exact, own, 1e-3)
    assert_near(auto, own, 1e-3)


@pytest.mark.parametrize(("mode", "least"), [("fp8", 0.95), ("mxfp4", 0.85)])
def test_quantised_keys_select_mostly_the_same(mode, least, models):
    def selected(model):
        found = []
        indexer = model.model.layers[0].self_attn.indexer
        with indexer.register_forward_hook(lambda module, args, out: found.append(out)):
            model(TOKENS)
        return torch.zeros(3, 88, 88).scatter(-1, found[0].long(), 1)[:, 48:]

    exact, quantised = map(selected, models("deepseek-v3.2", indexer=mode))
    assert least <= (exact * quantised).sum() / exact.sum() < 1


@pytest.mark.slow
def test_a_compiled_step_between_others(models, sent):
    stock, model = models("glm-5")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    cache = model(TOKENS[:, :PROMPT]).past_key_values
    compiled(TOKENS[:, PROMPT:80], past_key_values=cache)
    actual = model(TOKENS[:, 80:], past_key_values=cache).logits
    assert_near(actual, stock(TOKENS).logits[:, 80:], TOLERANCE)
    assert sent == [len(TOKENS) * count for count in (PROMPT, PROMPT, 88, 88)]


def test_a_cache_outlives_a_restart(saved, tmp_path):
    stock, folder = saved("glm-5")
    options = {"devices": "cpu", "model": folder, "flags": "--dtype=f32"}
    address = f"unix:{tmp_path}/s"
    with expertd.launch(listen=address, **options) as first:
        client = expertd.connect(address)
        model = from_pretrained(folder, client, dtype=torch.float32)
        cache = model(TOKENS[:, :PROMPT]).past_key_values
        os.kill(first.pid, signal.SIGKILL)
    with pytest.raises(expertd.Error, match="UNAVAILABLE"):
        client.check_health()
    with expertd.launch(listen=address, **options), client:
        actual = model(TOKENS[:, PROMPT:], past_key_values=cache).logits
    assert_near(actual, stock(TOKENS).logits[:, PROMPT:], TOLERANCE)


def test_what_is_refused(models, sent):
    with pytest.raises(expertd.Error, match="indexer is 'int4', but must be one of 'auto', "):
        models("glm-5", indexer="int4")
    with pytest.raises(expertd.Error, match="its index_topk is 9000, but the limit is 8192"):
        models("glm-5", indexer="exact", index_topk=9000)
    for options in {"index_topk": 9000}, {"indexer": "off"}:
        models("glm-5", **options)[1](TOKENS)
    assert not sent
