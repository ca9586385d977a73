#include <algorithm>

#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

int64_t ValidRows(const ExpertdMoeUnpermuteArgs& args) {
  const int64_t rows = args.permuted.shape[0];
  if (!Present(args.expert_first_token_offset)) return rows;
  const int64_t last = args.expert_first_token_offset.shape[0] - 1;
  const int64_t valid = IndexAt(args.expert_first_token_offset, last);
  if (valid >= 0 && valid <= rows) return valid;
  Report(args.status, {EXPERTD_INDEX_EXPERT_FIRST_TOKEN_OFFSET, last, valid});
  return 0;
}

}  // namespace

uint64_t ScratchBytes(const Device&, const ExpertdMoeUnpermuteArgs&) { return 0; }

void Run(Device& device, const ExpertdMoeUnpermuteArgs& args, void* /*scratch*/) {
  const int64_t tokens = args.topk_weights.shape[0];
  const int64_t top_k = args.topk_weights.shape[1];
  const int64_t hidden = args.out.shape[1];
  const int64_t valid_rows = ValidRows(args);
  const int64_t row_limit = std::max(args.permuted.shape[0], tokens * top_k);
  device.pool.ForEachRow(tokens, top_k * hidden * ElementBytes(args.out.dtype), [&](int64_t t) {
    RowSum sum;
    for (int64_t k = 0; k < top_k; ++k) {
      const int64_t row = IndexAt(args.inv_permuted_idx, t, k);
      if (row < 0 || row >= row_limit) {
        Report(args.status, {EXPERTD_INDEX_INV_PERMUTED_IDX, t * top_k + k, row});
      } else if (row < valid_rows) {
        sum.Add(Row(args.permuted, row), Row<float>(args.topk_weights, t)[k]);
      }
    }
    device.isa.sum_rows(sum, args.permuted.dtype, {Row(args.out, t), args.out.dtype, hidden});
  });
}

}  // namespace expertd::cpu
