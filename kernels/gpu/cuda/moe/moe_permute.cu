#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/moe/moe_permute.h"

namespace expertd::cuda {

const ExpertdKernel* const* MoePermuteKernels() { return KernelList<portable::MoePermuteKernel>(); }

}  // namespace expertd::cuda
