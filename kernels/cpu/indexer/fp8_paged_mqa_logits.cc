#include <algorithm>

#include "kernels/cpu/indexer/paging.h"
#include "kernels/cpu/indexer/scorer.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {

uint64_t ScratchBytes(const Device&, const ExpertdFp8PagedMqaLogitsArgs&) { return 0; }

void Run(Device& device, const ExpertdFp8PagedMqaLogitsArgs& args, void* /*scratch*/) {
  const CachedKeys keys(args.cache, args.block_table, args.status);
  const int64_t next_n = args.q.shape[1];
  const int64_t most = std::min(args.logits.shape[1], keys.table().max_keys());
  const Scoring scoring = {.q = args.q,
                           .weights = args.weights,
                           .keys = keys,
                           .format = args.cache.format,
                           .clean_width = args.clean ? args.logits.shape[1] : 0};
  ScoreAll(device, scoring, [&](int64_t row) {
    return ScoredRow{.row = row,
                     .request = row / next_n,
                     .keys = {0, RowLength(args.seq_lens, next_n, row, most, args.status)},
                     .logits = Row<float>(args.logits, row)};
  });
}

}  // namespace expertd::cpu
