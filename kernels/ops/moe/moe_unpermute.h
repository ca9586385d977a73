// The check of MoeUnpermute's arguments.

#ifndef EXPERTD_KERNELS_OPS_MOE_MOE_UNPERMUTE_H_
#define EXPERTD_KERNELS_OPS_MOE_MOE_UNPERMUTE_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/moe_unpermute.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdMoeUnpermuteArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_MOE_MOE_UNPERMUTE_H_
