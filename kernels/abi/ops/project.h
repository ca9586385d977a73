// Project: out = x * weight^T + bias + addend, summed in f32. It is a layer's
// router, and the projections around latent experts.

#ifndef EXPERTD_KERNELS_ABI_OPS_PROJECT_H_
#define EXPERTD_KERNELS_ABI_OPS_PROJECT_H_

#include "kernels/abi/base/types.h"

// A row's bits must not depend on T or on its place in the batch, so that a
// token picks the same experts whatever it is batched with.
typedef struct ExpertdProjectArgs {
  ExpertdTensor x;       // [T, H] bf16 or f16
  ExpertdTensor weight;  // [N, H] x's dtype or f32
  ExpertdTensor bias;    // [N] f32, optional
  ExpertdTensor addend;  // [T, N] f32, optional
  ExpertdTensor out;     // out [T, N] f32 or x's dtype
  // If above 0, the product is divided by sqrt(mean(x^2) + rms_epsilon).
  float rms_epsilon;
} ExpertdProjectArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_PROJECT_H_
