// IndexerKQuantAndCache on the host, to the byte.

#ifndef EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_K_QUANT_AND_CACHE_H_
#define EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_K_QUANT_AND_CACHE_H_

#include "kernels/abi/ops/indexer_k_quant_and_cache.h"

namespace expertd::ops {

void Reference(const ExpertdIndexerKQuantAndCacheArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_K_QUANT_AND_CACHE_H_
