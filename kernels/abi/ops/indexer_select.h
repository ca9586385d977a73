// IndexerSelect: a whole indexer step for a mixed batch. It stores the new keys,
// scores each token against its request's keys, and selects, with the results of
// the single ops on the same device.

#ifndef EXPERTD_KERNELS_ABI_OPS_INDEXER_SELECT_H_
#define EXPERTD_KERNELS_ABI_OPS_INDEXER_SELECT_H_

#include "kernels/abi/indexer_cache.h"
#include "kernels/abi/types.h"

// Request b has the Q tokens from cu_seq_lens[b] to cu_seq_lens[b + 1], and
// seq_lens[b] in all. Its token i sees max(0, seq_lens[b] - Q + i + 1) /
// tokens_per_key keys. Tokens from cu_seq_lens[B] on are padding, and select nothing.
//
// A 16-bit q is quantised as by PerTokenGroupQuant, with epsilon 1e-10 and a scale s
// for each head, and a head's weight becomes ((w * s) * a) * b in f32, where a and b
// are the floats nearest to 128^-0.5 and H^-0.5. An FP8 q takes its weights as they are.
//
// Reported: what IndexerKQuantAndCache reports; an entry of cu_seq_lens that is not
// 0 at first, is below the one before or is past T; a length of more than max_keys
// keys; and a block outside the cache that holds a wanted key.
typedef struct ExpertdIndexerSelectArgs {
  ExpertdTensor k;             // [any, 128] f32, f16 or bf16, optional
  ExpertdTensor slot_mapping;  // [as k] i32 or i64, with k
  ExpertdTensor q;             // [T, H, 128] f16, bf16 or the cache's format
  ExpertdTensor weights;       // [T, H] f32, or a 16-bit q's dtype
  ExpertdIndexerCache cache;   // in and out
  ExpertdTensor block_table;   // [B, max blocks] i32
  ExpertdTensor cu_seq_lens;   // [B + 1] i32
  ExpertdTensor seq_lens;      // [B] i32
  ExpertdTensor indices;       // out [T, K] i32, as TopKPerRow's
  ExpertdStatusRecord* status;
  int64_t tokens_per_key;  // At least 1.
  int64_t max_keys;        // Of a request: 1 to max blocks * P.
  // Rows are scored a few at a time, so that scratch stays within this if one
  // row and the checked copy of the table fit in it, and 40 bytes for each new key.
  uint64_t scratch_budget;
  uint8_t ue8m0;
  uint8_t translate;  // Gives cache slots in place of positions.
} ExpertdIndexerSelectArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_INDEXER_SELECT_H_
