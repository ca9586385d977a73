// Each op's kernels, best first and ending in null, from the file of the op's name.

#ifndef EXPERTD_KERNELS_GPU_CUDA_KERNELS_H_
#define EXPERTD_KERNELS_GPU_CUDA_KERNELS_H_

#include "kernels/abi/module.h"

namespace expertd::cuda {

const ExpertdKernel* const* RouteKernels();
const ExpertdKernel* const* ProjectKernels();
const ExpertdKernel* const* RouterKernels();  // With sm_90a alone.
const ExpertdKernel* const* FusedMoeKernels();
const ExpertdKernel* const* MoeAlignBlockSizeKernels();
const ExpertdKernel* const* MoePermuteKernels();
const ExpertdKernel* const* MoeUnpermuteKernels();
const ExpertdKernel* const* MoeSumKernels();
const ExpertdKernel* const* PerTokenGroupQuantKernels();
const ExpertdKernel* const* IndexerKQuantAndCacheKernels();
const ExpertdKernel* const* GatherIndexerKQuantCacheKernels();
const ExpertdKernel* const* Fp8MqaLogitsKernels();
const ExpertdKernel* const* Fp8PagedMqaLogitsKernels();
const ExpertdKernel* const* IndexerSelectKernels();
const ExpertdKernel* const* TopKPerRowKernels();

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_KERNELS_H_
