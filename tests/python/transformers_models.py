"""Every MoE model of transformers: a small case of it, or the reason why it is not served."""

import re
from pathlib import Path

import transformers
from families import (
    DEEPSEEK,
    EXPERTS,
    GROUPS,
    HIDDEN,
    INDEXER,
    LATENT_ATTENTION,
    LINEAR_ATTENTION,
    LOCAL,
    NOAUX,
    QWEN,
    QWEN_SHARED,
    ROUTED,
    VISION,
    Case,
)

NOT_DECODER_ONLY = {
    "diffusion_gemma": "an encoder and a decoder that denoises whole blocks",
    "nllb_moe": "an encoder and a decoder, whose experts drop tokens past a capacity",
    "openai_privacy_filter": "an encoder that classifies tokens",
    "switch_transformers": "an encoder and a decoder, whose experts drop tokens past a capacity",
    "vitpose_backbone": "a vision backbone, whose caller picks an expert for each image",
}
NOT_SERVED = {
    "doge": "its experts are single neurons, held in embeddings and found by product keys",
    "ernie4_5_vl_moe": "a layer has two sets of experts, of two widths, for text and for images",
}

SPARSE_ENDS = {"mlp_layer_types": ["sparse", "dense", "sparse"]}
GRANITE = {**LOCAL, "shared_intermediate_size": 32}
SMALL_HEADS = {"qk_nope_head_dim": 16, "v_head_dim": 16}
SPARSE_ATTENTION = {**LATENT_ATTENTION, **INDEXER, **SMALL_HEADS}
DELTA_ATTENTION = {"linear_head_dim": 16, "linear_num_heads": 2}
TOWER = {**VISION, "num_heads": 1, "num_attention_heads": 1, "out_hidden_size": HIDDEN}
QWEN_TOWER = {**TOWER, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
# Its sections sum to half of a head of 48.
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8] * 3}}
OMNI_TEXT = {**QWEN, **MROPE, "head_dim": 48}
OMNI_AUDIO = {
    "encoder_layers": 1,
    "encoder_attention_heads": 1,
    "encoder_ffn_dim": 8,
    "d_model": 8,
    "output_dim": HIDDEN,
    "downsample_hidden_size": 4,
}
COHERE = {"num_experts": EXPERTS, "num_experts_per_tok": 3, "num_shared_experts": 2}

