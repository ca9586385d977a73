// The ops of the sparse-attention indexer.

#ifndef EXPERTD_KERNELS_ABI_OPS_INDEXER_H_
#define EXPERTD_KERNELS_ABI_OPS_INDEXER_H_

#include "kernels/abi/base/indexer_cache.h"
#include "kernels/abi/base/types.h"

// Rows of EXPERTD_OPS, in kernels/abi/module.h.
#define EXPERTD_INDEXER_OPS(X)                                                              \
  X(EXPERTD_OP_PER_TOKEN_GROUP_QUANT, PerTokenGroupQuant, per_token_group_quant)            \
  X(EXPERTD_OP_INDEXER_K_QUANT_AND_CACHE, IndexerKQuantAndCache, indexer_k_quant_and_cache) \
  X(EXPERTD_OP_GATHER_INDEXER_K_QUANT_CACHE, GatherIndexerKQuantCache,                      \
    gather_indexer_k_quant_cache)                                                           \
  X(EXPERTD_OP_FP8_MQA_LOGITS, Fp8MqaLogits, fp8_mqa_logits)                                \
  X(EXPERTD_OP_FP8_PAGED_MQA_LOGITS, Fp8PagedMqaLogits, fp8_paged_mqa_logits)               \
  X(EXPERTD_OP_TOP_K_PER_ROW, TopKPerRow, top_k_per_row)                                    \
  X(EXPERTD_OP_INDEXER_SELECT, IndexerSelect, indexer_select)

// PerTokenGroupQuant: FP8 values, and a scale for each group of a row's columns.
//
// In f32, with true divisions: s = max(amax, epsilon) / F; if `ue8m0`, s is then
// max(s, 1e-10) rounded up to a power of two; a value is x / s, clamped to +-F and
// rounded to nearest even. A NaN does not count towards amax, and a quotient that
// is NaN is stored as 0x7f (fn) or 0x80 (fnuz). Every back end gives the same bytes.
typedef struct ExpertdPerTokenGroupQuantArgs {
  ExpertdTensor x;       // [T, C] f32, f16 or bf16; C is a multiple of group_size
  ExpertdTensor values;  // out [T, C] FP8
  ExpertdTensor scales;  // out [T, C / group_size] f32, or its transpose
  int64_t group_size;
  float epsilon;
  uint8_t ue8m0;
  uint8_t transposed_scales;
} ExpertdPerTokenGroupQuantArgs;

// IndexerKQuantAndCache: quantises keys into their slots of the cache.
//
// FP8 is made as by PerTokenGroupQuant with groups of 128 and epsilon 1e-4, and MXFP4
// as mxfp4.h says. A cache of f32, f16 or bf16 takes keys of that dtype, and copies
// them. A slot outside the cache is skipped, and is reported unless it is -1. Of two
// tokens with one slot, the later wins.
typedef struct ExpertdIndexerKQuantAndCacheArgs {
  ExpertdTensor k;             // [T, D] f32, f16 or bf16
  ExpertdTensor slot_mapping;  // [T] i32 or i64
  ExpertdIndexerCache cache;   // in and out
  ExpertdStatusRecord* status;
  uint8_t ue8m0;
  uint8_t skip_negative_slots;  // No negative slot is reported.
} ExpertdIndexerKQuantAndCacheArgs;

// GatherIndexerKQuantCache: the requests' FP8 keys, end to end, as they are stored.
//
// Row cu_seq_lens[b] + p is key p of request b. Rows from cu_seq_lens[B] on are not
// written. Reported: an entry of cu_seq_lens that is not 0 at first, is below the
// one before, is past N, or makes a request longer than its row of the table; and
// a block outside the cache that holds a wanted key.
typedef struct ExpertdGatherIndexerKQuantCacheArgs {
  ExpertdIndexerCache cache;
  ExpertdTensor block_table;  // [B, max blocks] i32
  ExpertdTensor cu_seq_lens;  // [B + 1] i32
  ExpertdTensor keys;         // out [N, D] the cache's format or u8
  ExpertdTensor key_scales;   // out [N, D / 128] f32
  ExpertdStatusRecord* status;
} ExpertdGatherIndexerKQuantCacheArgs;

// Fp8MqaLogits: the indexer's scores of dense keys,
// logits[m,j] = key_scales[j] * sum over h of weights[m,h] * max(0, q[m,h] . keys[j]).
//
// Row m is scored for j in [row_starts[m], row_ends[m]); an end before the start
// makes it empty. On one device, a score's bits depend on its query and key alone,
// and are those of Fp8PagedMqaLogits. Reported: a start outside [0, N], an end past
// N, and a relative window that is wider than the logits.
typedef struct ExpertdFp8MqaLogitsArgs {
  ExpertdTensor q;           // [M, H, D] FP8
  ExpertdTensor keys;        // [N, D] q's dtype
  ExpertdTensor key_scales;  // [N] f32
  ExpertdTensor weights;     // [M, H] f32
  ExpertdTensor row_starts;  // [M] i32
  ExpertdTensor row_ends;    // [M] i32
  ExpertdTensor logits;      // out [M, N] f32, or [M, any] if `relative`
  ExpertdStatusRecord* status;
  uint8_t relative;  // Key j goes to column j - row_starts[m].
  uint8_t clean;     // Other columns become -inf; otherwise they are not written.
} ExpertdFp8MqaLogitsArgs;

