// What tells one family of MoE models from another. Each is a row of the table in family.cc.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FAMILY_H_
#define EXPERTD_SERVICE_CHECKPOINT_FAMILY_H_

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "kernels/abi/ops/route.h"
#include "kernels/ops/experts.h"

namespace expertd::service {

// Alternatives: the published spelling first, then that of transformers' own modules.
using Names = std::vector<std::string>;

// A number in config.json, and what transformers takes in its absence; 0 if there is no default.
struct Size {
  const char* key = nullptr;  // Null where the family has no such thing.
  int64_t fallback = 0;
};

// A setting whose key is the same in all families. Where the family's code does not read it, a
// config.json that gives another value is refused.
template <typename T>
struct Option {
  T fallback;
  bool configurable = false;
};

// Which layers have experts.
enum class LayerRule {
  kAll,
  kIfEnabled,     // enable_moe_block
  kSparseStep,    // decoder_sparse_step and mlp_only_layers
  kLeadingDense,  // mlp_layer_types, or else first_k_dense_replace
  kInterleaved,   // moe_layers, or else interleave_moe_layer_step
  kPattern,       // layers_block_type, or else hybrid_override_pattern
};

struct RouterTraits {
  ExpertdScoring scoring = EXPERTD_SOFTMAX;
  // The values that topk_method may take, the default first.
  Names methods = {"greedy"};
  int64_t n_group = 0;
  int64_t topk_group = 0;
  Option<bool> renormalize = {true};  // norm_topk_prob
  bool add_epsilon = false;           // Renormalising divides by the sum plus 1e-20.
  Option<double> scale = {1};         // routed_scaling_factor
  bool rank_by_logits = false;
  bool weight_on_input = false;
};

struct ExpertTraits {
  const char* activation_key = "hidden_act";  // Null for swigluoai, whatever the config says.
  const char* activation = "silu";
  double swiglu_limit = std::numeric_limits<double>::infinity();
  double swiglu_alpha = 1;
  ops::GateLayout layout = ops::GateLayout::kGateFirst;
  bool transposed = false;  // Stacked matrices are [E, inputs, outputs].
};

struct MlpNames {
  const char* gate = "gate_proj.weight";
  const char* up = "up_proj.weight";
  const char* down = "down_proj.weight";
};

// All but `block` follow "model.layers.N.<block>"; null marks a tensor that the family lacks.
struct TensorNames {
  Names block = {"mlp."};
  Names router = {"gate.weight"};
  const char* router_bias = nullptr;
  const char* router_norm = nullptr;  // [H]: scales the router's input after an RMS norm.
  const char* expert_scale = nullptr;
  // Experts are stored one by one, under "experts.E.", or stacked.
  MlpNames mlp;
  Names w13 = {"experts.gate_up_proj"};
  Names w2 = {"experts.down_proj"};
  const char* b13 = nullptr;
  const char* b2 = nullptr;
  const char* shared = nullptr;  // Followed by the names in `mlp`.
  const char* shared_gate = nullptr;
};

struct Family {
  Names model_types;
  // transformers' defaults for num_hidden_layers, hidden_size and the count of experts.
  int64_t layers;
  int64_t hidden;
  int64_t experts;
  Size top_k;
  Size intermediate;
  Size shared_width;
  Size shared_count;  // In place of shared_width: multiples of `intermediate`.
  Size latent;
  LayerRule layer_rule = LayerRule::kAll;
  int64_t leading_dense = 0;
  RouterTraits router;
  ExpertTraits expert;
  TensorNames names;
};

const std::vector<Family>& Families();

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FAMILY_H_
