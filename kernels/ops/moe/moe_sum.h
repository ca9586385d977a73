// The check of MoeSum's arguments.

#ifndef EXPERTD_KERNELS_OPS_MOE_MOE_SUM_H_
#define EXPERTD_KERNELS_OPS_MOE_MOE_SUM_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/moe_sum.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdMoeSumArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_MOE_MOE_SUM_H_
