// MoeAlignBlockSize: slots sorted by expert, each expert padded to whole blocks.

#ifndef EXPERTD_KERNELS_ABI_OPS_MOE_ALIGN_BLOCK_SIZE_H_
#define EXPERTD_KERNELS_ABI_OPS_MOE_ALIGN_BLOCK_SIZE_H_

#include "kernels/abi/types.h"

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

#endif  // EXPERTD_KERNELS_ABI_OPS_MOE_ALIGN_BLOCK_SIZE_H_
