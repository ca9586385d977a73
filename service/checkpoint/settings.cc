#include "service/checkpoint/settings.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/abi/base/support.h"
#include "kernels/ops/limits.h"
#include "service/base/status.h"
#include "service/checkpoint/files/config.h"

namespace expertd::service {
namespace {

constexpr int64_t kMaxLayers = 4096;

const Family* FindFamily(Config& config) {
  const std::string type = config.Text("model_type", config.model_type());
  Names known;
  for (const Family& family : Families()) {
    if (absl::c_linear_search(family.model_types, type)) return &family;
    absl::c_copy(family.model_types, std::back_inserter(known));
  }
  config.Refuse("model_type", "the supported families are " + absl::StrJoin(known, ", "));
  return nullptr;
}

template <typename T>
void Require(Config& config, const char* key, bool holds, const T& supported) {
  if (holds) return;
  config.Refuse(key, absl::StrCat("only ", supported, " is supported in this family"));
}

// One of `choices`, of which the first is the default.
std::string Choose(Config& config, const char* key, const Names& choices) {
  std::string choice = config.Text(key, choices.front());
  Require(config, key, absl::c_linear_search(choices, choice), absl::StrJoin(choices, " or "));
  return choice;
}

bool ReadOption(Config& config, const char* key, const Option<bool>& option) {
  const bool value = config.Flag(key, option.fallback);
  Require(config, key, option.configurable || value == option.fallback,
          option.fallback ? "true" : "false");
  return value;
}

double ReadOption(Config& config, const char* key, const Option<double>& option) {
  const double value = config.Number(key, option.fallback);
  Require(config, key, option.configurable || value == option.fallback, option.fallback);
  return value;
}

float Positive(Config& config, const char* key, const Option<double>& option) {
  const auto value = static_cast<float>(ReadOption(config, key, option));
  if (!std::isfinite(value) || value <= 0) config.Refuse(key, "must be finite and above 0");
  return value;
}

int64_t ReadSize(Config& config, const Size& size, int64_t min, int64_t max) {
  return size.key == nullptr ? 0 : config.Integer(size.key, size.fallback, min, max);
}

// transformers maps these keys to each other, and saves another than it was given.
int64_t ReadExpertCount(Config& config, const Family& family) {
  int64_t count = 0;
  for (const char* key : {"n_routed_experts", "num_local_experts", "num_experts"}) {
    if (!config.Has(key)) continue;
    const int64_t value = config.Integer(key, 0, 1, ops::kMaxExperts);
    if (count != 0 && value != count) {
      config.Refuse(key, absl::StrCat("another key gives ", count, " experts"));
    }
    count = value;
  }
  return count != 0 ? count : config.Integer("num_experts", family.experts, 1, ops::kMaxExperts);
}

void ReadSizes(Config& config, const Family& family, MoeSettings& settings) {
  settings.hidden = config.Integer("hidden_size", family.hidden, 1, ops::kMaxWidth);
  settings.latent = ReadSize(config, family.latent, 0, ops::kMaxWidth);
  settings.intermediate = ReadSize(config, family.intermediate, 1, ops::kMaxWidth);
  settings.shared_intermediate = ReadSize(config, family.shared_width, 0, ops::kMaxWidth);
  // DeepSeek's own code saves null for no shared experts.
  if (const Size& count = family.shared_count; count.key != nullptr && !config.IsNull(count.key)) {
    settings.shared_intermediate =
        ReadSize(config, count, 0, ops::kMaxWidth / settings.intermediate) * settings.intermediate;
  }
  settings.experts = ReadExpertCount(config, family);
  settings.top_k =
      ReadSize(config, family.top_k, 1,
               family.router.weight_on_input ? 1 : std::min(settings.experts, ops::kMaxTopK));
}

void ReadRouting(Config& config, const Family& family, MoeSettings& settings) {
  const RouterTraits& traits = family.router;
  Choose(config, "scoring_func", {traits.scoring == EXPERTD_SOFTMAX ? "softmax" : "sigmoid"});
  const std::string method = Choose(config, "topk_method", traits.methods);
  settings.selection_bias = method == "noaux_tc";
  settings.routing = {.scoring = traits.scoring,
                      .scale = Positive(config, "routed_scaling_factor", traits.scale),
                      .renormalize = ReadOption(config, "norm_topk_prob", traits.renormalize),
                      .rank_by_logits = traits.rank_by_logits,
                      .add_epsilon = traits.add_epsilon};
  if (family.names.router_norm != nullptr) {
    settings.rms_epsilon = Positive(config, "rms_norm_eps", {1e-6, true});
  }
  if (method == "greedy") return;

  const int64_t groups = config.Integer("n_group", traits.n_group, 1, settings.experts);
  if (settings.experts % groups != 0) {
    config.Refuse("n_group", absl::StrCat("must divide the ", settings.experts, " experts"));
  }
  const int64_t fewest = CeilDiv(settings.top_k, settings.experts / groups);
  const int64_t kept = config.Integer("topk_group", traits.topk_group, fewest, groups);
  if (groups == 1) return;
  settings.routing.n_group = groups;
  settings.routing.topk_group = kept;
  settings.routing.group_top2 = settings.selection_bias;
}

ExpertdActivationKind ReadActivationKind(Config& config, const ExpertTraits& traits) {
  if (traits.activation_key == nullptr) return EXPERTD_SWIGLUOAI;
  const std::map<std::string, ExpertdActivationKind> kinds = {
      {"silu", EXPERTD_SILU},          {"swish", EXPERTD_SILU},
      {"gelu", EXPERTD_GELU},          {"gelu_pytorch_tanh", EXPERTD_GELU_TANH},
      {"gelu_new", EXPERTD_GELU_TANH}, {"relu2", EXPERTD_RELU2}};
  const auto kind = kinds.find(config.Text(traits.activation_key, traits.activation));
  if (kind != kinds.end()) return kind->second;
  const auto name = [](std::string* out, const auto& entry) { out->append(entry.first); };
  config.Refuse(traits.activation_key,
                "the supported activations are " + absl::StrJoin(kinds, ", ", name));
  return EXPERTD_SILU;
}

template <typename Predicate>
std::vector<bool> LayersWhere(int64_t count, Predicate has_experts) {
  std::vector<bool> layers(count);
  for (int64_t i = 0; i < count; ++i) layers[i] = has_experts(i);
  return layers;
}

std::vector<bool> PatternLayers(Config& config) {
  for (const char* key : {"layers_block_type", "layer_types"}) {
    if (const auto types = config.Texts(key)) {
      return LayersWhere(types->size(), [&](int64_t i) { return (*types)[i] == "moe"; });
    }
  }
  const std::string pattern = config.Text("hybrid_override_pattern", "ME*-");
  return LayersWhere(pattern.size(), [&](int64_t i) { return pattern[i] == 'E'; });
}

std::vector<bool> LeadingDenseLayers(Config& config, const Family& family, int64_t count) {
  config.Integer("moe_layer_freq", 1, 1, 1);
  if (const auto types = config.Texts("mlp_layer_types")) {
    if (std::ssize(*types) >= count) {
      return LayersWhere(count, [&](int64_t i) { return (*types)[i] == "sparse"; });
    }
    config.Refuse("mlp_layer_types", absl::StrCat("must cover all ", count, " layers"));
  }
  const int64_t dense =
      config.Integer("first_k_dense_replace", family.leading_dense, 0, kMaxLayers);
  return LayersWhere(count, [&](int64_t i) { return i >= dense; });
}

// Every step-th layer, counting from 1, but for those in `dense`.
std::vector<bool> SteppedLayers(Config& config, const char* step_key, int64_t count,
                                const std::vector<int64_t>& dense) {
  const int64_t step = config.Integer(step_key, 1, 1, kMaxLayers);
  return LayersWhere(
      count, [&](int64_t i) { return (i + 1) % step == 0 && !absl::c_linear_search(dense, i); });
}

std::vector<bool> ReadLayers(Config& config, const Family& family) {
  if (family.layer_rule == LayerRule::kPattern) return PatternLayers(config);
  const int64_t count = config.Integer("num_hidden_layers", family.layers, 1, kMaxLayers);
  switch (family.layer_rule) {
    case LayerRule::kIfEnabled:
      return std::vector<bool>(count, config.Flag("enable_moe_block", false));
    case LayerRule::kSparseStep:
      return SteppedLayers(config, "decoder_sparse_step", count,
                           config.Integers("mlp_only_layers").value_or(std::vector<int64_t>()));
    case LayerRule::kLeadingDense:
      return LeadingDenseLayers(config, family, count);
    case LayerRule::kInterleaved:
      if (const auto listed = config.Integers("moe_layers")) {
        return LayersWhere(count, [&](int64_t i) { return absl::c_linear_search(*listed, i); });
      }
      return SteppedLayers(config, "interleave_moe_layer_step", count, {});
    default:
      return std::vector<bool>(count, true);
  }
}

}  // namespace

absl::StatusOr<MoeSettings> ReadSettings(const std::filesystem::path& config_json) {
  EXPERTD_ASSIGN_OR_RETURN(Config config, Config::Read(config_json));
  Schemes schemes = ReadSchemes(config.Quantization());
  const Family* const family = FindFamily(config);
  EXPERTD_RETURN_IF_ERROR(config.status());

  MoeSettings settings = {.model_type = config.model_type(),
                          .family = family,
                          .has_experts = ReadLayers(config, *family),
                          .schemes = std::move(schemes)};
  if (config.status().ok() && !absl::c_linear_search(settings.has_experts, true)) {
    return absl::InvalidArgumentError(
        absl::StrCat(config_json.string(), " describes a dense model: no layer has experts"));
  }
  ReadSizes(config, *family, settings);
  ReadRouting(config, *family, settings);
  ReadOption(config, "mlp_bias", Option<bool>{false});
  ReadOption(config, "swiglu_limit", Option<double>{family->expert.swiglu_limit});
  ReadOption(config, "swiglu_alpha", Option<double>{family->expert.swiglu_alpha});
  if (config.Has("block_configs")) {
    config.Refuse("block_configs", "settings that differ from layer to layer are not supported");
  }
  EXPERTD_ASSIGN_OR_RETURN(settings.activation,
                           ops::MakeActivation({ReadActivationKind(config, family->expert)}));
  EXPERTD_RETURN_IF_ERROR(config.status());
  return settings;
}

}  // namespace expertd::service
