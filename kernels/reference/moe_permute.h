// MoePermute on the host, written to be read.

#ifndef EXPERTD_KERNELS_REFERENCE_MOE_PERMUTE_H_
#define EXPERTD_KERNELS_REFERENCE_MOE_PERMUTE_H_

#include "kernels/abi/ops/moe_permute.h"

namespace expertd::ops {

void Reference(const ExpertdMoePermuteArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_MOE_PERMUTE_H_
