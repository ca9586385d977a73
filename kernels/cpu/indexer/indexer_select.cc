// Tokens are scored a batch at a time into scratch, and then selected from. A token
// that sees at most K keys, or blocks of keys, selects them all, so it is not scored.

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "kernels/cpu/indexer/paging.h"
#include "kernels/cpu/indexer/scorer.h"
#include "kernels/cpu/indexer/winners.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

// Scratch holds the checked cu_seq_lens, and then this many rows of max_keys scores.
int64_t BatchRows(const ExpertdIndexerSelectArgs& args) {
  const uint64_t words = args.scratch_budget / 4;
  const uint64_t left = words - std::min<uint64_t>(words, args.cu_seq_lens.shape[0]);
  return std::clamp<uint64_t>(left / args.max_keys, 1, std::min(kMaxScoredRows, args.q.shape[0]));
}

// How many keys, or blocks of them, a token that sees `keys` selects among.
int64_t Candidates(const ExpertdIndexerSelectArgs& args, int64_t keys) {
  return args.sparse_block_size > 0 ? CeilDiv(keys, args.sparse_block_size) : keys;
}

void ApplyMask(const Isa& isa, const ExpertdTensor& mask, int64_t token, std::span<float> scores) {
  if (mask.dtype == EXPERTD_BOOL) {
    const uint8_t* const kept = Row<uint8_t>(mask, token);
    for (size_t j = 0; j < scores.size(); ++j) scores[j] = kept[j] != 0 ? scores[j] : -INFINITY;
    return;
  }
  RowSum bias;
  bias.Add(Row(mask, token), 1);
  isa.sum_rows(bias, mask.dtype,
               {.data = scores.data(),
                .dtype = EXPERTD_F32,
                .width = std::ssize(scores),
                .addend = scores.data()});
}

// Overwrites the first of the keys' scores with those of their blocks.
void PoolScores(const ExpertdIndexerSelectArgs& args, std::span<float> scores) {
  const int64_t size = args.sparse_block_size, blocks = CeilDiv(std::ssize(scores), size);
  for (int64_t b = 0; b < blocks; ++b) {
    float best = b < args.init_blocks || b >= blocks - args.local_blocks ? INFINITY : -INFINITY;
    for (int64_t j = b * size; j < std::min((b + 1) * size, std::ssize(scores)); ++j) {
      best = scores[j] > best ? scores[j] : best;
    }
    scores[b] = best;
  }
}

class Selector {
 public:
  Selector(Device& device, const ExpertdIndexerSelectArgs& args, float* scores)
      : device_(device),
        args_(args),
        keys_(args.cache, args.block_table, args.status),
        scores_(scores),
        capacity_(BatchRows(args)) {}

  void AddRequest(int64_t request, Range tokens) {
    if (tokens.size() == 0) return;
    const int64_t given = std::max<int64_t>(IndexAt(args_.seq_lens, request), 0);
    int64_t length = given;
    if (length / args_.tokens_per_key > args_.max_keys) {
      Report(args_.status, {EXPERTD_INDEX_SEQ_LENS, request, length});
      length = 0;
    }
    // Scoring would find a bad block too, but only if some token is scored.
    const int64_t pages = CeilDiv(length / args_.tokens_per_key, keys_.table().block_size);
    for (int64_t page = 0; page < pages; ++page) keys_.table().Block(request, page);
    for (int64_t t = tokens.begin; t < tokens.end; ++t) {
      const int64_t seen =
          Present(args_.row_ends) ? IndexAt(args_.row_ends, t) : length - (tokens.end - 1 - t);
      if (seen > given) Report(args_.status, {EXPERTD_INDEX_ROW_ENDS, t, seen});
      Add(t, request, std::clamp<int64_t>(seen, 0, length) / args_.tokens_per_key);
    }
  }

  void Add(int64_t token, int64_t request, int64_t keys) {
    batch_[count_] = {token, request, {0, keys}, scores_ + count_ * args_.max_keys};
    if (++count_ == capacity_) Flush();
  }

  void Flush() {
    const int64_t k = args_.indices.shape[1];
    const std::span rows = std::span(batch_).first(count_);
    std::array<ScoredRow, kMaxScoredRows> scored;
    const auto is_long = [&](const ScoredRow& row) {
      return Candidates(args_, row.keys.size()) > k;
    };
    Score(device_,
          {.q = args_.q,
           .weights = args_.weights,
           .keys = keys_,
           .format = args_.cache.format,
           .raw = !IsFp8(args_.q.dtype),
           .ue8m0 = args_.ue8m0 != 0},
          {scored.begin(), std::ranges::copy_if(rows, scored.begin(), is_long).out});
    device_.pool.ForEachRow(count_, 4 * (args_.max_keys + k), [&](int64_t i) {
      const ScoredRow& row = rows[i];
      const std::span scores(row.logits, row.keys.size());
      if (is_long(row) && Present(args_.mask)) ApplyMask(device_.isa, args_.mask, row.row, scores);
      if (is_long(row) && args_.sparse_block_size > 0) PoolScores(args_, scores);
      Winners winners(device_.isa, scores.first(Candidates(args_, scores.size())), k);
      if (args_.translate) keys_.table().Translate(row.request, winners.places());
      winners.CopyTo(Row<int32_t>(args_.indices, row.row));
    });
    count_ = 0;
  }

 private:
  Device& device_;
  const ExpertdIndexerSelectArgs& args_;
  const CachedKeys keys_;
  float* const scores_;
  const int64_t capacity_;
  int64_t count_ = 0;
  std::array<ScoredRow, kMaxScoredRows> batch_;
};

}  // namespace

uint64_t ScratchBytes(const Device& /*device*/, const ExpertdIndexerSelectArgs& args) {
  return 4 * (args.cu_seq_lens.shape[0] + BatchRows(args) * args.max_keys);
}

void Run(Device& device, const ExpertdIndexerSelectArgs& args, void* scratch) {
  if (Present(args.k)) {
    const ExpertdIndexerKQuantAndCacheArgs store = {.k = args.k,
                                                    .slot_mapping = args.slot_mapping,
                                                    .cache = args.cache,
                                                    .status = args.status,
                                                    .ue8m0 = args.ue8m0};
    Run(device, store, nullptr);
  }
  const int64_t tokens = args.q.shape[0];
  const int64_t requests = args.seq_lens.shape[0];
  auto* const starts = static_cast<int32_t*>(scratch);
  if (!CopyStarts(args.cu_seq_lens, {.rows = tokens}, args.status, starts)) return;
  Selector selector(device, args, static_cast<float*>(scratch) + requests + 1);
  for (int64_t b = 0; b < requests; ++b) selector.AddRequest(b, {starts[b], starts[b + 1]});
  for (int64_t t = starts[requests]; t < tokens; ++t) selector.Add(t, 0, 0);
  selector.Flush();
}

}  // namespace expertd::cpu
