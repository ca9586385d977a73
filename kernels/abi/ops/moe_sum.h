// MoeSum: out[t] = scale * sum over k of x[t,k].

#ifndef EXPERTD_KERNELS_ABI_OPS_MOE_SUM_H_
#define EXPERTD_KERNELS_ABI_OPS_MOE_SUM_H_

#include "kernels/abi/types.h"

// Summed in f32 in ascending k, and rounded once. A slot whose id is -1, or maps
// to -1, is left out. An id below -1 or past the map's end is reported, as is an
// entry below -1 that an id selects.
typedef struct ExpertdMoeSumArgs {
  ExpertdTensor x;           // [T, K, H] f32, f16 or bf16
  ExpertdTensor topk_ids;    // [T, K] i32, u32 (all ones is -1) or i64, optional
  ExpertdTensor expert_map;  // [E] i32, optional, with topk_ids
  ExpertdTensor out;         // out [T, H] x's dtype
  ExpertdStatusRecord* status;
  float scale;
} ExpertdMoeSumArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_MOE_SUM_H_
