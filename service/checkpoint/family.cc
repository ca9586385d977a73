#include "service/checkpoint/family.h"

namespace expertd::service {
namespace {

using enum LayerRule;
using Order = Stack::Order;

Size Layers(int64_t fallback) { return {fallback, {"num_hidden_layers"}}; }
Size Hidden(int64_t fallback) { return {fallback, {"hidden_size"}}; }
// transformers maps these keys to each other, and may save another than it was given.
Size Routed(int64_t fallback) {
  return {fallback, {"n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"}};
}
Size TopK(int64_t fallback) { return {fallback, {"num_experts_per_tok"}}; }
Size TopK(int64_t fallback, const char* key) { return {fallback, {key, "num_experts_per_tok"}}; }
Size Width(int64_t fallback) { return {fallback, {"intermediate_size"}}; }
Size MoeWidth(int64_t fallback) { return {fallback, {"moe_intermediate_size"}}; }
Size SharedWidth(int64_t fallback) { return {fallback, {"shared_expert_intermediate_size"}}; }
Size SharedCount(int64_t fallback) {
  return {fallback, {"n_shared_experts", "num_shared_experts", "moe_num_shared_experts"}};
}
Size Dense(int64_t fallback) { return {fallback, {"first_k_dense_replace"}}; }
Size Groups(int64_t fallback) { return {fallback, {"n_group"}}; }
Size KeptGroups(int64_t fallback) { return {fallback, {"topk_group"}}; }
Setting<bool> Renormalize(bool fallback) { return {fallback, {"norm_topk_prob"}}; }
Setting<double> Scale(double fallback) { return {fallback, {"routed_scaling_factor"}}; }
Setting<double> Limit(double fallback) { return {fallback, {"swiglu_limit"}}; }

// Picks by sigmoid scores plus a bias, and always renormalises.
RouterTraits BiasedSigmoid(Setting<double> scale, float epsilon) {
  return {.scoring = EXPERTD_SIGMOID,
          .selection_bias = {true},
          .epsilon = epsilon,
          .scale = std::move(scale)};
}

// DeepSeek-V3's router, which many later families took over.
RouterTraits GroupedSigmoid(int64_t n_group, int64_t topk_group, double scale) {
  RouterTraits router = BiasedSigmoid(Scale(scale), 1e-20);
  router.grouping = Grouping::kTopTwo;
  router.n_group = Groups(n_group);
  router.topk_group = KeptGroups(topk_group);
  router.renormalize = Renormalize(true);
  return router;
}

// A row with DeepSeek-V3's keys and tensor names, and its own defaults.
struct DeepseekDefaults {
  int64_t layers;
  int64_t hidden;
  int64_t experts;
  int64_t top_k = 8;
  int64_t width;
  int64_t dense;
  int64_t n_group = 1;
  int64_t topk_group = 1;
  double scale;
};

Family LikeDeepseek(Names model_types, const DeepseekDefaults& defaults, ExpertTraits expert = {},
                    TensorNames names = {}) {
  return {.model_types = std::move(model_types),
          .layers = Layers(defaults.layers),
          .hidden = Hidden(defaults.hidden),
          .experts = Routed(defaults.experts),
          .top_k = TopK(defaults.top_k),
          .intermediate = MoeWidth(defaults.width),
          .shared_count = SharedCount(1),
          .layer_rule = kListed,
          .leading = Dense(defaults.dense),
          .router = GroupedSigmoid(defaults.n_group, defaults.topk_group, defaults.scale),
          .expert = std::move(expert),
          .names = std::move(names)};
}

// A fallback of 0 makes the key required.
Family DeepseekV4(Names model_types, double scale, double limit) {
  return {.model_types = std::move(model_types),
          .layers = Layers(43),
          .hidden = Hidden(4096),
          .experts = Routed(256),
          .top_k = TopK(6),
          .intermediate = MoeWidth(2048),
          .shared_count = SharedCount(1),
          .layer_rule = kHashedFirst,
          .leading = {3, {"num_hash_layers"}},
          .router = {.scoring = EXPERTD_SQRT_SOFTPLUS,
                     .selection_bias = {true},
                     .epsilon = 1e-20,
                     .scale = Scale(scale)},
          .expert = {.limit = Limit(limit)},
          .names = {.block = {"ffn.", "mlp."},
                    .selection_bias = {"gate.bias", "gate.e_score_correction_bias"}}};
}

TensorNames QwenNames() {
  return {.shared = {"shared_expert."}, .shared_gate = "shared_expert_gate.weight"};
}

Names MixtralBlock() { return {"block_sparse_moe.", "mlp."}; }

}  // namespace

const std::vector<Family>& Families() {
  // clang-format off
  static const auto* const kFamilies = new std::vector<Family>{
      // Routers that take a softmax.

      {.model_types = {"mixtral", "minimax"},
       .layers = Layers(32), .hidden = Hidden(4096), .experts = Routed(8), .top_k = TopK(2),
       .intermediate = Width(14336),
       .names = {.block = MixtralBlock()}},

      {.model_types = {"olmoe"},
       .layers = Layers(16), .hidden = Hidden(2048), .experts = Routed(64), .top_k = TopK(8),
       .intermediate = Width(2048),
       .router = {.renormalize = Renormalize(false)}},

      {.model_types = {"flex_olmo"},
       .layers = Layers(32), .hidden = Hidden(4096), .experts = Routed(7), .top_k = TopK(5),
       .intermediate = Width(11008),
       .router = {.renormalize = Renormalize(false)}},

      // Some of these have a shared MLP. It lies beside the block, and stays in the frontend.
      {.model_types = {"granitemoe", "granitemoeshared", "granitemoehybrid", "granitemoe_swa"},
       .layers = Layers(32), .hidden = Hidden(4096), .experts = Routed(8), .top_k = TopK(2),
       .intermediate = Width(11008),
       .names = {.block = {"block_sparse_moe."}, .router = {"router.layer.weight", "router.weight"},
                 .stacks = {{"input_linear.weight", "output_linear.weight"}, {}}}},

      // Its attention has experts too, which stay in the frontend.
      {.model_types = {"jetmoe"},
       .layers = Layers(12), .hidden = Hidden(2048), .experts = Routed(8), .top_k = TopK(2),
       .intermediate = Width(5632),
       .expert = {.activation = {"silu", {"activation_function"}}},
       .names = {.router = {"router.layer.weight"},
                 .stacks = {{"input_linear.weight", "output_linear.weight"}},
                 .output_bias = "bias"}},

      {.model_types = {"dbrx"},
       .layers = {24, {"n_layers"}}, .hidden = {2048, {"d_model"}},
       .experts = {4, {"ffn_config.moe_num_experts"}}, .top_k = {1, {"ffn_config.moe_top_k"}},
       .intermediate = {3584, {"ffn_config.ffn_hidden_size"}},
       .expert = {.activation = {"silu", {"ffn_config.ffn_act_fn.name"}}},
       .fixed_numbers = {{"ffn_config.moe_normalize_expert_weights", 1}},
       .names = {.block = {"ffn."}, .router = {"router.layer.weight"},
                 .stacks = {{"experts.mlp.v1", "experts.mlp.w2", "experts.mlp.w1", Order::kFlat}}}},

      {.model_types = {"jamba"},
       .layers = Layers(32), .hidden = Hidden(4096), .experts = Routed(16), .top_k = TopK(2),
       .intermediate = Width(14336),
       .layer_rule = kPeriodic,
       .router = {.renormalize = {false}},
       .names = {.block = {"feed_forward."}, .router = {"router.weight"}}},

      {.model_types = {"aria", "aria_text"},
       .layers = Layers(32), .hidden = Hidden(4096), .experts = Routed(8),
       .top_k = TopK(2, "moe_topk"), .intermediate = Width(4096), .shared_count = SharedCount(2),
       .expert = {.activations = {"silu"}},
       .names = {.router = {"router.weight"},
                 .stacks = {{.up = "experts.fc1.weight", .down = "experts.fc2.weight",
                             .order = Order::kTransposed}}}},

      {.model_types = {"qwen2_moe"},
       .layers = Layers(24), .hidden = Hidden(2048), .experts = Routed(60), .top_k = TopK(4),
       .intermediate = MoeWidth(1408), .shared_width = SharedWidth(5632),
       .layer_rule = kSparseStep,
       .router = {.renormalize = Renormalize(false)},
       .names = QwenNames()},

      {.model_types = {"qwen3_moe"},
       .layers = Layers(24), .hidden = Hidden(2048), .experts = Routed(128), .top_k = TopK(8),
       .intermediate = MoeWidth(768),
       .layer_rule = kSparseStep,
       .router = {.renormalize = Renormalize(false)}},

      {.model_types = {"qwen3_vl_moe", "qwen3_vl_moe_text"},
       .layers = Layers(24), .hidden = Hidden(2048), .experts = Routed(60), .top_k = TopK(4),
       .intermediate = MoeWidth(1408),
       .layer_rule = kSparseStep,
       .names = {.stacks = {{.order = Order::kEither}}}},

      // The thinker. The talker's experts stay in the frontend.
      {.model_types = {"qwen3_omni_moe", "qwen3_omni_moe_thinker", "qwen3_omni_moe_text"},
       .layers = Layers(28), .hidden = Hidden(2048), .experts = Routed(128), .top_k = TopK(8),
       .intermediate = MoeWidth(768),
       .layer_rule = kSparseStep,
       .router = {.renormalize = Renormalize(true)}},

      {.model_types = {"qwen3_next"},
       .layers = Layers(48), .hidden = Hidden(2048), .experts = Routed(512), .top_k = TopK(10),
       .intermediate = MoeWidth(512), .shared_width = SharedWidth(512),
       .layer_rule = kSparseStep,
       .router = {.renormalize = Renormalize(true)},
       .names = QwenNames()},

      {.model_types = {"qwen3_5_moe", "qwen3_5_moe_text"},
       .layers = Layers(40), .hidden = Hidden(2048), .experts = Routed(256), .top_k = TopK(8),
       .intermediate = MoeWidth(512), .shared_width = SharedWidth(512),
       .names = QwenNames()},

      {.model_types = {"qwen4_exp", "qwen4_exp_text"},
       .layers = Layers(40), .hidden = Hidden(2048), .experts = Routed(512), .top_k = TopK(10),
       .intermediate = MoeWidth(512), .shared_width = SharedWidth(512),
       .router = {.renormalize = Renormalize(true)},
       .names = QwenNames()},

      {.model_types = {"mellum"},
       .layers = Layers(28), .hidden = Hidden(2304), .experts = Routed(64), .top_k = TopK(8),
       .intermediate = MoeWidth(896),
       .layer_rule = kListed,
       .router = {.renormalize = Renormalize(true)}},

      // transformers, vLLM and DeepSeek's own code each give norm_topk_prob another meaning here.
      {.model_types = {"deepseek_v2", "deepseek_ocr2", "deepseek_ocr2_text"},
       .layers = Layers(32), .hidden = Hidden(4096), .experts = Routed(64), .top_k = TopK(0),
       .intermediate = MoeWidth(1407), .shared_count = SharedCount(2),
       .layer_rule = kListed, .leading = Dense(0),
       .router = {.grouping = Grouping::kBestIfAsked, .n_group = Groups(0),
                  .topk_group = KeptGroups(0), .renormalize = {false}, .scale = Scale(1)}},

      {.model_types = {"mistral4"},
       .layers = Layers(36), .hidden = Hidden(4096), .experts = Routed(128), .top_k = TopK(4),
       .intermediate = MoeWidth(2048), .shared_count = SharedCount(1),
       .layer_rule = kListed, .leading = Dense(0),
       .router = {.grouping = Grouping::kTopTwo, .n_group = Groups(1), .topk_group = KeptGroups(1),
                  .renormalize = Renormalize(true), .epsilon = 1e-20, .scale = Scale(1)}},

      // Its own code divides by max(sum, moe_norm_min), which differs only for sums near that.
      {.model_types = {"ernie4_5_moe"},
       .layers = Layers(28), .hidden = Hidden(2560), .experts = Routed(64),
       .top_k = TopK(6, "moe_k"), .intermediate = MoeWidth(1536), .shared_count = SharedCount(2),
       .layer_rule = kRange,
       .router = {.selection_bias = {true}, .epsilon = 1e-12},
       .fixed_flags = {{"use_bias", false}}, .fixed_numbers = {{"moe_norm_min", 1e-12}},
       .names = {.selection_bias = {"moe_statics.e_score_correction_bias",
                                    "gate.moe_statics.e_score_correction_bias"}}},

      {.model_types = {"hunyuan_v1_moe"},
       .layers = Layers(32), .hidden = Hidden(4096), .experts = Routed(1),
       .top_k = TopK(1, "moe_topk"), .intermediate = Width(11008), .shared_width = Width(11008),
       .names = {.router = {"gate.wg.weight"}, .shared = {"shared_mlp."}}},

      {.model_types = {"cohere2_moe"},
       .layers = Layers(40), .hidden = Hidden(8192), .experts = Routed(8), .top_k = TopK(2),
       .intermediate = Width(22528), .shared_count = SharedCount(0),
       .layer_rule = kListed, .leading = Dense(0),
       .router = {.scoring_key = "expert_selection_fn", .renormalize = Renormalize(true),
                  .rank_by_logits = true},
       .expert = {.combination_key = "shared_expert_combination_strategy"}},

      {.model_types = {"gpt_oss"},
       .layers = Layers(36), .hidden = Hidden(2880), .experts = Routed(128), .top_k = TopK(4),
       .intermediate = Width(2880),
       .expert = {.activation = {"swigluoai"}, .limit = {7}, .alpha = {1.702}},
       .names = {.router = {"router.weight"}, .router_bias = "router.bias",
                 .stacks = {{.order = Order::kTransposed, .interleaved = true}},
                 .b13 = "experts.gate_up_proj_bias", .b2 = "experts.down_proj_bias"}},

      // The dense MLP beside the experts has norms of its own, so it is no shared expert.
      {.model_types = {"gemma4", "gemma4_text"},
       .layers = Layers(30), .hidden = Hidden(2304), .experts = Routed(0),
       .top_k = {0, {"top_k_experts"}}, .intermediate = MoeWidth(0),
       .layer_rule = kIfEnabled,
       .expert = {.activation = {"gelu_pytorch_tanh", {"hidden_activation"}}},
       .names = {.block = {""}, .router = {"router.proj.weight"}, .router_norm = "router.scale",
                 .expert_scale = "router.per_expert_scale"}},

      // DeepSeek-V3's router.

      LikeDeepseek({"deepseek_v3", "deepseek_v32", "kimi_k2"},
                   {.layers = 61, .hidden = 7168, .experts = 256, .width = 2048, .dense = 3,
                    .n_group = 8, .topk_group = 4, .scale = 2.5}),

      LikeDeepseek({"glm4_moe", "glm4v_moe", "glm4v_moe_text"},
                   {.layers = 46, .hidden = 4096, .experts = 128, .width = 1408, .dense = 1,
                    .scale = 1}),

      LikeDeepseek({"glm4_moe_lite"},
                   {.layers = 47, .hidden = 2048, .experts = 64, .top_k = 4, .width = 1536,
                    .dense = 1, .scale = 1.8}),

      LikeDeepseek({"glm_moe_dsa"},
                   {.layers = 78, .hidden = 6144, .experts = 256, .width = 2048, .dense = 3,
                    .scale = 2.5}),

      LikeDeepseek({"glm5_next", "glm5_next_text"},
                   {.layers = 45, .hidden = 4096, .experts = 288, .width = 2048, .dense = 3,
                    .scale = 2.5},
                   {.activations = {"silu"}, .limit = Limit(10)}),

      LikeDeepseek({"hy_v4"},
                   {.layers = 34, .hidden = 2816, .experts = 256, .width = 768, .dense = 1,
                    .scale = 2.827},
                   {.activations = {"silu"}, .limit = Limit(10), .shared_has_limit = false}),

      LikeDeepseek({"solar_open"},
                   {.layers = 48, .hidden = 4096, .experts = 128, .width = 1280, .dense = 0,
                    .scale = 1}),

      LikeDeepseek({"exaone_moe"},
                   {.layers = 32, .hidden = 4096, .experts = 64, .width = 1024, .dense = 1,
                    .scale = 2.5},
                   {}, {.selection_bias = {"e_score_correction_bias",
                                           "gate.e_score_correction_bias"}}),

      LikeDeepseek({"axk1"},
                   {.layers = 61, .hidden = 7168, .experts = 192, .width = 2048, .dense = 1,
                    .n_group = 8, .topk_group = 4, .scale = 2.5},
                   {}, {.frontends = "post_mlp_layernorm.weight"}),

      LikeDeepseek({"axk2"},
                   {.layers = 48, .hidden = 2048, .experts = 128, .width = 512, .dense = 1,
                    .scale = 2.5}),

      {.model_types = {"mimo_v2_flash"},
       .layers = Layers(48), .hidden = Hidden(4096), .experts = Routed(256), .top_k = TopK(8),
       .intermediate = MoeWidth(2048),
       .layer_rule = kListed, .leading = {1},
       .router = GroupedSigmoid(1, 1, 1)},

      {.model_types = {"dots1"},
       .layers = Layers(62), .hidden = Hidden(4608), .experts = Routed(0), .top_k = TopK(0),
       .intermediate = MoeWidth(1408), .shared_count = SharedCount(0),
       .layer_rule = kListed, .leading = Dense(0),
       .router = {.scoring = EXPERTD_SIGMOID, .scoring_alias = "noaux_tc", .selection_bias = {true},
                  .grouping = Grouping::kTopTwo, .n_group = Groups(1), .topk_group = KeptGroups(1),
                  .renormalize = Renormalize(false), .epsilon = 1e-20, .scale = Scale(1)}},

      // Kimi-K3 adds the latent width, its norm, and situ.
      {.model_types = {"kimi_linear"},
       .layers = Layers(27), .hidden = Hidden(2304), .experts = Routed(256),
       .top_k = TopK(8, "num_experts_per_token"), .intermediate = MoeWidth(1024),
       .shared_count = SharedCount(1), .latent = {0, {"routed_expert_hidden_size"}},
       .latent_norm = {false, {"latent_moe_use_norm"}},
       .layer_rule = kListed, .leading = Dense(1),
       .router = {.scoring = EXPERTD_SIGMOID, .selection_bias = {true},
                  .grouping = Grouping::kTopTwo, .n_group = {1, {"num_expert_group", "n_group"}},
                  .topk_group = KeptGroups(1),
                  .renormalize = {true, {"moe_renormalize", "norm_topk_prob"}}, .epsilon = 1e-20,
                  .scale = Scale(2.446)},
       .expert = {.activations = {"silu", "situ"}},
       .fixed_flags = {{"use_grouped_topk", true}},
       .names = {.block = MixtralBlock(), .latent_in = "routed_expert_down_proj.weight",
                 .latent_out = "routed_expert_up_proj.weight",
                 .latent_norm = "routed_expert_norm.weight"}},

      {.model_types = {"nemotron_h"},
       .hidden = Hidden(4096), .experts = Routed(8), .top_k = TopK(2),
       .intermediate = MoeWidth(7688),
       .shared_width = {7688, {"moe_shared_expert_intermediate_size"}},
       .latent = {0, {"moe_latent_size"}},
       .layer_rule = kPattern,
       .router = GroupedSigmoid(1, 1, 1),
       .expert = {.activation = {"relu2", {"mlp_hidden_act"}}, .gated = false},
       .names = {.block = {"mixer."}, .stacks = {{"experts.up_proj"}},
                 .latent_in = "fc1_latent_proj.weight", .latent_out = "fc2_latent_proj.weight"}},

      // Other routers that take a sigmoid, or the root of a softplus.

      DeepseekV4({"deepseek_v4"}, 1.5, 10),

      // Some conversions have this type. V4's sizes differ in their scale, so none is assumed.
      DeepseekV4({"deepseek_ref"}, 0, 0),

      {.model_types = {"minimax_m2"},
       .layers = Layers(62), .hidden = Hidden(3072), .experts = Routed(256), .top_k = TopK(8),
       .intermediate = Width(1536),
       .router = BiasedSigmoid({1}, 0),
       .fixed_flags = {{"use_routing_bias", true}},
       .names = {.block = MixtralBlock(), .selection_bias = {"e_score_correction_bias"}}},

      {.model_types = {"minimax_m3_vl", "minimax_m3_vl_text"},
       .layers = Layers(60), .hidden = Hidden(6144), .experts = Routed(128), .top_k = TopK(4),
       .intermediate = Width(3072), .shared_width = {3072, {"shared_intermediate_size"}},
       .layer_rule = kListed,
       .router = BiasedSigmoid(Scale(2), 0),
       .expert = {.activation = {"swigluoai"}, .limit = Limit(7),
                  .alpha = {1.702, {"swiglu_alpha"}}},
       .fixed_flags = {{"use_routing_bias", true}},
       .names = {.block = MixtralBlock(),
                 .selection_bias = {"e_score_correction_bias", "gate.e_score_correction_bias"}}},

      {.model_types = {"step3p5", "step3p7"},
       .layers = Layers(45), .hidden = Hidden(4096), .experts = Routed(288),
       .top_k = TopK(8, "moe_top_k"), .intermediate = MoeWidth(1280),
       .shared_width = {1280, {"share_expert_dim", "share_expert_dims"}},
       .layer_rule = kListed, .leading = Dense(3),
       .router = BiasedSigmoid({1, {"moe_router_scaling_factor"}}, 0),
       .expert = {.activations = {"silu"}, .limits_by_layer = true},
       .fixed_flags = {{"use_moe_router_bias", true}},
       .names = {.block = {"moe.", "mlp."},
                 .selection_bias = {"router_bias", "gate.e_score_correction_bias"},
                 .stacks = {{"up_proj.weight", "down_proj.weight", "gate_proj.weight"}, {}},
                 .shared = {"../share_expert.", "shared_experts."}}},

      {.model_types = {"hy_v3"},
       .layers = Layers(80), .hidden = Hidden(4096), .experts = Routed(192), .top_k = TopK(8),
       .intermediate = MoeWidth(1536), .shared_count = SharedCount(1),
       .layer_rule = kListed, .leading = Dense(1),
       .router = BiasedSigmoid({2.826, {"router_scaling_factor"}}, 1e-20),
       .names = {.router = {"router.gate.weight", "gate.weight"},
                 .selection_bias = {"expert_bias", "e_score_correction_bias"},
                 .shared = {"shared_mlp.", "shared_experts."}}},

      {.model_types = {"afmoe"},
       .layers = Layers(32), .hidden = Hidden(2048), .experts = Routed(64), .top_k = TopK(6),
       .intermediate = MoeWidth(1408), .shared_count = SharedCount(2),
       .layer_rule = kListed, .leading = {1, {"num_dense_layers"}},
       .router = BiasedSigmoid({1, {"route_scale"}}, 1e-20),
       .names = {.router = {"router.gate.weight"}, .selection_bias = {"expert_bias"}}},

      {.model_types = {"laguna"},
       .layers = Layers(40), .hidden = Hidden(2048), .experts = Routed(256), .top_k = TopK(8),
       .intermediate = MoeWidth(512), .shared_width = SharedWidth(512),
       .layer_rule = kListed, .leading = {1},
       .router = {.scoring = EXPERTD_SIGMOID, .selection_bias = {true},
                  .scale = {1, {"moe_routed_scaling_factor"}},
                  .softcap = {0, {"moe_router_logit_softcapping"}}},
       .fixed_flags = {{"moe_apply_router_weight_on_input", false}},
       .names = {.selection_bias = {"experts.e_score_correction_bias",
                                    "gate.e_score_correction_bias"},
                 .shared = {"shared_expert.", "shared_experts."}}},

      {.model_types = {"lfm2_moe"},
       .layers = Layers(32), .hidden = Hidden(2048), .experts = Routed(32), .top_k = TopK(4),
       .intermediate = MoeWidth(1792),
       .layer_rule = kListed, .leading = {2, {"num_dense_layers"}},
       .router = {.scoring = EXPERTD_SIGMOID, .selection_bias = {true, {"use_expert_bias"}},
                  .renormalize = Renormalize(true), .epsilon = 1e-6, .scale = Scale(1)},
       .expert = {.activation = {"silu"}},
       .names = {.block = {"feed_forward."}, .selection_bias = {"expert_bias"}}},

      {.model_types = {"llama4", "llama4_text"},
       .layers = Layers(48), .hidden = Hidden(5120), .experts = Routed(16), .top_k = TopK(1),
       .intermediate = Width(8192), .shared_width = Width(8192),
       .layer_rule = kInterleaved,
       .router = {.scoring = EXPERTD_SIGMOID, .renormalize = {false},
                  .rank_by_logits = true, .weight_on_input = true},
       .names = {.block = {"feed_forward."}, .router = {"router.weight"},
                 .stacks = {{.order = Order::kTransposed}}, .shared = {"shared_expert."}}},

      // Routers that stay in the frontend.

      // SparseMixer takes a softmax for each pick, over the logits that are near that pick's.
      {.model_types = {"phimoe"},
       .layers = Layers(32), .hidden = Hidden(4096), .experts = Routed(16), .top_k = TopK(2),
       .intermediate = Width(6400),
       .router = {.in_frontend = true},
       .names = {.block = MixtralBlock(), .router = {"gate.weight", "router.weight"}}},

      // Some picks are of experts that return their input.
      {.model_types = {"longcat_flash"},
       .layers = {28, {"num_layers"}}, .hidden = Hidden(6144), .experts = Routed(512),
       .top_k = TopK(12, "moe_topk"), .intermediate = {2048, {"expert_ffn_hidden_size"}},
       .identity_experts = {256, {"zero_expert_num"}},
       .router = {.in_frontend = true},
       .names = {.router = {"router.classifier.weight"}}},

      // The router scores the shared experts too, and renormalises over both kinds.
      {.model_types = {"inkling_mm_model", "inkling_text"},
       .layers = Layers(66), .hidden = Hidden(6144), .experts = Routed(256), .top_k = TopK(6),
       .intermediate = MoeWidth(3072),
       .layer_rule = kListed, .leading = {0, {"dense_mlp_idx"}},
       .router = {.in_frontend = true},
       .names = {.stacks = {{.up = "experts.w13_weight", .down = "experts.w2_weight",
                             .interleaved = true}, {}}}},

      // The router is an MLP, whose state passes from layer to layer.
      {.model_types = {"zaya"},
       .layers = Layers(40), .hidden = Hidden(2048), .experts = Routed(16), .top_k = TopK(1),
       .intermediate = MoeWidth(2048),
       .router = {.in_frontend = true},
       .names = {.router = {"gate.down_proj.weight"}}},
  };
  // clang-format on
  return *kFamilies;
}

}  // namespace expertd::service
