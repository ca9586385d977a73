// Scoring rows of queries against keys: all that the two logits ops and IndexerSelect
// have in common, which gives a score the same bits in each.

#ifndef EXPERTD_KERNELS_CPU_INDEXER_SCORER_H_
#define EXPERTD_KERNELS_CPU_INDEXER_SCORER_H_

#include <array>
#include <cstdint>
#include <span>

#include "kernels/abi/base/key_cache.h"
#include "kernels/cpu/indexer/paging.h"
#include "kernels/cpu/runtime/device.h"
#include "kernels/cpu/runtime/isa.h"

namespace expertd::cpu {

class KeySource {
 public:
  // Sets the values and scales of the request's tile.keys, in tile.format.
  virtual void Fill(const Isa& isa, int64_t request, KeyTile& tile) const = 0;

 protected:
  ~KeySource() = default;
};

class CachedKeys final : public KeySource {
 public:
  CachedKeys(const ExpertdIndexerCache& cache, const ExpertdTensor& block_table,
             ExpertdStatusRecord* status)
      : cache_(cache), table_{block_table, cache_.block_size, cache_.blocks, status} {}

  const BlockTable& table() const { return table_; }
  void Fill(const Isa& isa, int64_t request, KeyTile& tile) const override;

 private:
  KeyCache cache_;
  BlockTable table_;
};

struct ScoredRow {
  int64_t row;  // Its index in the queries and the weights.
  int64_t request;
  Range keys;
  float* logits;
  int64_t column = 0;  // The output column of keys.begin.
};

struct Scoring {
  const ExpertdTensor& q;        // [rows, H, D], or [rows / n, n, H, D]
  const ExpertdTensor& weights;  // [rows, H]
  const KeySource& keys;
  ExpertdDType format;  // The keys', as in a cache.
  bool raw = false;     // Queries are to be quantised as the keys are, and their weights scaled.
  bool ue8m0 = false;   // Whether that quantisation rounds FP8's scales to powers of two.
  int64_t clean_width = 0;  // A row's other columns below this become -inf.
};

inline constexpr int64_t kMaxScoredRows = 256;

// Scores at most kMaxScoredRows rows, of which one request's are next to each other. It takes no
// scratch.
void Score(Device& device, const Scoring& scoring, std::span<const ScoredRow> rows);

// Scores describe(row) for each row of the weights.
template <typename Describe>
void ScoreAll(Device& device, const Scoring& scoring, const Describe& describe) {
  std::array<ScoredRow, kMaxScoredRows> batch;
  const int64_t rows = scoring.weights.shape[0];
  for (int64_t first = 0; first < rows; first += kMaxScoredRows) {
    const int64_t count = std::min(kMaxScoredRows, rows - first);
    for (int64_t i = 0; i < count; ++i) batch[i] = describe(first + i);
    Score(device, scoring, std::span(batch).first(count));
  }
}

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_INDEXER_SCORER_H_
