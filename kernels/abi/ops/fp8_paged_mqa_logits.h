// Fp8PagedMqaLogits: Fp8MqaLogits on the keys that each request has in the cache.

#ifndef EXPERTD_KERNELS_ABI_OPS_FP8_PAGED_MQA_LOGITS_H_
#define EXPERTD_KERNELS_ABI_OPS_FP8_PAGED_MQA_LOGITS_H_

#include "kernels/abi/indexer_cache.h"
#include "kernels/abi/types.h"

// Row b * n + i is scored for its first seq_lens[b] - n + i + 1 keys, or with 2-D
// lengths its first seq_lens[b,i]; a negative length is 0. Reported: a length past
// L or past the table's row, and a block outside the cache that holds a wanted key.
typedef struct ExpertdFp8PagedMqaLogitsArgs {
  ExpertdTensor q;  // [B, n, H, 128] the cache's format
  ExpertdIndexerCache cache;
  ExpertdTensor weights;      // [B * n, H] f32
  ExpertdTensor seq_lens;     // [B] or [B, n] i32
  ExpertdTensor block_table;  // [B, max blocks] i32
  ExpertdTensor logits;       // out [B * n, L] f32
  ExpertdStatusRecord* status;
  uint8_t clean;  // Other columns become -inf; otherwise they are not written.
} ExpertdFp8PagedMqaLogitsArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_FP8_PAGED_MQA_LOGITS_H_
