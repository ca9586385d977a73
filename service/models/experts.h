// Expert weights that are resident on a device.

#ifndef EXPERTD_SERVICE_MODELS_EXPERTS_H_
#define EXPERTD_SERVICE_MODELS_EXPERTS_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/ops/experts.h"
#include "service/device/device.h"

namespace expertd::service {

// Experts first_expert, first_expert + 1, ... of global_experts.
struct ResidentExperts {
  Experts weights;  // With their spec, device and bytes.
  int64_t first_expert;
  int64_t global_experts;
  bool cached = false;  // See ops::StoredExperts.
  ops::Rounding rounding = {};

  ops::StoredExperts stored() const { return {weights.handle(), weights.spec(), cached, rounding}; }
};

struct LoadExpertsOptions {
  ExpertdActivation activation;  // From ops::MakeActivation.
  int64_t first_expert = 0;
  int64_t global_experts = 0;  // 0 for first_expert + E.
};

// Checks the tensors, which lie in host memory, and copies them to `device`. It blocks for as
// long as that takes.
absl::StatusOr<ResidentExperts> LoadExperts(Device& device, const ops::StackedExperts& tensors,
                                            const LoadExpertsOptions& options);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MODELS_EXPERTS_H_
