// MoeSum on the host, written to be read.

#ifndef EXPERTD_KERNELS_REFERENCE_MOE_SUM_H_
#define EXPERTD_KERNELS_REFERENCE_MOE_SUM_H_

#include "kernels/abi/ops/moe_sum.h"

namespace expertd::ops {

void Reference(const ExpertdMoeSumArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_MOE_SUM_H_
