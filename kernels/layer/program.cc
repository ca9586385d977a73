#include "kernels/layer/program.h"

#include <algorithm>

#include "kernels/layer/kernel_choice.h"
#include "kernels/layer/module.h"
#include "kernels/layer/router.h"

namespace expertd::layer {

absl::StatusOr<Program> Program::Choose(const ExpertdModule& module, const ExpertdDevice* device,
                                        absl::Span<const ops::Step> steps) {
  Program program;
  const auto append = [&](ExpertdOp op, const void* args, ops::Rounding rounding) {
    const ExpertdKernel* const kernel =
        PickKernel(module.kernels(op), device, args, rounding, [&](const ExpertdKernel& each) {
          ExpertdError unused;
          return each.supports(device, args, &unused) == EXPERTD_OK;
        });
    if (kernel == nullptr) return false;
    program.launches_.push_back({kernel, op == EXPERTD_OP_ROUTER});
    program.scratch_bytes_ = std::max(program.scratch_bytes_, kernel->scratch_bytes(device, args));
    return true;
  };
  for (size_t i = 0; i < steps.size(); ++i) {
    const ops::Step& step = steps[i];
    const auto router = i + 1 < steps.size() ? AsRouter(step, steps[i + 1]) : std::nullopt;
    if (router && append(EXPERTD_OP_ROUTER, &*router, {})) {
      ++i;
    } else if (!append(step.op(), step.args(), step.rounding())) {
      return absl::UnimplementedError(
          absl::StrCat("the ", module.name, " module has no kernel for this call",
                       Refusals(module.kernels(step.op()), device, step.args())));
    }
  }
  return program;
}

absl::Status Program::Enqueue(ExpertdStream* stream, absl::Span<const ops::Step> steps,
                              void* scratch, LaunchCached launch_cached) const {
  const ops::Step* step = steps.data();
  for (const auto [kernel, routes] : launches_) {
    const ExpertdRouterArgs router = routes ? RouterOf(step[0], step[1]) : ExpertdRouterArgs{};
    const void* const args = routes ? &router : step->args();
    absl::Status status = step->cached() ? launch_cached(*kernel, *step)
                                         : CallModule(kernel->launch, stream, args, scratch);
    if (!status.ok()) return status;
    step += routes ? 2 : 1;
  }
  return absl::OkStatus();
}

}  // namespace expertd::layer
