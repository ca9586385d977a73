#include "kernels/reference/moe_unpermute.h"

#include <algorithm>

#include "kernels/ops/tensor.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {

void Reference(const ExpertdMoeUnpermuteArgs& args) {
  const int64_t rows = args.permuted.shape[0];
  const int64_t slots = args.inv_permuted_idx.shape[1];
  const int64_t bound = std::max(rows, ElementCount(args.inv_permuted_idx));
  int64_t valid = rows;
  if (Present(args.expert_first_token_offset)) {
    const int64_t last = args.expert_first_token_offset.shape[0] - 1;
    valid = LoadInt(args.expert_first_token_offset, {last});
    if (valid < 0 || valid > rows) {
      Report(args.status, {EXPERTD_INDEX_EXPERT_FIRST_TOKEN_OFFSET, last, valid});
      valid = 0;
    }
  }
  for (int64_t t = 0; t < args.out.shape[0]; ++t) {
    Row sum(args.out.shape[1]);
    for (int64_t k = 0; k < slots; ++k) {
      const int64_t row = LoadInt(args.inv_permuted_idx, {t, k});
      if (row < 0 || row >= bound) {
        Report(args.status, {EXPERTD_INDEX_INV_PERMUTED_IDX, t * slots + k, row});
      } else if (row < valid) {
        AddRow(sum, LoadRow(Select(args.permuted, row)), LoadFloat(args.topk_weights, {t, k}));
      }
    }
    StoreRow(Select(args.out, t), sum);
  }
}

}  // namespace expertd::ops
