#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/moe/moe_align_block_size.h"

namespace expertd::cuda {

const ExpertdKernel* const* MoeAlignBlockSizeKernels() {
  return KernelList<portable::MoeAlignBlockSizeKernel>();
}

}  // namespace expertd::cuda