// Fp8PagedMqaLogits: Fp8MqaLogits on the keys that each request has in the cache.
//
// Row b * n + i is scored for its first seq_lens[b] - n + i + 1 keys, or with 2-D
// lengths its first seq_lens[b,i]; a negative length is 0. Reported: a length past
// L or past the table's row, and a block outside the cache that holds a wanted key.
typedef struct ExpertdFp8PagedMqaLogitsArgs {
  ExpertdTensor q;  // [B, n, H, 128] the cache's format, or bf16 for MXFP4
  ExpertdIndexerCache cache;
  ExpertdTensor weights;      // [B * n, H] f32
  ExpertdTensor seq_lens;     // [B] or [B, n] i32
  ExpertdTensor block_table;  // [B, max blocks] i32
  ExpertdTensor logits;       // out [B * n, L] f32
  ExpertdStatusRecord* status;
  uint8_t clean;  // Other columns become -inf; otherwise they are not written.
} ExpertdFp8PagedMqaLogitsArgs;

// TopKPerRow: the places of the K largest values in a window of each row. It serves
// TopKPerRowPrefill and TopKPerRowDecode.
//
// Values rank descending, then by place ascending; -0 equals +0, and a NaN is below
// -inf. The winners' places in the window come out ascending, then -1 up to K.
//
// A window starts at row_starts[r], or 0. It ends at row_ends[r], or has the length
// that seq_lens and next_n give as in Fp8PagedMqaLogits; a negative length is 0.
//
// A winner x becomes x + index_offsets[r], or with a table
// block_table[b, x / block_size] * block_size + x % block_size. There b is the
// request with cu_seq_lens[b] <= r < cu_seq_lens[b + 1], or r / next_n without them.
//
// Reported: a start outside [0, L]; an end or a length past the row or the table's
// row; cu_seq_lens that do not rise from 0 to R; an offset that takes a winner
// to 2^31; and a winner's block that is negative or whose slots pass 2^31.
typedef struct ExpertdTopKPerRowArgs {
  ExpertdTensor logits;         // [R, L] f32
  ExpertdTensor row_starts;     // [R] i32, optional
  ExpertdTensor row_ends;       // [R] i32, or else
  ExpertdTensor seq_lens;       // [R / next_n] or [R / next_n, next_n] i32
  ExpertdTensor index_offsets;  // [R] i32, optional
  ExpertdTensor block_table;    // [B, max blocks] i32, optional, without index_offsets
  ExpertdTensor cu_seq_lens;    // [B + 1] i32, optional, with block_table
  ExpertdTensor indices;        // out [R, K] i32
  ExpertdTensor raw_indices;    // out [R, K] i32, optional: x itself
  ExpertdStatusRecord* status;
  int64_t next_n;  // At least 1.
  int64_t block_size;
} ExpertdTopKPerRowArgs;

// IndexerSelect: a whole indexer step for a mixed batch. It stores the new keys,
// scores each token against its request's keys, and selects, with the results of
// the single ops on the same device.
//
// Request b has the Q tokens from cu_seq_lens[b] to cu_seq_lens[b + 1], and
// seq_lens[b] in all. Its token i sees the first seq_lens[b] - Q + i + 1 of them, or
// as many as row_ends says: that count over tokens_per_key is its keys, and a negative
// one is 0. Tokens from cu_seq_lens[B] on are padding, and select nothing.
//
// For FP8 keys, a 16-bit q is quantised as by PerTokenGroupQuant, with epsilon 1e-10 and
// a scale s for each head, and a head's weight becomes ((w * s) * a) * b in f32, where a
// and b are the floats nearest to 128^-0.5 and H^-0.5. An FP8 q takes its weights as they
// are. For other keys s is 1, and for MXFP4 ones q is rounded to MXFP4 as a key is.
//
// A float mask is added to the scores, and where a bool one is false they become -inf.
// With a sparse_block_size, blocks of so many keys are then selected in place of keys. A
// block scores the largest of its seen keys' scores that is not NaN, or else -inf. A
// token's first init_blocks and last local_blocks score +inf.
//
// Reported: what IndexerKQuantAndCache reports; an entry of cu_seq_lens that is not
// 0 at first, is below the one before or is past T; a length of more than max_keys
// keys; a row end past its request's length; and a block outside the cache that holds
// one of a request's keys.
typedef struct ExpertdIndexerSelectArgs {
  ExpertdTensor k;             // [any, 128] f32, f16 or bf16, optional
  ExpertdTensor slot_mapping;  // [as k] i32 or i64, with k
  ExpertdTensor q;             // [T, H, 128] the cache's format, or 16-bit if it is quantised
  ExpertdTensor weights;       // [T, H] f32, or a 16-bit q's dtype
  ExpertdIndexerCache cache;   // in and out
  ExpertdTensor block_table;   // [B, max blocks] i32
  ExpertdTensor cu_seq_lens;   // [B + 1] i32
  ExpertdTensor seq_lens;      // [B] i32
  ExpertdTensor row_ends;      // [T] i32, optional
  ExpertdTensor mask;          // [T, max_keys] bool, f32, f16 or bf16, optional
  ExpertdTensor indices;       // out [T, K] i32, as TopKPerRow's
  ExpertdStatusRecord* status;
  int64_t tokens_per_key;     // At least 1.
  int64_t max_keys;           // Of a request: 1 to max blocks * P.
  int64_t sparse_block_size;  // 0 selects keys.
  int64_t init_blocks, local_blocks;
  // Rows are scored a few at a time, so that scratch stays within this if one
  // row and the checked copy of the table fit in it, and 40 bytes for each new key.
  uint64_t scratch_budget;
  uint8_t ue8m0;
  uint8_t translate;  // Gives cache slots in place of positions.
} ExpertdIndexerSelectArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_INDEXER_H_
