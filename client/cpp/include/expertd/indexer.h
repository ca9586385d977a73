// The arguments of the sparse-attention indexer's ops; docs/indexer.md gives their meaning.
// What an op does not write of an output stays as it was in a region, and becomes zero in
// host memory.

#ifndef EXPERTD_INDEXER_H_
#define EXPERTD_INDEXER_H_

#include <cstdint>

#include "expertd/tensor.h"

namespace expertd {
inline namespace api {

struct IndexerCache {
  // [blocks, P, a key's bytes] u8, in a region of the device that runs the call. For stream-ordered
  // calls of IndexerSelect and IndexerKQuantAndCache it may be any CUDA memory: they are then
  // mapped.
  Tensor blocks;
  DType format = DType::kF8E4m3fn;  // Any float dtype, or kU8 for MXFP4.
  bool preshuffled = false;
};

struct PerTokenGroupQuantArgs {
  Tensor x;       // [T, C] f32, f16 or bf16
  Tensor values;  // out [T, C] FP8
  Tensor scales;  // out [T, C / group_size] f32, or its transpose
  int64_t group_size = 128;
  float epsilon = 1e-10F;
  bool ue8m0 = false;
  bool transposed_scales = false;
};

struct IndexerKQuantAndCacheArgs {
  Tensor k;             // [T, D] f32, f16 or bf16
  Tensor slot_mapping;  // [T] i32 or i64; -1 is skipped
  IndexerCache cache;
  bool ue8m0 = false;
  bool skip_negative_slots = false;  // A slot below -1 is skipped too, and does not fail the call.
};

struct GatherIndexerKQuantCacheArgs {
  IndexerCache cache;
  Tensor block_table;  // [B, max blocks] i32
  Tensor cu_seq_lens;  // [B + 1] i32
  Tensor keys;         // out [N, D] the cache's format or u8
  Tensor key_scales;   // out [N, D / 128] f32
};

struct Fp8MqaLogitsArgs {
  Tensor q;           // [T, H, D] FP8
  Tensor keys;        // [N, D] in q's dtype
  Tensor key_scales;  // [N] f32
  Tensor weights;     // [T, H] f32
  Tensor row_starts;  // [T] i32
  Tensor row_ends;    // [T] i32
  Tensor logits;      // out [T, N] f32, or [T, any] if `relative`
  bool relative = false;
  bool clean = false;
};

struct Fp8PagedMqaLogitsArgs {
  Tensor q;  // [B, n, H, 128] in the cache's format, or bf16 for MXFP4
  IndexerCache cache;
  Tensor weights;      // [B * n, H] f32
  Tensor seq_lens;     // [B] or [B, n] i32
  Tensor block_table;  // [B, max blocks] i32
  Tensor logits;       // out [B * n, L] f32
  bool clean = false;
};

// What becomes of a winner's place in its window. By default, nothing.
struct IndexTranslation {
  Tensor index_offsets;  // [R] i32, or else
  Tensor block_table;    // [B, max blocks] i32
  int64_t block_size = 0;
  Tensor cu_seq_lens;  // [B + 1] i32, optional: the row at which each request starts
};

struct TopKPerRowPrefillArgs {
  Tensor logits;      // [R, L] f32
  Tensor row_starts;  // [R] i32, optional
  Tensor row_ends;    // [R] i32
  int64_t top_k = 0;
  Tensor indices;      // out [R, K] i32
  Tensor raw_indices;  // out [R, K] i32, optional: before the translation
  IndexTranslation translation;
};

struct TopKPerRowDecodeArgs {
  Tensor logits;      // [R, L] f32
  Tensor row_starts;  // [R] i32, optional
  Tensor seq_lens;    // [R / next_n] or [R / next_n, next_n] i32
  int64_t next_n = 1;
  int64_t top_k = 0;
  Tensor indices;      // out [R, K] i32
  Tensor raw_indices;  // out [R, K] i32, optional: before the translation
  IndexTranslation translation;
};

struct IndexerSelectArgs {
  Tensor k;             // [any, 128] f32, f16 or bf16, optional
  Tensor slot_mapping;  // i32 or i64, with k
  Tensor q;             // [T, H, 128] the cache's format, or 16-bit if it is quantised
  Tensor weights;       // [T, H] f32, or a 16-bit q's dtype
  IndexerCache cache;
  Tensor block_table;  // [B, max blocks] i32
  Tensor cu_seq_lens;  // [B + 1] i32
  Tensor seq_lens;     // [B] i32
  int64_t top_k = 0;
  Tensor indices;  // out [T, K] i32
  bool ue8m0 = false;
  bool translate = false;  // Gives cache slots in place of positions.
  int64_t tokens_per_key = 1;
  int64_t max_keys = 0;  // Of a request; by default the width of `mask`, or max blocks * P.
  Tensor row_ends;       // [T] i32, optional: how many of its request's tokens each token sees
  Tensor mask;           // [T, max_keys], optional: bool, or floats to add to the scores
  int64_t sparse_block_size = 0;  // If not 0, blocks of so many keys are selected.
  int64_t init_blocks = 0;        // So many first blocks rank above the others,
  int64_t local_blocks = 0;       // and so many last ones.
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_INDEXER_H_
