// The checks that the indexer's ops share.

#ifndef EXPERTD_KERNELS_OPS_INDEXER_INDEXER_CHECKS_H_
#define EXPERTD_KERNELS_OPS_INDEXER_INDEXER_CHECKS_H_

#include <cstdint>

#include "kernels/abi/indexer_cache.h"
#include "kernels/ops/checker.h"

namespace expertd::ops {

// The bytes that a key takes, with its scales, for each group of its values.
inline constexpr int64_t kKeyGroupBytes = EXPERTD_KEY_GROUP + sizeof(float);

// D.
inline int64_t KeySize(const ExpertdIndexerCache& cache) {
  return cache.blocks.shape[2] / kKeyGroupBytes * EXPERTD_KEY_GROUP;
}

// The keys that a row of `table` can name, up to kMaxKeys. Neither need have been checked.
int64_t TableKeys(const ExpertdTensor& table, const ExpertdIndexerCache& cache);

void CheckCache(const ExpertdIndexerCache& cache, Checker& check);
// Of a cache whose keys are to be scored.
void CheckScoredCache(const ExpertdIndexerCache& cache, Checker& check);

void CheckNewKeys(const ExpertdTensor& k, const ExpertdTensor& slot_mapping,
                  const ExpertdIndexerCache& cache, Checker& check);

// `requests` may be kAny. A call that has rows needs a request for them.
void CheckBlockTable(const ExpertdTensor& table, int64_t requests, int64_t rows, Checker& check);

// Of the rows of `requests` requests with `next_n` tokens each.
void CheckSeqLens(const ExpertdTensor& seq_lens, int64_t requests, int64_t next_n, Checker& check);

void CheckIndices(const ExpertdTensor& indices, int64_t rows, Checker& check);
// Of a request's own word for the width of `indices`.
void CheckTopK(int64_t top_k, const ExpertdTensor& indices, Checker& check);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_INDEXER_INDEXER_CHECKS_H_
