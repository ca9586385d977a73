// GatherIndexerKQuantCache: the requests' cached keys, end to end, as they are stored.

#ifndef EXPERTD_KERNELS_ABI_OPS_GATHER_INDEXER_K_QUANT_CACHE_H_
#define EXPERTD_KERNELS_ABI_OPS_GATHER_INDEXER_K_QUANT_CACHE_H_

#include "kernels/abi/indexer_cache.h"
#include "kernels/abi/types.h"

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

#endif  // EXPERTD_KERNELS_ABI_OPS_GATHER_INDEXER_K_QUANT_CACHE_H_
