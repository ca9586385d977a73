#include <algorithm>

#include "kernels/cpu/runtime/ops.h"

namespace expertd::cpu {
namespace {

int64_t WorkspaceFloats(const ExpertdProjectArgs& args) {
  return std::min<int64_t>(args.x.shape[0], kMaxProjectTokens) * PaddedWidth(args.x.shape[1]);
}

}  // namespace

uint64_t ScratchBytes(const Device& device, const ExpertdProjectArgs& args) {
  return device.pool.threads() * WorkspaceFloats(args) * sizeof(float);
}

void Run(Device& device, const ExpertdProjectArgs& args, void* scratch) {
  const int64_t tokens = args.x.shape[0];
  const int64_t columns = args.weight.shape[0];
  const int64_t token_tasks = CeilDiv(tokens, kMaxProjectTokens);
  // Tasks that run at the same time read the same weights.
  device.pool.ForEach(
      token_tasks * CeilDiv(columns, kMaxProjectColumns), [&](int64_t task, int thread) {
        const int64_t token = task % token_tasks * kMaxProjectTokens;
        const int64_t column = task / token_tasks * kMaxProjectColumns;
        device.isa.project(args, {token, std::min(tokens, token + kMaxProjectTokens)},
                           {column, std::min(columns, column + kMaxProjectColumns)},
                           static_cast<float*>(scratch) + thread * WorkspaceFloats(args));
      });
}

}  // namespace expertd::cpu
