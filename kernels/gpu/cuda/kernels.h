// Each op's kernels, best first and ending in null.

#ifndef EXPERTD_KERNELS_GPU_CUDA_KERNELS_H_
#define EXPERTD_KERNELS_GPU_CUDA_KERNELS_H_

#include "kernels/abi/module.h"

namespace expertd::cuda {

// From the source of the op's name.
const ExpertdKernel* const* ProjectKernels();
const ExpertdKernel* const* RouterKernels();  // With sm_90a alone.
const ExpertdKernel* const* FusedMoeKernels();

// As their namesakes in kernels/gpu/portable/kernels.h: null for any other op.
const ExpertdKernel* const* PlainKernels(ExpertdOp op);
const ExpertdKernel* const* ScoringKernels(ExpertdOp op);

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_KERNELS_H_
