"""Small models of each family, saved by transformers, and their MoE blocks run in f32."""

import copy
import json
import re
from dataclasses import dataclass, field

import tokenizers
import torch
import transformers

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

HIDDEN = 96
WIDTH = 80
EXPERTS = 12

COMMON = {
    "vocab_size": 32,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL = {"num_local_experts": EXPERTS, "num_experts_per_tok": 3}
QWEN = {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
QWEN_SHARED = {**QWEN, "shared_expert_intermediate_size": 112}
ROUTED = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
LATENT_ATTENTION = {"q_lora_rank": 16, "kv_lora_rank": 16}
DEEPSEEK = {**ROUTED, **LATENT_ATTENTION, "first_k_dense_replace": 1}
GROUPS = {"n_group": 4, "topk_group": 2}
NOAUX = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
INDEXER = {"index_n_heads": 2}
LINEAR_ATTENTION = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
}
LLAMA4 = {"num_local_experts": EXPERTS, "intermediate_size_mlp": 32}
GEMMA4 = {
    "enable_moe_block": True,
    "num_experts": EXPERTS,
    "top_k_experts": 3,
    "moe_intermediate_size": 48,
    "hidden_size_per_layer_input": 0,
    "rms_norm_eps": 0.5,
}
NEMOTRON = {
    **ROUTED,
    "layers_block_type": ["full_attention", "moe", "mlp"],
    "moe_shared_expert_intermediate_size": 112,
    "routed_scaling_factor": 2.5,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_hidden_layers": 1}


@dataclass
class Case:
    model_type: str
    settings: dict
    layers: tuple = (0, 1, 2)  # Those that have experts.
    vision: dict = field(default_factory=dict)  # If given, the settings go in text_config.
    # Where the published config.json differs from what transformers saves; None removes a key.
    published: dict = field(default_factory=dict)
    wrapper: dict = field(default_factory=dict)  # With `vision`, the other keys beside text_config.
    model_class: str = ""  # If no Auto class builds it.
    routing: str = "scores"  # That of its last layer.


CASES = {
    "mixtral": Case("mixtral", LOCAL),
    "olmoe": Case("olmoe", {"num_experts": EXPERTS, "num_experts_per_tok": 3}),
    "granite": Case("granitemoe", {**LOCAL, "hidden_act": "gelu"}),
    "qwen1.5": Case("qwen2_moe", {**QWEN_SHARED, "decoder_sparse_step": 2}, (1,)),
    "qwen3": Case("qwen3_moe", {**QWEN, "norm_topk_prob": True, "mlp_only_layers": [1]}, (0, 2)),
    "qwen3-next": Case("qwen3_next", {**QWEN_SHARED, **LINEAR_ATTENTION}),
    "qwen3.5-text": Case("qwen3_5_moe_text", {**QWEN_SHARED, **LINEAR_ATTENTION}),
    "qwen3.5": Case("qwen3_5_moe", {**QWEN_SHARED, **LINEAR_ATTENTION}, vision=VISION),
    "deepseek-v2-lite": Case("deepseek_v2", {**DEEPSEEK, **GROUPS}, (1, 2)),
    "deepseek-v2": Case(
        "deepseek_v2",
        {**DEEPSEEK, **GROUPS, "topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0},
        (1, 2),
    ),
    "deepseek-v3": Case("deepseek_v3", {**DEEPSEEK, **GROUPS}, (1, 2)),
    "deepseek-v3.2": Case(
        "deepseek_v32",
        {**DEEPSEEK, **GROUPS, **INDEXER, "norm_topk_prob": False},
        (1, 2),
        published={**NOAUX, "mlp_layer_types": None},
    ),
    "kimi-k2": Case(
        "deepseek_v3",
        {**DEEPSEEK, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827},
        (1, 2),
        published={**NOAUX, "model_type": "kimi_k2"},
    ),
    "glm-4.5": Case("glm4_moe", {**ROUTED, "n_shared_experts": 2}, (1, 2)),
    "glm-4.7-flash": Case("glm4_moe_lite", {**ROUTED, **LATENT_ATTENTION}, (1, 2)),
    "glm-5": Case(
        "glm_moe_dsa",
        {**DEEPSEEK, **INDEXER, "mlp_layer_types": ["sparse", "dense", "sparse"]},
        (0, 2),
    ),
    "gpt-oss": Case("gpt_oss", LOCAL, published={"swiglu_limit": 7.0}),
    "llama-4-text": Case(
        "llama4_text",
        {**LLAMA4, "interleave_moe_layer_step": 3},
        (2,),
        published={"moe_layers": None},
    ),
    "llama-4": Case(
        "llama4",
        {**LLAMA4, "moe_layers": [0, 2]},
        (0, 2),
        vision={**VISION, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "gemma-4-text": Case("gemma4_text", GEMMA4),
    "gemma-4": Case("gemma4", GEMMA4, vision={**VISION, "position_embedding_size": 4}),
    "nemotron-3-nano": Case(
        "nemotron_h",
        NEMOTRON,
        (1,),
        published={"layers_block_type": None, "hybrid_override_pattern": "*E-"},
    ),
    "nemotron-3-super": Case("nemotron_h", {**NEMOTRON, **GROUPS, "moe_latent_size": 64}, (1,)),
}
# 162 MiB of experts, which stand out in a process's memory.
LARGE = Case("qwen3_moe", {**QWEN, "moe_intermediate_size": 8192})


def layer_inputs(name, tokens, hidden=HIDDEN, dtype=torch.bfloat16):
    """Keywords of moe_layer and run_block."""
    x, other = torch.randn(2, tokens, hidden, generator=torch.Generator().manual_seed(1)).to(dtype)
    return {"x": x, "router_input": other} if name.startswith("gemma") else {"x": x}


def moe_blocks(model):
    """The modules that hold a router and experts, by layer number."""
    return {
        int(re.search(r"(?:layers|blocks)\.(\d+)", name)[1]): module
        for name, module in model.named_modules()
        if (hasattr(module, "experts") or hasattr(module, "input_linear"))
        and (hasattr(module, "gate") or hasattr(module, "router"))
        and not re.search("self_attention|talker", name)
    }


def randomise(name, tensor, model_type):
    """Values at which each option, bias and clamp moves the output far past the tolerance."""
    if name.endswith("balancing_biases"):  # transformers resets the last one when it loads them.
        return tensor[:-1].normal_(std=0.1)
    if name.endswith("tid2eid"):
        return tensor.copy_(torch.rand(len(tensor), EXPERTS).topk(tensor.shape[1]).indices)
    if name.endswith(("scale", "norm.weight")):
        return tensor.uniform_(0.5, 1.5).mul_(HIDDEN**0.5 if name == "router.scale" else 1)
    if name.endswith("bias"):
        return tensor.normal_(std=0.3 if re.search("score_correction|expert_bias", name) else 1)
    gain = 5 if model_type == "gpt_oss" and "gate_up" in name else 1.5
    bound = gain * (3 / tensor.shape[-1]) ** 0.5
    return tensor.uniform_(-bound, bound)


def make_model(case, dtype=torch.bfloat16, runnable=False):
    """A model of `dtype` whose MoE weights are random. The others are set only if `runnable`."""
    settings = {**COMMON, **case.settings}
    if case.vision:
        settings = {"text_config": settings, "vision_config": case.vision, **case.wrapper}
    config = transformers.AutoConfig.for_model(case.model_type, **settings)
    if case.model_class:
        build = getattr(transformers, case.model_class)._from_config
    elif case.vision:
        build = transformers.AutoModelForImageTextToText.from_config
    else:
        build = transformers.AutoModelForCausalLM.from_config
    torch.manual_seed(0)
    with torch.device("cpu" if runnable else "meta"):
        model = build(config, dtype=dtype, experts_implementation="eager").eval()
    if not runnable:
        model.to_empty(device="cpu")
        model.tie_weights()
    torch.manual_seed(0)
    for block in moe_blocks(model).values():
        for name, tensor in block.state_dict().items():
            randomise(name, tensor, case.model_type)
    return model


def save_as_published(model, case, folder):
    """In several shards, with the tensor names and the config keys of the Hub's checkpoints."""
    model.save_pretrained(folder, max_shard_size="200KB")
    config = json.loads((folder / "config.json").read_text())
    settings = config.get("text_config", config)
    settings |= case.published
    for key in [key for key, value in settings.items() if value is None]:
        del settings[key]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_tokenizer(folder):
    """Token n is the word "n"."""
    words = {str(token): token for token in range(COMMON["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def save_as_in_memory(model, folder):
    """With the modules' own tensor names, and without the keys that are at their defaults."""
    model.save_pretrained(folder, save_original_format=False)
    config = json.loads((folder / "config.json").read_text())
    settings = config.get("text_config", config)
    for key, default in type(model.config.get_text_config())().to_dict().items():
        if key != "model_type" and settings.get(key) == default:
            settings.pop(key, None)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@torch.no_grad()
def run_block(block, x, router_input=None, input_ids=None):
    """[T, H] f32: the block's output, computed in f32 from the values that it holds."""
    block = copy.deepcopy(block).float().eval()
    if router_input is not None:  # Gemma-4, whose decoder layer calls the two parts itself.
        _, weights, ids = block.router(router_input.float())
        return block.experts(x.float(), ids, weights)
    if hasattr(block, "post_mlp_layernorm"):  # A.X K1, whose frontend applies it.
        block.post_mlp_layernorm = torch.nn.Identity()
    out = block(x.float()[None], *([] if input_ids is None else [input_ids]))
    return (out[0] if isinstance(out, tuple) else out).reshape(x.shape)