# Beside `families.CASES`. A limit of 1 clamps a good part of the gates and ups.
MORE_CASES = {
    "afmoe": Case("afmoe", {**QWEN, "route_scale": 2.0}, (1, 2), published={"route_norm": True}),
    "aria": Case("aria_text", {"moe_num_experts": EXPERTS, "moe_topk": 3}),
    "a.x-k1": Case("axk1", {**DEEPSEEK, **GROUPS}, (1, 2)),
    "a.x-k2": Case("axk2", {**ROUTED, **SPARSE_ATTENTION}, (1, 2)),
    "cohere-mean": Case("cohere2_moe", {**COHERE, **SPARSE_ENDS}, (0, 2)),
    "cohere-sigmoid": Case(
        "cohere2_moe",
        {
            **COHERE,
            "expert_selection_fn": "sigmoid",
            "norm_topk_prob": False,
            "shared_expert_combination_strategy": "sum",
        },
    ),
    "dbrx": Case(
        "dbrx",
        {
            "d_model": HIDDEN,
            "attn_config": {"clip_qkv": 8.0, "kv_n_heads": 1, "rope_theta": 1e4},
            "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": EXPERTS, "moe_top_k": 3},
        },
    ),
    "deepseek-ocr-2": Case(
        "deepseek_ocr2",
        {**ROUTED, **SPARSE_ENDS},
        (0, 2),
        vision={
            "sam_config": {
                **TOWER,
                "output_channels": 4,
                "image_size": 32,
                "downsample_channels": [4, 16],
            },
            "encoder_config": {**TOWER, "num_key_value_heads": 1, "vocab_size": 4},
        },
    ),
    "deepseek-v4": Case(
        "deepseek_v4",
        {
            **ROUTED,
            **INDEXER,
            "intermediate_size": 48,
            "mlp_layer_types": ["hash_moe", "moe", "moe"],
            "swiglu_limit": 1.0,
            "num_key_value_heads": 1,
            "head_dim": 128,
            "q_lora_rank": 16,
            "o_groups": 2,
            "o_lora_rank": 16,
        },
        published={"mlp_layer_types": None, "num_hash_layers": 1, "topk_method": "noaux_tc"},
    ),
    "dots-1": Case("dots1", {**ROUTED, "n_shared_experts": 2, "first_k_dense_replace": 1}, (1, 2)),
    "ernie-4.5": Case(
        "ernie4_5_moe",
        {
            "moe_num_experts": EXPERTS,
            "moe_k": 3,
            "moe_intermediate_size": 48,
            "moe_layer_start_index": 0,
            "moe_layer_end_index": 1,
        },
        (0, 1),
    ),
    "exaone": Case("exaone_moe", {**QWEN, **GROUPS, "sliding_window_pattern": 2}, (1, 2)),
    "flex-olmo": Case("flex_olmo", {"num_experts": EXPERTS, "num_experts_per_tok": 3}),
    "glm-4.5v": Case(
        "glm4v_moe",
        {**ROUTED, "head_dim": 96, **MROPE},
        (1, 2),
        vision=TOWER,
    ),
    "glm-5-next": Case(
        "glm5_next",
        {
            **ROUTED,
            **SPARSE_ATTENTION,
            **DELTA_ATTENTION,
            **SPARSE_ENDS,
            "layer_types": ["linear_attention", "full_attention", "full_attention"],
            "swiglu_limit": 1.0,
        },
        (0, 2),
        vision={**TOWER, "projection_intermediate_size": 16},
    ),
    "granite-hybrid": Case(
        "granitemoehybrid",
        {
            **GRANITE,
            "layer_types": ["mamba", "attention", "attention"],
            "mamba_n_heads": 2,
            "mamba_d_state": 4,
            "mamba_chunk_size": 16,
        },
    ),
    "granite-shared": Case("granitemoeshared", GRANITE),
    "granite-swa": Case("granitemoe_swa", GRANITE),
    "hunyuan": Case(
        "hunyuan_v1_moe",
        {"num_experts": EXPERTS, "moe_topk": [3, 3, 3], "head_dim": 48},
    ),
    "hy-v3": Case("hy_v3", QWEN, (1, 2)),
    "hy-v4": Case("hy_v4", {**ROUTED, **SPARSE_ATTENTION, "swiglu_limit": 1.0}, (1, 2)),
    "inkling": Case(
        "inkling_text",
        {**ROUTED, **SPARSE_ENDS, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
        (0, 2),
        routing="frontend",
    ),
    "jamba": Case(
        "jamba",
        {
            "num_experts": EXPERTS,
            "num_experts_per_tok": 3,
            "expert_layer_offset": 0,
            "attn_layer_period": 2,
            "attn_layer_offset": 0,
            "use_mamba_kernels": False,
        },
        (0, 2),
    ),
    "jetmoe": Case("jetmoe", {**LOCAL, "kv_channels": 16}),
    "kimi-linear": Case(
        "kimi_linear",
        {
            **DELTA_ATTENTION,
            "num_experts": EXPERTS,
            "num_experts_per_token": 3,
            "moe_intermediate_size": 48,
            "num_expert_group": 4,
            "topk_group": 2,
            "kv_lora_rank": 16,
            "layer_types": ["linear_attention", "full_attention", "full_attention"],
        },
        (1, 2),
        published={"mlp_layer_types": None, "moe_router_activation_func": "sigmoid"},
    ),
    "laguna": Case(
        "laguna",
        {**QWEN_SHARED, "moe_routed_scaling_factor": 2.5, "moe_router_logit_softcapping": 1.0},
        (1, 2),
    ),
    "lfm2": Case(
        "lfm2_moe",
        {**QWEN, "num_dense_layers": 1, "layer_types": ["conv", "full_attention", "conv"]},
        (1, 2),
    ),
    "longcat": Case(
        "longcat_flash",
        {
            **LATENT_ATTENTION,
            "num_layers": 2,
            "num_hidden_layers": 4,
            "n_routed_experts": EXPERTS,
            "zero_expert_num": 4,
            "moe_topk": 3,
            "expert_ffn_hidden_size": 48,
        },
        (0, 1),
        routing="frontend",
    ),
    "mellum": Case("mellum", {**QWEN, **SPARSE_ENDS}, (0, 2)),
    "mimo-v2": Case(
        "mimo_v2_flash",
        {**ROUTED, "num_attention_heads": 4},
        (1, 2),
        published={**NOAUX, "mlp_layer_types": None, "moe_layer_freq": [0, 1, 1]},
    ),
    "minimax-01": Case("minimax", LOCAL),
    "minimax-m2": Case(
        "minimax_m2", LOCAL, published={"scoring_func": "sigmoid", "use_routing_bias": True}
    ),
    "minimax-m3": Case(
        "minimax_m3_vl",
        {
            **LOCAL,
            **SPARSE_ENDS,
            "dense_intermediate_size": 32,
            "shared_intermediate_size": 112,
            "swiglu_limit": 1.0,
            "swiglu_alpha": 3.0,
        },
        (0, 2),
        vision=TOWER,
        wrapper={"projector_hidden_size": 16},
        published={
            "model_type": None,
            "hidden_act": "swigluoai",
            "mlp_layer_types": None,
            "moe_layer_freq": [1, 0, 1],
        },
    ),
    "mistral-4": Case(
        "mistral4", {**DEEPSEEK, **GROUPS}, (1, 2), model_class="Mistral4ForCausalLM"
    ),
    "phi-3.5": Case("phimoe", {"num_local_experts": EXPERTS}, routing="frontend"),
    "qwen3-omni": Case(
        "qwen3_omni_moe_thinker",
        OMNI_TEXT,
        vision=QWEN_TOWER,
        wrapper={"audio_config": OMNI_AUDIO, "vision_start_token_id": 40},
        model_class="Qwen3OmniMoeThinkerForConditionalGeneration",
    ),
    "qwen3-vl": Case("qwen3_vl_moe", {**QWEN, **MROPE}, vision=QWEN_TOWER),
    "qwen4": Case(
        "qwen4_exp_text",
        {
            **QWEN_SHARED,
            **LINEAR_ATTENTION,
            "head_dim": 32,
            "hc_lowrank": 8,
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 64,
            "indexer_compress_ratio": 4,
        },
    ),
    "solar": Case("solar_open", ROUTED),
    "step-3.7": Case(
        "step3p7",
        {
            **ROUTED,
            "moe_layers_enum": "1,2",
            "share_expert_dim": 112,
            "moe_router_scaling_factor": 3.0,
            "swiglu_limits": [0, 0, 1],
            "swiglu_limits_shared": [0, 1, 2],
            "sliding_window": 16,
        },
        (1, 2),
        vision={**TOWER, "image_size": 28},
        published={"mlp_layer_types": None, "moe_layers_enum": "1,2"},
    ),
    "zaya": Case(
        "zaya",
        {"num_experts": EXPERTS, "moe_intermediate_size": 48, "router_hidden_size": 16},
        routing="frontend",
    ),
}


def moe_models():
    """The folders under transformers/models whose config or modules have experts."""
    patterns = {
        "configuration": r"^ {4}\w*(num_experts|n_routed_experts|num_local_experts)\b",
        "modeling": r"^class \w*(Experts|Moe|MoE|MOE)\w*\(",
    }
    root = Path(transformers.__file__).with_name("models")
    return {
        file.parent.name
        for kind, pattern in patterns.items()
        for file in root.glob(f"*/{kind}_*.py")
        if re.search(pattern, file.read_text(), re.MULTILINE)
    }


def folder_of(case):
    return transformers.CONFIG_MAPPING[case.model_type].__module__.split(".")[-2]
