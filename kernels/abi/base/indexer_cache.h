// The indexer's paged key cache, byte for byte as vLLM keeps it.

#ifndef EXPERTD_KERNELS_ABI_BASE_INDEXER_CACHE_H_
#define EXPERTD_KERNELS_ABI_BASE_INDEXER_CACHE_H_

#include "kernels/abi/base/types.h"

// Values that share a scale. The ops that score keys take D = this.
enum { EXPERTD_KEY_GROUP = 128 };

// The shape misleads: a block holds all its P keys' values, then all their scales.
// For the FP8 key at offset o of a block,
//   value d is byte o * D + d, or if `preshuffled`
//                   o / 16 * 16 * D + d / 16 * 256 + o % 16 * 16 + d % 16;
//   the scale of group g is at byte P * D + 4 * (o * D / 128 + g).
// An MXFP4 key has D / 2 bytes of values, the even ones in the low nibbles, and a
// byte of scale for each 32 (see mxfp4.h). A key of f32, f16 or bf16 has no scales.
// Slot s is offset s % P of block s / P. Neither `data` nor the pitch between
// blocks need be aligned at all.
typedef struct ExpertdIndexerCache {
  ExpertdTensor blocks;  // [blocks, P, a key's bytes with its scales] u8, dense within a block
  ExpertdDType format;   // An FP8 dtype, f32, f16, bf16, or u8 for MXFP4.
  int32_t preshuffled;   // AITER's layout of FP8; P is a multiple of 16.
} ExpertdIndexerCache;

#endif  // EXPERTD_KERNELS_ABI_BASE_INDEXER_CACHE_H_
