// The check of IndexerKQuantAndCache's arguments.

#ifndef EXPERTD_KERNELS_OPS_INDEXER_INDEXER_K_QUANT_AND_CACHE_H_
#define EXPERTD_KERNELS_OPS_INDEXER_INDEXER_K_QUANT_AND_CACHE_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/indexer_k_quant_and_cache.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdIndexerKQuantAndCacheArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_INDEXER_INDEXER_K_QUANT_AND_CACHE_H_
