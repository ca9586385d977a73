// The check of GatherIndexerKQuantCache's arguments.

#ifndef EXPERTD_KERNELS_OPS_INDEXER_GATHER_INDEXER_K_QUANT_CACHE_H_
#define EXPERTD_KERNELS_OPS_INDEXER_GATHER_INDEXER_K_QUANT_CACHE_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/gather_indexer_k_quant_cache.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdGatherIndexerKQuantCacheArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_INDEXER_GATHER_INDEXER_K_QUANT_CACHE_H_
