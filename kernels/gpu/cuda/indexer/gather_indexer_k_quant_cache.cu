#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/indexer/gather_indexer_k_quant_cache.h"

namespace expertd::cuda {

const ExpertdKernel* const* GatherIndexerKQuantCacheKernels() {
  return KernelList<portable::GatherIndexerKQuantCacheKernel>();
}

}  // namespace expertd::cuda
