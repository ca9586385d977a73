#include "service/models/experts.h"

#include <algorithm>
#include <utility>

#include "kernels/ops/limits.h"
#include "service/base/host_memory.h"
#include "service/base/status.h"

namespace expertd::service {

absl::StatusOr<ResidentExperts> LoadExperts(Device& device, const ops::StackedExperts& tensors,
                                            const LoadExpertsOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const ExpertdExpertsSpec spec,
                           ops::MakeSpec(tensors, options.activation));
  int64_t global_experts = options.global_experts;
  if (global_experts == 0) {
    // The cap keeps the sum from overflowing; such a range is refused all the same.
    global_experts = std::min(options.first_expert, ops::kMaxExperts) + spec.experts;
  }
  EXPERTD_RETURN_IF_ERROR(ops::CheckExpertRange(spec, options.first_expert, global_experts));
  EXPERTD_RETURN_IF_ERROR(ops::CheckValues(tensors, spec));
  EXPERTD_ASSIGN_OR_RETURN(Experts weights, device.CreateExperts(spec));
  const auto store = [&]() -> absl::Status {
    for (int64_t e = 0; e < spec.experts; ++e) {
      EXPERTD_RETURN_IF_ERROR(weights.Store(e, ops::ExpertSlice(tensors, e).source()));
    }
    return absl::OkStatus();
  };
  // Host pages are taken only as they are written.
  EXPERTD_RETURN_IF_ERROR(device.is_host() ? TakeHostMemory("the load", weights.bytes(), store)
                                           : store());
  return ResidentExperts{std::move(weights), options.first_expert, global_experts};
}

}  // namespace expertd::service
