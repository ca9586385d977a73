// The check of FusedMoe's arguments.

#ifndef EXPERTD_KERNELS_OPS_FUSED_MOE_H_
#define EXPERTD_KERNELS_OPS_FUSED_MOE_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/fused_moe.h"

namespace expertd::ops {

// For any number of segments. Reads no data pointer.
absl::Status Check(const ExpertdFusedMoeArgs& args, const ExpertdExpertsSpec& spec);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_FUSED_MOE_H_
