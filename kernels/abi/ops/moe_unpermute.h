// MoeUnpermute: out[t] = sum over k of topk_weights[t,k] * permuted[inv_permuted_idx[t,k]].

#ifndef EXPERTD_KERNELS_ABI_OPS_MOE_UNPERMUTE_H_
#define EXPERTD_KERNELS_ABI_OPS_MOE_UNPERMUTE_H_

#include "kernels/abi/types.h"

// Summed in f32 in ascending k, and rounded once. Rows from V on are left out,
// where V is the last offset, or R without offsets. A row outside
// [0, max(R, T * K)), or a V outside [0, R], is reported.
typedef struct ExpertdMoeUnpermuteArgs {
  ExpertdTensor permuted;                   // [R, H] f32, f16 or bf16
  ExpertdTensor topk_weights;               // [T, K] f32
  ExpertdTensor inv_permuted_idx;           // [T, K] i32
  ExpertdTensor expert_first_token_offset;  // [local experts + 1] i64, optional
  ExpertdTensor out;                        // out [T, H] permuted's dtype
  ExpertdStatusRecord* status;
} ExpertdMoeUnpermuteArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_MOE_UNPERMUTE_H_
