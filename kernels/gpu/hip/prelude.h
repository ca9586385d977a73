// Included before all else in device code, as nvcc does with CUDA's runtime.

#ifndef EXPERTD_KERNELS_GPU_HIP_PRELUDE_H_
#define EXPERTD_KERNELS_GPU_HIP_PRELUDE_H_

// Lanes in a wave of the GPU that this pass compiles for.
#ifdef __GFX9__
#define EXPERTD_HIP_WIDTH 64
#else
#define EXPERTD_HIP_WIDTH 32
#endif

// Older HIP headers need this macro, which newer compilers lack.
#ifndef __AMDGCN_WAVEFRONT_SIZE
#define __AMDGCN_WAVEFRONT_SIZE EXPERTD_HIP_WIDTH
#endif

#include <hip/hip_runtime.h>

#endif  // EXPERTD_KERNELS_GPU_HIP_PRELUDE_H_
