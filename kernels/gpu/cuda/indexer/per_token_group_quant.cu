#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/indexer/per_token_group_quant.h"

namespace expertd::cuda {

const ExpertdKernel* const* PerTokenGroupQuantKernels() {
  return KernelList<portable::PerTokenGroupQuantKernel>();
}

}  // namespace expertd::cuda
