"""vLLM's own indexer layer and metadata builder, on random steps, without a model around them."""

import types
from typing import NamedTuple

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer as backend
from vllm.v1.kv_cache_interface import MLAAttentionSpec

DIM, BLOCK, NAME = 128, 64, "model.layers.0.indexer.k_cache"
FP8 = torch.float8_e4m3fn


class Sizes(NamedTuple):
    heads: int = 64
    top_k: int = 2048
    max_model_len: int = 163840
    drafts: int = 0
    tokens_per_key: int = 1


class Step:
    """Requests, each as (new tokens, all tokens), on a scattered cache of random keys."""

    def __init__(self, sizes, requests, device):
        self.sizes, self.requests, self.device = sizes, requests, device
        new, lengths = (torch.tensor(column) for column in zip(*requests, strict=True))
        span = BLOCK * sizes.tokens_per_key  # The tokens of a block.
        counts = (-(-lengths // span)).tolist()
        table = torch.zeros(len(requests), sizes.max_model_len // span, dtype=torch.int32)
        slots = []
        blocks = (torch.randperm(sum(counts)) + 1).split(counts)  # vLLM keeps block 0 empty.
        for row, own, (count, length) in zip(table, blocks, requests, strict=True):
            row[: len(own)] = own
            positions = torch.arange(length - count, length)
            slots.append(own[positions // span] * span + positions % span)
        starts = torch.nn.functional.pad(new.cumsum(0), (1, 0)).int()
        self.tokens = int(starts[-1])
        self.common = CommonAttentionMetadata(
            query_start_loc=starts.to(device),
            query_start_loc_cpu=starts,
            seq_lens=lengths.int().to(device),
            seq_lens_cpu_upper_bound=lengths.int(),
            num_reqs=len(requests),
            num_actual_tokens=self.tokens,
            max_query_len=int(new.max()),
            max_seq_len=int(lengths.max()),
            block_table_tensor=table.to(device),
            slot_mapping=torch.cat(slots).to(device),
        )
        with torch.device(device):
            values = (64 * torch.randn(sum(counts) + 1, BLOCK * DIM)).clamp(-448, 448).to(FP8)
            scales = 2.0 ** torch.randint(-7, -5, (len(values), BLOCK))
            parts = [part.view(torch.uint8) for part in (values, scales)]
            self.cache = torch.cat(parts, 1).view(-1, BLOCK, DIM + 4)
            self.q = (64 * torch.randn(self.tokens, sizes.heads, DIM)).clamp(-448, 448).to(FP8)
            self.k = torch.randn(self.tokens, DIM, dtype=torch.bfloat16)
            self.weights = torch.randn(self.tokens, sizes.heads) / 1024

    def scores(self, cache, token):
        """In float64, of the keys that the token sees."""
        starts = self.common.query_start_loc_cpu
        request = int(torch.searchsorted(starts, token, right=True)) - 1
        seen = self.requests[request][1] - (int(starts[request + 1]) - 1 - token)
        count = seen // self.sizes.tokens_per_key
        blocks = cache[self.common.block_table_tensor[request, : -(-count // BLOCK)]].flatten(1)
        keys = blocks[:, : BLOCK * DIM].reshape(-1, DIM).view(FP8)[:count].double()
        scales = blocks[:, BLOCK * DIM :].flatten().view(torch.float32)[:count]
        return self.weights[token].double() @ (self.q[token].double() @ keys.T).relu() * scales

    def check(self, cache, indices, tokens):
        """Raises unless those tokens have their best keys, but for near ties at the cut."""
        for token in tokens:
            scores, row = self.scores(cache, token), indices[token]
            picked, count = row[row >= 0].long(), min(len(scores), self.sizes.top_k)
            assert len(picked) == len(picked.unique()) == count, f"token {token}"
            if count:
                cut = scores.topk(count).values[-1] - 1e-3 * scores.abs().max()
                assert scores[picked].min() >= cut, f"token {token}"


def make_config(sizes):
    config = VllmConfig()
    config.model_config = types.SimpleNamespace(
        max_model_len=sizes.max_model_len,
        architectures=["DeepseekV32ForCausalLM"],
        hf_config=types.SimpleNamespace(index_topk=sizes.top_k),
        hf_text_config=types.SimpleNamespace(index_topk=sizes.top_k, index_n_heads=sizes.heads),
        is_moe=True,
    )
    config.scheduler_config.max_num_batched_tokens = 8192
    config.attention_config.sparse_mla_prefill_workspace_factor = 5
    config.kernel_config.enable_jit_warmup = False
    if sizes.drafts:
        config.speculative_config = types.SimpleNamespace(
            num_speculative_tokens=sizes.drafts, enable_adaptive_verification=False
        )
    return config


def make_builder(config, sizes, device):
    span = BLOCK * sizes.tokens_per_key
    spec = MLAAttentionSpec(
        block_size=span,
        num_kv_heads=1,
        head_size=DIM + 4,
        dtype=torch.uint8,
        tokens_per_state=sizes.tokens_per_key,
    )
    with set_current_vllm_config(config):
        return backend.DeepseekV32IndexerMetadataBuilder(
            spec, [NAME], config, device, block_table_width=sizes.max_model_len // span
        )


class Layer:
    """On a GPU. It runs on expertd's kernels if `config` has been taken over."""

    def __init__(self, config, step):
        sizes = step.sizes
        self.config, self.step = config, step
        self.builder = make_builder(config, sizes, step.device)
        self.metadata = self.builder.build(0, step.common)
        self.indices = torch.full((step.tokens, sizes.top_k), -2, device=step.device).int()
        self.holder = types.SimpleNamespace(prefix=NAME)
        with set_current_vllm_config(config):
            self.module = SparseAttnIndexer(
                self.holder,
                DIM,
                "ue8m0",
                sizes.top_k,
                DIM,
                sizes.max_model_len // sizes.tokens_per_key,
                backend.get_max_prefill_buffer_size(config),
                self.indices,
                compress_ratio=sizes.tokens_per_key,
            )

    def __call__(self, cache):
        step, self.holder.kv_cache = self.step, cache
        with set_forward_context({NAME: self.metadata}, self.config):
            self.module.forward_cuda(step.k, step.q, step.k, step.weights)
