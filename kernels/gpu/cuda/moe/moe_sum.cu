#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/moe/moe_sum.h"

namespace expertd::cuda {

const ExpertdKernel* const* MoeSumKernels() { return KernelList<portable::MoeSumKernel>(); }

}  // namespace expertd::cuda
