// The check of MoePermute's arguments.

#ifndef EXPERTD_KERNELS_OPS_MOE_MOE_PERMUTE_H_
#define EXPERTD_KERNELS_OPS_MOE_MOE_PERMUTE_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/moe_permute.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdMoePermuteArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_MOE_MOE_PERMUTE_H_
