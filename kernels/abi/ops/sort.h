// The ops that sort slots by expert and sum them again, for engines with their own GEMMs.

#ifndef EXPERTD_KERNELS_ABI_OPS_SORT_H_
#define EXPERTD_KERNELS_ABI_OPS_SORT_H_

#include "kernels/abi/base/types.h"

// Rows of EXPERTD_OPS, in kernels/abi/module.h.
#define EXPERTD_SORT_OPS(X)                                                   \
  X(EXPERTD_OP_MOE_ALIGN_BLOCK_SIZE, MoeAlignBlockSize, moe_align_block_size) \
  X(EXPERTD_OP_MOE_PERMUTE, MoePermute, moe_permute)                          \
  X(EXPERTD_OP_MOE_UNPERMUTE, MoeUnpermute, moe_unpermute)                    \
  X(EXPERTD_OP_MOE_SUM, MoeSum, moe_sum)

// MoeAlignBlockSize: slots sorted by expert, each expert padded to whole blocks.
//
// With N = T * K and B = block_size. An id outside [0, num_experts) drops its slot,
// and is reported unless it is -1. The sort is stable; every entry that names no
// slot is N, and every block past the last is -1.
typedef struct ExpertdMoeAlignBlockSizeArgs {
  ExpertdTensor topk_ids;  // [T, K] i32, u32 or i64
  // [num_experts] i32, optional. Ids are translated before the sort; -1 drops a
  // slot, and an entry outside [-1, num_experts) that an id selects is reported.
  ExpertdTensor expert_map;
  // out [L] i32, L >= min(N + num_experts * (B - 1), N * B)
  ExpertdTensor sorted_token_ids;
  ExpertdTensor expert_ids;           // out [at least ceil(L / B)] i32
  ExpertdTensor num_tokens_post_pad;  // out [1] i32
  ExpertdStatusRecord* status;
  int64_t num_experts;
  int64_t block_size;
  uint8_t drop_invalid_ids;  // No id is reported.
} ExpertdMoeAlignBlockSizeArgs;

// MoePermute: one copy of a token's row for each of its slots, sorted by expert.
//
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

// MoeUnpermute: out[t] = sum over k of topk_weights[t,k] * permuted[inv_permuted_idx[t,k]].
//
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

// MoeSum: out[t] = scale * sum over k of x[t,k].
//
// Summed in f32 in ascending k, and rounded once. A slot whose id is -1, or maps
// to -1, is left out. An id below -1 or past the map's end is reported, as is an
// entry below -1 that an id selects.
typedef struct ExpertdMoeSumArgs {
  ExpertdTensor x;           // [T, K, H] f32, f16 or bf16
  ExpertdTensor topk_ids;    // [T, K] i32, u32 (all ones is -1) or i64, optional
  ExpertdTensor expert_map;  // [E] i32, optional, with topk_ids
  ExpertdTensor out;         // out [T, H] x's dtype; kernels also round f32 to f16 or bf16
  ExpertdStatusRecord* status;
  float scale;
} ExpertdMoeSumArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_SORT_H_
