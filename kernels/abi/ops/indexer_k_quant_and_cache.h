// IndexerKQuantAndCache: quantises keys into their slots of the cache.

#ifndef EXPERTD_KERNELS_ABI_OPS_INDEXER_K_QUANT_AND_CACHE_H_
#define EXPERTD_KERNELS_ABI_OPS_INDEXER_K_QUANT_AND_CACHE_H_

#include "kernels/abi/indexer_cache.h"
#include "kernels/abi/types.h"

// As PerTokenGroupQuant with groups of 128 and epsilon 1e-4. A slot outside the
// cache is skipped, and is reported unless it is -1. Of two tokens with one slot,
// the later wins.
typedef struct ExpertdIndexerKQuantAndCacheArgs {
  ExpertdTensor k;             // [T, D] f32, f16 or bf16
  ExpertdTensor slot_mapping;  // [T] i32 or i64
  ExpertdIndexerCache cache;   // in and out
  ExpertdStatusRecord* status;
  uint8_t ue8m0;
  uint8_t skip_negative_slots;  // No negative slot is reported.
} ExpertdIndexerKQuantAndCacheArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_INDEXER_K_QUANT_AND_CACHE_H_
