#include "kernels/reference/indexer/indexer.h"

#include <cmath>

#include "kernels/ops/tensor.h"
#include "kernels/reference/fp8.h"

namespace expertd::ops {

void Reference(const ExpertdFp8MqaLogitsArgs& args) {
  const int64_t width = args.logits.shape[1];
  std::vector<Key> keys(args.keys.shape[0]);
  for (int64_t j = 0; j < std::ssize(keys); ++j) {
    keys[j] = {LoadFp8Row(Select(args.keys, j)), LoadFloat(args.key_scales, {j})};
  }
  for (int64_t m = 0; m < args.q.shape[0]; ++m) {
    const int64_t start = LoadInt(args.row_starts, {m});
    const int64_t end = LoadInt(args.row_ends, {m});
    if (start < 0 || start > std::ssize(keys)) {
      Report(args.status, {EXPERTD_INDEX_ROW_STARTS, m, start});
      continue;
    }
    if (end > std::ssize(keys) || end - start > width) {
      Report(args.status, {EXPERTD_INDEX_ROW_ENDS, m, end});
      continue;
    }
    if (args.clean) StoreRow(Select(args.logits, m), Row(width, -HUGE_VAL));
    const Query query(Select(args.q, m), Select(args.weights, m));
    for (int64_t j = start; j < end; ++j) {
      StoreFloat(args.logits, {m, args.relative ? j - start : j}, query.Score(keys[j]));
    }
  }
}

}  // namespace expertd::ops
