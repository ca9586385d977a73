// What tells one family of MoE models from another. Each is a row of the table in family.cc.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FAMILY_H_
#define EXPERTD_SERVICE_CHECKPOINT_FAMILY_H_

#include <cstdint>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "kernels/abi/ops/route.h"

namespace expertd::service {

// Alternatives: the published spelling first, then that of transformers' own modules.
using Names = std::vector<std::string>;

// A setting of config.json, and what transformers takes in its absence. Its keys are synonyms, and
// "a.b" is key b of the object a. Without keys, the family always has the fallback.
template <typename T>
struct Setting {
  T fallback = {};
  Names keys;
};

// A fallback of 0 makes a size that the family needs a required key.
using Size = Setting<int64_t>;

// Which layers have experts.
enum class LayerRule {
  kAll,
  kIfEnabled,    // enable_moe_block
  kSparseStep,   // decoder_sparse_step and mlp_only_layers
  kListed,       // mlp_layer_types, moe_layer_freq or moe_layers_enum, or else `leading`
  kHashedFirst,  // All. mlp_layer_types, or else `leading`, says which pick by token id.
  kInterleaved,  // moe_layers, or else interleave_moe_layer_step
  kPattern,      // layers_block_type, or else hybrid_override_pattern
  kRange,        // moe_layer_start_index, moe_layer_end_index and moe_layer_interval
  kPeriodic,     // expert_layer_period and expert_layer_offset
};

// How the router ranks the groups of experts that n_group makes.
enum class Grouping {
  kNone,
  kBestIfAsked,  // By their best expert, if topk_method is group_limited_greedy.
  kTopTwo,       // By the sum of their two best.
};

struct RouterTraits {
  // Route cannot express this family's router, so the daemon holds the routed experts alone. The
  // other traits are then unused.
  bool in_frontend = false;
  ExpertdScoring scoring = EXPERTD_SOFTMAX;
  const char* scoring_key = nullptr;    // Chooses between softmax and sigmoid.
  const char* scoring_alias = nullptr;  // What published configs also call `scoring`.
  Setting<bool> selection_bias = {false};
  Grouping grouping = Grouping::kNone;
  Size n_group;
  Size topk_group;
  Setting<bool> renormalize = {true};
  float epsilon = 0;  // Renormalising divides by the weights' sum plus this.
  Setting<double> scale = {1};
  Setting<double> softcap = {0};
  bool rank_by_logits = false;
  bool weight_on_input = false;
};

inline constexpr double kNoLimit = std::numeric_limits<double>::infinity();

struct ExpertTraits {
  Setting<std::string> activation = {"silu", {"hidden_act"}};
  Names activations = {"silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu2"};
  Setting<double> limit = {kNoLimit};  // Clamps gate and up.
  bool shared_has_limit = true;
  // swiglu_limits and swiglu_limits_shared give each layer a limit, which applies after the SiLU.
  bool limits_by_layer = false;
  Setting<double> alpha = {1};
  bool gated = true;
  // Chooses between the sum and the mean of the routed and the shared experts.
  const char* combination_key = nullptr;
};

// One way in which a checkpoint stacks a layer's experts.
struct Stack {
  enum class Order {
    kUsual,       // [E, outputs, inputs]
    kTransposed,  // [E, inputs, outputs]
    kEither,      // The shapes tell which of those two.
    kFlat,        // [E * I, H], for the down projection too.
  };

  const char* up = "experts.gate_up_proj";  // Holds the gate too, unless `gate` is given.
  const char* down = "experts.down_proj";
  const char* gate = nullptr;
  Order order = Order::kUsual;
  bool interleaved = false;  // The rows of gate and up alternate.
};

// `block` follows "model.layers.N.", and the others follow the block, or the layer if they start
// with "../". Null or an empty list marks a tensor that the family lacks.
struct TensorNames {
  Names block = {"mlp."};
  Names router = {"gate.weight"};
  const char* router_bias = nullptr;
  const char* router_norm = nullptr;  // [H]: scales the router's input after an RMS norm.
  Names selection_bias = {"gate.e_score_correction_bias"};
  const char* expert_scale = nullptr;
  // Unless the experts are stored one by one, under "experts.E.".
  std::vector<Stack> stacks = {{}};
  const char* b13 = nullptr;
  const char* b2 = nullptr;
  const char* output_bias = nullptr;  // [H]: added to the layer's result.
  Names shared = {"shared_experts."};
  const char* shared_gate = nullptr;
  const char* latent_in = nullptr;
  const char* latent_out = nullptr;
  const char* latent_norm = nullptr;  // [L]: scales the experts' sum after an RMS norm.
  const char* frontends = nullptr;    // Lies in the block, but the frontend applies it.
};

struct Family {
  Names model_types;
  Size layers;
  Size hidden;
  Size experts;
  Size top_k;
  Size intermediate;
  Size shared_width;
  Size shared_count;  // In place of shared_width: multiples of `intermediate`.
  Size latent;
  Setting<bool> latent_norm;
  Size identity_experts;  // They follow the others, return their input, and are the frontend's.
  LayerRule layer_rule = LayerRule::kAll;
  Size leading;  // How many of the first layers differ from the rest, as layer_rule says.
  RouterTraits router;
  ExpertTraits expert;
  // Settings that would change the result, and the only value that is served.
  std::vector<std::pair<const char*, bool>> fixed_flags;
  std::vector<std::pair<const char*, double>> fixed_numbers;
  TensorNames names;
};

const std::vector<Family>& Families();

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FAMILY_H_
