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
#include "kernels/ops/experts.h"
#include "kernels/ops/limits.h"
#include "service/base/status.h"
#include "service/checkpoint/files/config.h"
#include "service/checkpoint/setting_reader.h"

namespace expertd::service {
namespace {

const Family* FindFamily(Config& config) {
  const std::string type = config.Text("model_type", config.model_type());
  Names known;
  for (const Family& family : Families()) {
    if (absl::c_linear_search(family.model_types, type)) return &family;
    absl::c_copy(family.model_types, std::back_inserter(known));
  }
  absl::c_sort(known);
  config.Refuse(
      "model_type",
      absl::StrCat("expertd does not know that family. Without --model, a frontend can "
                   "still copy its experts to the daemon: use load_experts, or "
                   "experts_implementation=\"expertd\" in transformers. The families are ",
                   absl::StrJoin(known, ", ")));
  return nullptr;
}

void ReadSizes(Config& config, const Family& family, MoeSettings& settings) {
  settings.hidden = ReadSize(config, family.hidden, 1, ops::kMaxWidth);
  settings.latent = ReadSize(config, family.latent, 0, ops::kMaxWidth);
  settings.intermediate = ReadSize(config, family.intermediate, 1, ops::kMaxWidth);
  settings.shared_intermediate = ReadSize(config, family.shared_width, 0, ops::kMaxWidth);
  // DeepSeek's own code saves null for no shared experts.
  const Size& count = family.shared_count;
  if (!count.keys.empty() &&
      absl::c_none_of(count.keys, [&](const std::string& key) { return IsNull(config, key); })) {
    settings.shared_intermediate =
        ReadSize(config, count, 0, ops::kMaxWidth / settings.intermediate) * settings.intermediate;
  }
  settings.experts = ReadSize(config, family.experts, 1, ops::kMaxExperts);
  settings.identity_experts = ReadSize(config, family.identity_experts, 0, ops::kMaxExperts);
  const int64_t most = std::min(settings.experts + settings.identity_experts, ops::kMaxTopK);
  settings.top_k = ReadSize(config, family.top_k, 1, family.router.weight_on_input ? 1 : most);
  if (settings.latent != 0 && ReadFlag(config, family.latent_norm)) {
    settings.latent_epsilon = ReadPositive(config, {1e-5, {"rms_norm_eps"}});
  }
}

ExpertdScoring ReadScoring(Config& config, const RouterTraits& traits) {
  ExpertdScoring scoring = traits.scoring;
  if (traits.scoring_key != nullptr &&
      ReadChoice(config, {"softmax", {traits.scoring_key}}, {"softmax", "sigmoid"}) == "sigmoid") {
    scoring = EXPERTD_SIGMOID;
  }
  Names names = {scoring == EXPERTD_SOFTMAX   ? "softmax"
                 : scoring == EXPERTD_SIGMOID ? "sigmoid"
                                              : "sqrtsoftplus"};
  if (traits.scoring_alias != nullptr) names.emplace_back(traits.scoring_alias);
  for (const char* key :
       {"scoring_func", "score_func", "moe_router_activation", "moe_router_activation_func"}) {
    ExpectText(config, key, names);
  }
  return scoring;
}

void ReadGroups(Config& config, const RouterTraits& traits, MoeSettings& settings) {
  Names methods = {settings.selection_bias ? "noaux_tc" : "greedy"};
  if (traits.grouping == Grouping::kBestIfAsked) methods.emplace_back("group_limited_greedy");
  const std::string method = ReadChoice(config, {methods.front(), {"topk_method"}}, methods);
  if (traits.grouping == Grouping::kNone && settings.selection_bias) {
    ExpectNumber(config, "n_group", 1);
  }
  if (traits.grouping != Grouping::kTopTwo && method != "group_limited_greedy") return;

  const int64_t groups = ReadSize(config, traits.n_group, 1, settings.experts);
  if (settings.experts % groups != 0) {
    Refuse(config, traits.n_group.keys,
           absl::StrCat("must divide the ", settings.experts, " experts"));
  }
  const int64_t fewest = CeilDiv(settings.top_k, settings.experts / groups);
  const int64_t kept = ReadSize(config, traits.topk_group, fewest, groups);
  if (groups == 1) return;
  settings.routing.n_group = groups;
  settings.routing.topk_group = kept;
  settings.routing.group_top2 = traits.grouping == Grouping::kTopTwo;
}

void ReadRouting(Config& config, const Family& family, MoeSettings& settings) {
  const RouterTraits& traits = family.router;
  ExpertdRouteArgs& routing = settings.routing;
  settings.selection_bias = ReadFlag(config, traits.selection_bias);
  routing = {.scoring = ReadScoring(config, traits),
             .softcap = static_cast<float>(ReadNumber(config, traits.softcap)),
             .scale = ReadPositive(config, traits.scale),
             .epsilon = traits.epsilon,
             .renormalize = ReadFlag(config, traits.renormalize),
             .rank_by_logits = traits.rank_by_logits};
  if (!std::isfinite(routing.softcap) || routing.softcap < 0) {
    Refuse(config, traits.softcap.keys, "must be finite and not negative");
  }
  // A family with the choice takes its softmax over the picks, whatever norm_topk_prob says.
  if (traits.scoring_key != nullptr && routing.scoring == EXPERTD_SOFTMAX)
    routing.renormalize = true;
  ExpectNumber(config, "routed_scaling_factor", routing.scale);
  for (const char* key : {"norm_topk_prob", "route_norm", "norm_expert_weight"}) {
    if (config.Has(key) || !absl::c_linear_search(traits.renormalize.keys, key))
      ExpectFlag(config, key, routing.renormalize);
  }
  ReadGroups(config, traits, settings);
  if (family.names.router_norm != nullptr) {
    settings.rms_epsilon = ReadPositive(config, {1e-6, {"rms_norm_eps"}});
  }
  if (family.layer_rule == LayerRule::kHashedFirst) {
    settings.vocabulary = config.Integer("vocab_size", 129280, 1, ops::kMaxVocabulary);
  }
  if (const char* key = family.expert.combination_key;
      key != nullptr && settings.shared_intermediate != 0 &&
      ReadChoice(config, {"average", {key}}, {"average", "sum"}) == "average") {
    routing.scale /= 2;
    settings.shared_weight = 0.5;
  }
}

ops::ActivationOptions ReadActivation(Config& config, const ExpertTraits& traits) {
  const std::map<std::string, ExpertdActivationKind> kinds = {
      {"silu", EXPERTD_SILU},           {"swish", EXPERTD_SILU},
      {"gelu", EXPERTD_GELU},           {"gelu_pytorch_tanh", EXPERTD_GELU_TANH},
      {"gelu_new", EXPERTD_GELU_TANH},  {"relu2", EXPERTD_RELU2},
      {"swigluoai", EXPERTD_SWIGLUOAI}, {"situ", EXPERTD_SITU}};
  ops::ActivationOptions options = {
      .kind = kinds.at(ReadChoice(config, traits.activation, traits.activations))};
  const bool lifted = !traits.limit.keys.empty() && IsNull(config, traits.limit.keys.front());
  const float limit = lifted ? kNoLimit : ReadPositive(config, traits.limit);
  const float alpha = ReadPositive(config, traits.alpha);
  ExpectNumber(config, "swiglu_limit", limit);
  ExpectNumber(config, "swiglu_alpha", alpha);
  if (options.kind == EXPERTD_SITU) {
    options.beta = ReadPositive(config, {1, {"activation_situ_beta"}});
    const char* const key = "activation_situ_linear_beta";
    options.linear_beta = config.Has(key) ? ReadPositive(config, {1, {key}}) : 0;
  } else {
    options.limit = limit;
    if (options.kind == EXPERTD_SWIGLUOAI) options.alpha = alpha;
  }
  return options;
}

// Step's lists, in which 0 or null is no limit.
std::map<int64_t, float> ReadLayerLimits(Config& config, const char* key) {
  std::map<int64_t, float> limits;
  const std::vector<double> listed = config.Numbers(key).value_or(std::vector<double>());
  for (int64_t i = 0; i < std::ssize(listed); ++i) {
    const auto limit = static_cast<float>(listed[i]);
    if (limit < 0 || !std::isfinite(limit)) config.Refuse(key, "must be finite and not negative");
    if (limit > 0) limits[i] = limit;
  }
  return limits;
}

absl::Status ReadActivations(Config& config, const ExpertTraits& traits, MoeSettings& settings) {
  EXPERTD_ASSIGN_OR_RETURN(settings.activation,
                           ops::MakeActivation(ReadActivation(config, traits)));
  if (!traits.limits_by_layer) return absl::OkStatus();
  settings.layer_limits = ReadLayerLimits(config, "swiglu_limits");
  settings.shared_layer_limits = ReadLayerLimits(config, "swiglu_limits_shared");
  return absl::OkStatus();
}

void ExpectFixedSettings(Config& config, const Family& family) {
  ExpectFlag(config, "mlp_bias", false);
  for (const auto& [key, value] : family.fixed_flags) ExpectFlag(config, key, value);
  for (const auto& [key, value] : family.fixed_numbers) {
    if (IsNull(config, key)) Refuse(config, {key}, absl::StrCat("must be ", value));
    ExpectNumber(config, key, value);
  }
  if (config.Has("block_configs")) {
    config.Refuse("block_configs", "settings that differ from layer to layer are not supported");
  }
}

}  // namespace

ExpertdActivation MoeSettings::ActivationOf(int64_t layer, bool shared) const {
  ExpertdActivation own = activation;
  if (shared && !family->expert.shared_has_limit) own.limit = kNoLimit;
  const std::map<int64_t, float>& limits = shared ? shared_layer_limits : layer_limits;
  if (const auto limit = limits.find(layer); limit != limits.end()) {
    own.kind = EXPERTD_SWIGLUSTEP;
    own.limit = limit->second;
  }
  return own;
}

absl::StatusOr<MoeSettings> ReadSettings(const std::filesystem::path& config_json) {
  EXPERTD_ASSIGN_OR_RETURN(Config config, Config::Read(config_json));
  Schemes schemes = ReadSchemes(config.Quantization());
  const Family* const family = FindFamily(config);
  EXPERTD_RETURN_IF_ERROR(config.status());

  MoeSettings settings = {.model_type = config.model_type(),
                          .family = family,
                          .layers = ReadLayerKinds(config, *family),
                          .routing = {.scale = 1},
                          .schemes = std::move(schemes)};
  if (config.status().ok() &&
      absl::c_count(settings.layers, LayerKind::kDense) == std::ssize(settings.layers)) {
    return absl::InvalidArgumentError(
        absl::StrCat(config_json.string(), " describes a dense model: no layer has experts"));
  }
  ReadSizes(config, *family, settings);
  if (!family->router.in_frontend) ReadRouting(config, *family, settings);
  ExpectFixedSettings(config, *family);
  EXPERTD_RETURN_IF_ERROR(ReadActivations(config, family->expert, settings));
  EXPERTD_RETURN_IF_ERROR(config.status());
  return settings;
}

}  // namespace expertd::service
