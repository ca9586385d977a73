#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/cuda/launcher.cuh"
#include "kernels/gpu/portable/indexer/indexer_k_quant_and_cache.h"

namespace expertd::cuda {

const ExpertdKernel* const* IndexerKQuantAndCacheKernels() {
  return KernelList<portable::IndexerKQuantAndCacheKernel>();
}

}  // namespace expertd::cuda
