#include <algorithm>

#include "kernels/cpu/runtime/ops.h"

namespace expertd::cpu {
namespace {

// Some ten microseconds of work: less is done sooner than it is shared.
constexpr int64_t kTaskLogits = 8192;

int64_t WorkspaceFloats(const Device& device, const ExpertdRouteArgs& args) {
  return RoundUp(RouteWorkspaceVectors(args.logits.shape[1]) * device.isa.lanes, kMaxLanes);
}

}  // namespace

uint64_t ScratchBytes(const Device& device, const ExpertdRouteArgs& args) {
  return device.pool.threads() * WorkspaceFloats(device, args) * sizeof(float);
}

void Run(Device& device, const ExpertdRouteArgs& args, void* scratch) {
  const int64_t tokens = args.logits.shape[0];
  const int64_t step = RoundUp(CeilDiv(kTaskLogits, args.logits.shape[1]), device.isa.lanes);
  device.pool.ForEach(CeilDiv(tokens, step), [&](int64_t task, int thread) {
    device.isa.route(args, {task * step, std::min(tokens, (task + 1) * step)},
                     static_cast<float*>(scratch) + thread * WorkspaceFloats(device, args));
  });
}

}  // namespace expertd::cpu
