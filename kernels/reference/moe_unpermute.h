// MoeUnpermute on the host, written to be read.

#ifndef EXPERTD_KERNELS_REFERENCE_MOE_UNPERMUTE_H_
#define EXPERTD_KERNELS_REFERENCE_MOE_UNPERMUTE_H_

#include "kernels/abi/ops/moe_unpermute.h"

namespace expertd::ops {

void Reference(const ExpertdMoeUnpermuteArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_MOE_UNPERMUTE_H_
