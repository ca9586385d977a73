#include "service/checkpoint/family.h"

namespace expertd::service {
namespace {

template <typename T>
Option<T> Default(T value) {
  return {.fallback = value, .configurable = true};
}

Size TopK(int64_t fallback) { return {"num_experts_per_tok", fallback}; }
Size Width(int64_t fallback) { return {"intermediate_size", fallback}; }
Size MoeWidth(int64_t fallback) { return {"moe_intermediate_size", fallback}; }
Size SharedWidth(int64_t fallback) { return {"shared_expert_intermediate_size", fallback}; }
Size SharedCount(int64_t fallback) { return {"n_shared_experts", fallback}; }

// DeepSeek-V3's router, which many later families took over.
RouterTraits BiasedSigmoid(int64_t n_group, int64_t topk_group, double scale) {
  return {.scoring = EXPERTD_SIGMOID,
          .methods = {"noaux_tc"},
          .n_group = n_group,
          .topk_group = topk_group,
          .renormalize = Default(true),
          .add_epsilon = true,
          .scale = Default(scale)};
}

TensorNames QwenNames() {
  return {.shared = "shared_expert.", .shared_gate = "shared_expert_gate.weight"};
}

TensorNames DeepseekNames() { return {.shared = "shared_experts."}; }

}  // namespace

const std::vector<Family>& Families() {
  // clang-format off
  static const auto* const kFamilies = new std::vector<Family>{
      {.model_types = {"mixtral"},
       .layers = 32, .hidden = 4096, .experts = 8, .top_k = TopK(2), .intermediate = Width(14336),
       .names = {.block = {"block_sparse_moe.", "mlp."},
                 .mlp = {.gate = "w1.weight", .up = "w3.weight", .down = "w2.weight"}}},

      {.model_types = {"olmoe"},
       .layers = 16, .hidden = 2048, .experts = 64, .top_k = TopK(8), .intermediate = Width(2048),
       .router = {.renormalize = Default(false)}},

      {.model_types = {"granitemoe"},
       .layers = 32, .hidden = 4096, .experts = 8, .top_k = TopK(2), .intermediate = Width(11008),
       .names = {.block = {"block_sparse_moe."},
                 .router = {"router.layer.weight", "router.weight"},
                 .w13 = {"input_linear.weight", "experts.gate_up_proj"},
                 .w2 = {"output_linear.weight", "experts.down_proj"}}},

      {.model_types = {"qwen2_moe"},
       .layers = 24, .hidden = 2048, .experts = 60, .top_k = TopK(4),
       .intermediate = MoeWidth(1408), .shared_width = SharedWidth(5632),
       .layer_rule = LayerRule::kSparseStep,
       .router = {.renormalize = Default(false)},
       .names = QwenNames()},

      {.model_types = {"qwen3_moe"},
       .layers = 24, .hidden = 2048, .experts = 128, .top_k = TopK(8),
       .intermediate = MoeWidth(768),
       .layer_rule = LayerRule::kSparseStep,
       .router = {.renormalize = Default(false)}},

      {.model_types = {"qwen3_next"},
       .layers = 48, .hidden = 2048, .experts = 512, .top_k = TopK(10),
       .intermediate = MoeWidth(512), .shared_width = SharedWidth(512),
       .layer_rule = LayerRule::kSparseStep,
       .router = {.renormalize = Default(true)},
       .names = QwenNames()},

      {.model_types = {"qwen3_5_moe", "qwen3_5_moe_text"},
       .layers = 40, .hidden = 2048, .experts = 256, .top_k = TopK(8),
       .intermediate = MoeWidth(512), .shared_width = SharedWidth(512),
       .names = QwenNames()},

      // transformers, vLLM and DeepSeek's own code each give norm_topk_prob another meaning here.
      {.model_types = {"deepseek_v2"},
       .layers = 32, .hidden = 4096, .experts = 64, .top_k = TopK(0),
       .intermediate = MoeWidth(1407), .shared_count = SharedCount(2),
       .layer_rule = LayerRule::kLeadingDense,
       .router = {.methods = {"greedy", "group_limited_greedy"},
                  .renormalize = {false}, .scale = Default(1.0)},
       .names = DeepseekNames()},

      {.model_types = {"deepseek_v3", "deepseek_v32", "kimi_k2"},
       .layers = 61, .hidden = 7168, .experts = 256, .top_k = TopK(8),
       .intermediate = MoeWidth(2048), .shared_count = SharedCount(1),
       .layer_rule = LayerRule::kLeadingDense, .leading_dense = 3,
       .router = BiasedSigmoid(8, 4, 2.5),
       .names = DeepseekNames()},

      {.model_types = {"glm4_moe"},
       .layers = 46, .hidden = 4096, .experts = 128, .top_k = TopK(8),
       .intermediate = MoeWidth(1408), .shared_count = SharedCount(1),
       .layer_rule = LayerRule::kLeadingDense, .leading_dense = 1,
       .router = BiasedSigmoid(1, 1, 1.0),
       .names = DeepseekNames()},

      {.model_types = {"glm4_moe_lite"},
       .layers = 47, .hidden = 2048, .experts = 64, .top_k = TopK(4),
       .intermediate = MoeWidth(1536), .shared_count = SharedCount(1),
       .layer_rule = LayerRule::kLeadingDense, .leading_dense = 1,
       .router = BiasedSigmoid(1, 1, 1.8),
       .names = DeepseekNames()},

      {.model_types = {"glm_moe_dsa"},
       .layers = 78, .hidden = 6144, .experts = 256, .top_k = TopK(8),
       .intermediate = MoeWidth(2048), .shared_count = SharedCount(1),
       .layer_rule = LayerRule::kLeadingDense, .leading_dense = 3,
       .router = BiasedSigmoid(1, 1, 2.5),
       .names = DeepseekNames()},

      {.model_types = {"gpt_oss"},
       .layers = 36, .hidden = 2880, .experts = 128, .top_k = TopK(4), .intermediate = Width(2880),
       .expert = {.activation_key = nullptr, .swiglu_limit = 7, .swiglu_alpha = 1.702,
                  .layout = ops::GateLayout::kInterleaved, .transposed = true},
       .names = {.router = {"router.weight"}, .router_bias = "router.bias",
                 .b13 = "experts.gate_up_proj_bias", .b2 = "experts.down_proj_bias"}},

      {.model_types = {"llama4", "llama4_text"},
       .layers = 48, .hidden = 5120, .experts = 16, .top_k = TopK(1),
       .intermediate = Width(8192), .shared_width = Width(8192),
       .layer_rule = LayerRule::kInterleaved,
       .router = {.scoring = EXPERTD_SIGMOID, .renormalize = {false},
                  .rank_by_logits = true, .weight_on_input = true},
       .expert = {.transposed = true},
       .names = {.block = {"feed_forward."}, .router = {"router.weight"},
                 .shared = "shared_expert."}},

      // The dense MLP beside the experts has norms of its own, so it is no shared expert.
      {.model_types = {"gemma4", "gemma4_text"},
       .layers = 30, .hidden = 2304, .experts = 0, .top_k = {"top_k_experts"},
       .intermediate = MoeWidth(0),
       .layer_rule = LayerRule::kIfEnabled,
       .expert = {.activation_key = "hidden_activation", .activation = "gelu_pytorch_tanh"},
       .names = {.block = {""}, .router = {"router.proj.weight"}, .router_norm = "router.scale",
                 .expert_scale = "router.per_expert_scale"}},

      {.model_types = {"nemotron_h"},
       .hidden = 4096, .experts = 8, .top_k = TopK(2), .intermediate = MoeWidth(7688),
       .shared_width = {"moe_shared_expert_intermediate_size", 7688}, .latent = {"moe_latent_size"},
       .layer_rule = LayerRule::kPattern,
       .router = BiasedSigmoid(1, 1, 1.0),
       .expert = {.activation_key = "mlp_hidden_act", .activation = "relu2",
                  .layout = ops::GateLayout::kNoGate},
       .names = {.block = {"mixer."}, .mlp = {.gate = nullptr}, .w13 = {"experts.up_proj"},
                 .shared = "shared_experts."}},
  };
  // clang-format on
  return *kFamilies;
}

}  // namespace expertd::service
