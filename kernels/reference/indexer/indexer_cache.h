// The bytes of a key cache, and the tensors that say which keys a row has.

#ifndef EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_CACHE_H_
#define EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_CACHE_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/abi/base/indexer_cache.h"
#include "kernels/reference/fp8.h"

namespace expertd::ops {

// Of byte d of a key's values.
uint8_t* ValueAddress(const ExpertdIndexerCache& cache, int64_t slot, int64_t d);
// Of a key's scales, which follow one another and may be unaligned.
uint8_t* ScalesAddress(const ExpertdIndexerCache& cache, int64_t slot);

// The slots that a table gives to the keys of its requests.
struct Paging {
  ExpertdTensor table;
  int64_t block_size;
  int64_t blocks;
  ExpertdStatusRecord* status;

  static Paging Of(const ExpertdIndexerCache& cache, const ExpertdTensor& table,
                   ExpertdStatusRecord* status);

  int64_t keys() const { return table.shape[1] * block_size; }
  // Reports a block that is out of range.
  std::optional<int64_t> Slot(int64_t request, int64_t key) const;
};

// A request's first `count` keys, of 128 values. Those in a bad block are zero.
std::vector<Key> LoadKeys(const ExpertdIndexerCache& cache, const Paging& paging, int64_t request,
                          int64_t count);

// The length of row `row`, by the rule for the rank of seq_lens. One past `most` is
// reported, and counts as 0.
int64_t RowLength(const ExpertdTensor& seq_lens, int64_t next_n, int64_t row, int64_t most,
                  ExpertdStatusRecord* status);

struct PrefixSumLimits {
  int64_t total;
  int64_t step = INT64_MAX;
  int64_t least_total = 0;
};

// Whether cu_seq_lens rises from 0 within `limits`. Reports where it does not.
bool Rises(const ExpertdTensor& cu_seq_lens, const PrefixSumLimits& limits,
           ExpertdStatusRecord* status);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_INDEXER_INDEXER_CACHE_H_
