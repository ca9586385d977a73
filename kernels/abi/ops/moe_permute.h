// MoePermute: one copy of a token's row for each of its slots, sorted by expert.

#ifndef EXPERTD_KERNELS_ABI_OPS_MOE_PERMUTE_H_
#define EXPERTD_KERNELS_ABI_OPS_MOE_PERMUTE_H_

#include "kernels/abi/types.h"

// With N = T * K. The sort is stable: first the V slots of local experts, by
// local id; then those that expert_map sends to -1, by global id; then those
// with an id outside [0, num_experts), which is reported unless it is -1.
typedef struct ExpertdMoePermuteArgs {
  ExpertdTensor x;         // [T, H] any dtype
  ExpertdTensor topk_ids;  // [T, K] i32, u32 or i64
  // [num_experts] i32, needed if there are fewer local experts. An entry outside
  // [-1, local experts) that an id selects is reported.
  ExpertdTensor expert_map;
  ExpertdTensor permuted;                   // out [N, H] x's dtype; rows from V on are zero
  ExpertdTensor expert_first_token_offset;  // out [local experts + 1] i64, ending in V
  ExpertdTensor inv_permuted_idx;           // out [T, K] i32: slot -> row
  ExpertdTensor permuted_idx;               // out [N] i32: row -> slot, N from V on
  ExpertdStatusRecord* status;
  int64_t num_experts;
  uint8_t drop_invalid_ids;  // No id is reported.
} ExpertdMoePermuteArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_MOE_PERMUTE_H_
