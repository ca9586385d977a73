// GatherIndexerKQuantCache on the host, written to be read.

#ifndef EXPERTD_KERNELS_REFERENCE_INDEXER_GATHER_INDEXER_K_QUANT_CACHE_H_
#define EXPERTD_KERNELS_REFERENCE_INDEXER_GATHER_INDEXER_K_QUANT_CACHE_H_

#include "kernels/abi/ops/gather_indexer_k_quant_cache.h"

namespace expertd::ops {

void Reference(const ExpertdGatherIndexerKQuantCacheArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_INDEXER_GATHER_INDEXER_K_QUANT_CACHE_H_
