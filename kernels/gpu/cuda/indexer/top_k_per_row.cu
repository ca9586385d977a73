#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/indexer/top_k_per_row.h"

namespace expertd::cuda {

const ExpertdKernel* const* TopKPerRowKernels() { return KernelList<portable::TopKPerRowKernel>(); }

}  // namespace expertd::cuda
