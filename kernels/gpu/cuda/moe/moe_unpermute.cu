#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/moe/moe_unpermute.h"

namespace expertd::cuda {

const ExpertdKernel* const* MoeUnpermuteKernels() {
  return KernelList<portable::MoeUnpermuteKernel>();
}

}  // namespace expertd::cuda
