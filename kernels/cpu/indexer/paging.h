// Reading the indexer's lengths and tables. Each value is checked after the one load
// that it is used from, since a client may be rewriting it.

#ifndef EXPERTD_KERNELS_CPU_INDEXER_PAGING_H_
#define EXPERTD_KERNELS_CPU_INDEXER_PAGING_H_

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/abi/base/key_cache.h"
#include "kernels/abi/base/types.h"
#include "kernels/cpu/runtime/isa.h"

namespace expertd::cpu {

struct BlockTable {
  // The most keys that a request can have.
  int64_t max_keys() const { return entries.shape[1] * block_size; }

  // The page's block. A bad one is reported, and gives -1.
  int64_t Block(int64_t request, int64_t page) const;

  // Calls visit(key, place) for the keys, but for those of a block that is reported.
  template <typename Visit>
  void ForEachKey(int64_t request, Range keys, const Visit& visit) const {
    for (int64_t page = keys.begin / block_size, key = keys.begin; key < keys.end; ++page) {
      const int64_t block = Block(request, page);
      for (const int64_t end = std::min(keys.end, (page + 1) * block_size); key < end; ++key) {
        if (block >= 0) visit(key, KeyPlace{block, key - page * block_size});
      }
    }
  }

  // Turns ascending positions into slots.
  void Translate(int64_t request, std::span<int32_t> keys) const;

  const ExpertdTensor& entries;
  int64_t block_size;
  int64_t blocks;
  ExpertdStatusRecord* status;
};

// Copies the values of an FP8 key and the scales of its groups.
void ReadKey(const KeyCache& cache, const KeyPlace& key, uint8_t* values, float* scales);

struct StartLimits {
  int64_t rows;
  int64_t max_length = INT32_MAX;  // The most rows that a request may have.
  bool cover_rows = false;         // The last entry must be `rows`.
};

// Copies cu_seq_lens to `starts`, or reports an entry and returns false.
bool CopyStarts(const ExpertdTensor& cu_seq_lens, const StartLimits& limits,
                ExpertdStatusRecord* status, int32_t* starts);

// The b with starts[b] <= row < starts[b + 1].
inline int64_t RequestOfRow(std::span<const int32_t> starts, int64_t row) {
  return std::ranges::upper_bound(starts, row) - starts.begin() - 1;
}

// A row's length by the rule of Fp8PagedMqaLogits. One above `most` is reported, and is 0.
int64_t RowLength(const ExpertdTensor& seq_lens, int64_t next_n, int64_t row, int64_t most,
                  ExpertdStatusRecord* status);

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_INDEXER_PAGING_H_
