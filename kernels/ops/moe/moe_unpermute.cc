#include "kernels/ops/moe/moe_unpermute.h"

#include "kernels/ops/checker.h"

namespace expertd::ops {

absl::Status Check(const ExpertdMoeUnpermuteArgs& args) {
  Checker check;
  const int64_t tokens = args.topk_weights.shape[0];
  const int64_t hidden = args.permuted.shape[1];
  check.Input("permuted", args.permuted, kFloats, {kAny, kAny});
  check.Size("permuted", args.permuted.shape[0], "rows", 0, kMaxSortedLength);
  check.Size("permuted", hidden, "columns", 1, kMaxWidth);
  check.Input("topk_weights", args.topk_weights, {EXPERTD_F32}, {kAny, kAny});
  check.TokenSlots("topk_weights", args.topk_weights);
  check.Input("inv_permuted_idx", args.inv_permuted_idx, {EXPERTD_I32},
              {tokens, args.topk_weights.shape[1]});
  if (const ExpertdTensor& offsets = args.expert_first_token_offset; Present(offsets)) {
    check.Input("expert_first_token_offset", offsets, {EXPERTD_I64}, {kAny});
    check.Size("expert_first_token_offset", offsets.shape[0], "entries", 1, kMaxExperts + 1);
  }
  check.Output("out", args.out, {args.permuted.dtype}, {tokens, hidden});
  return check.status();
}

}  // namespace expertd::ops
