// The indexer's paged key cache, byte for byte as vLLM keeps it.

#ifndef EXPERTD_KERNELS_ABI_BASE_INDEXER_CACHE_H_
#define EXPERTD_KERNELS_ABI_BASE_INDEXER_CACHE_H_

#include "kernels/abi/base/types.h"

// Values that share a scale. The ops that score keys take D = this.
enum { EXPERTD_KEY_GROUP = 128 };

// The shape misleads: a block holds all its P keys' values, then all their f32
// scales. For the key at offset o of a block,
//   value d is byte o * D + d, or if `preshuffled`
//                   o / 16 * 16 * D + d / 16 * 256 + o % 16 * 16 + d % 16;
//   the scale of group g is at byte P * D + 4 * (o * D / 128 + g).
// Slot s is offset s % P of block s / P. Neither `data` nor the pitch between
// blocks need be aligned at all.
typedef struct ExpertdIndexerCache {
  ExpertdTensor blocks;  // [blocks, P, D + 4 * D / 128] u8, dense within a block
  ExpertdDType format;   // One of the two FP8 dtypes.
  int32_t preshuffled;   // AITER's layout; P is a multiple of 16.
} ExpertdIndexerCache;

#endif  // EXPERTD_KERNELS_ABI_BASE_INDEXER_CACHE_H_
