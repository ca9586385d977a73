#include "kernels/reference/indexer/indexer.h"

#include <algorithm>
#include <cmath>

#include "kernels/ops/tensor.h"
#include "kernels/reference/indexer/indexer_cache.h"

namespace expertd::ops {

void Reference(const ExpertdFp8PagedMqaLogitsArgs& args) {
  const Paging paging = Paging::Of(args.cache, args.block_table, args.status);
  const int64_t next_n = args.q.shape[1];
  const int64_t width = args.logits.shape[1];
  for (int64_t r = 0; r < args.logits.shape[0]; ++r) {
    const int64_t length =
        RowLength(args.seq_lens, next_n, r, std::min(width, paging.keys()), args.status);
    const std::vector<Key> keys = LoadKeys(args.cache, paging, r / next_n, length);
    const Query query(Select(Select(args.q, r / next_n), r % next_n), Select(args.weights, r));
    if (args.clean) StoreRow(Select(args.logits, r), Row(width, -HUGE_VAL));
    for (int64_t j = 0; j < length; ++j) StoreFloat(args.logits, {r, j}, query.Score(keys[j]));
  }
}

}  // namespace expertd::ops
