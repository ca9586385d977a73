// What the interface's handle of experts points to.

#ifndef EXPERTD_KERNELS_GPU_CUDA_MOE_EXPERTS_H_
#define EXPERTD_KERNELS_GPU_CUDA_MOE_EXPERTS_H_

#include "kernels/abi/base/experts.h"
#include "kernels/gpu/cuda/moe/packed_matrix.h"

struct ExpertdExperts {
  int device_index;
  ExpertdExpertsSpec spec;
  void* memory;  // Holds both matrices.
  bool owns_memory;
  expertd::cuda::PackedMatrix gate_up;
  expertd::cuda::PackedMatrix down;
};

#endif  // EXPERTD_KERNELS_GPU_CUDA_MOE_EXPERTS_H_
