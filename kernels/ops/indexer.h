// What callers of the indexer's ops share with their checks, which step.h declares.

#ifndef EXPERTD_KERNELS_OPS_INDEXER_H_
#define EXPERTD_KERNELS_OPS_INDEXER_H_

#include <cstdint>

#include "kernels/abi/base/key_cache.h"
#include "kernels/ops/checker.h"
#include "kernels/ops/step.h"

namespace expertd::ops {

// The values of a key: D.
inline int64_t KeySize(const ExpertdIndexerCache& cache) {
  return cache.blocks.shape[2] / GroupBytes(cache.format) * EXPERTD_KEY_GROUP;
}

// The keys that a row of `table` can name, up to kMaxKeys. Neither need have been checked.
int64_t TableKeys(const ExpertdTensor& table, const ExpertdIndexerCache& cache);

// What a max_keys of 0 stands for.
int64_t DefaultMaxKeys(const ExpertdIndexerSelectArgs& args);

// Checks a request's top_k, which kernels know only as the width of `indices`.
void CheckTopK(int64_t top_k, const ExpertdTensor& indices, Checker& check);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_INDEXER_H_
