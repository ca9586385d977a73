// No matrix kernel of these modules has run on its hardware, so each must first agree with
// the portable kernel on the device at hand.

#ifndef EXPERTD_KERNELS_GPU_COMMON_SELF_CHECK_H_
#define EXPERTD_KERNELS_GPU_COMMON_SELF_CHECK_H_

#include "kernels/gpu/common/device.h"

namespace expertd::gpu {

// Records in the device's `traits` the kernels that fail, which disables them, and names them
// in `error`. It returns a failure only if a portable kernel cannot run.
ExpertdCode CheckMatrixKernels(ExpertdDevice* device, Traits& traits, ExpertdError* error);

}  // namespace expertd::gpu

#endif  // EXPERTD_KERNELS_GPU_COMMON_SELF_CHECK_H_
