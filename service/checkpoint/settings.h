// What config.json says of a model's MoE layers, read by the rules of its family.

#ifndef EXPERTD_SERVICE_CHECKPOINT_SETTINGS_H_
#define EXPERTD_SERVICE_CHECKPOINT_SETTINGS_H_

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/abi/base/experts.h"
#include "kernels/abi/ops/route.h"
#include "service/checkpoint/family.h"
#include "service/checkpoint/formats/quantisation.h"
#include "service/checkpoint/layer_kinds.h"

namespace expertd::service {

struct MoeSettings {
  // Of a layer's routed experts, or of its shared ones.
  ExpertdActivation ActivationOf(int64_t layer, bool shared) const;

  std::string model_type;
  const Family* family;
  std::vector<LayerKind> layers;  // At least one is not dense.

  int64_t hidden;
  int64_t latent;  // The width that routed experts read and write; 0 if it is `hidden`.
  int64_t intermediate;
  int64_t shared_intermediate;  // Of all shared experts together; 0 if there is none.
  int64_t experts;
  int64_t identity_experts;  // Follow the others, and are the frontend's.
  int64_t top_k;
  int64_t vocabulary;  // The rows of a hashed layer's table.

  ExpertdActivation activation;  // But for the limits, which ActivationOf settles.
  std::map<int64_t, float> layer_limits;
  std::map<int64_t, float> shared_layer_limits;
  ExpertdRouteArgs routing;  // The options alone.
  bool selection_bias;
  float rms_epsilon;     // 0 unless the router normalises its input.
  float latent_epsilon;  // 0 unless the sum of latent experts is normalised.
  float shared_weight = 1;

  Schemes schemes;  // The quantised forms that experts may have.
};

// Refuses, by its key, a setting that changes the result and is not supported.
absl::StatusOr<MoeSettings> ReadSettings(const std::filesystem::path& config_json);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_SETTINGS_H_
