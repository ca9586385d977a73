#include "kernels/ops/moe/moe_permute.h"

#include "kernels/ops/checker.h"

namespace expertd::ops {

absl::Status Check(const ExpertdMoePermuteArgs& args) {
  Checker check;
  check.Input("x", args.x, {args.x.dtype}, {kAny, kAny});
  check.TokenRows("x", args.x);
  check.Input("topk_ids", args.topk_ids, kIds, {args.x.shape[0], kAny});
  check.TokenSlots("topk_ids", args.topk_ids);
  check.Range("num_experts", args.num_experts, 1, kMaxExperts);
  check.OptionalInput("expert_map", args.expert_map, {EXPERTD_I32}, {args.num_experts});
  check.Output("expert_first_token_offset", args.expert_first_token_offset, {EXPERTD_I64}, {kAny});
  if (!check.ok()) return check.status();

  const int64_t local = args.expert_first_token_offset.shape[0] - 1;
  check.Range("num_local_experts", local, 1, args.num_experts);
  check.Require(local == args.num_experts || Present(args.expert_map), "only ", local, " of ",
                args.num_experts, " experts are local, which needs an expert_map");
  const int64_t slots = ElementCount(args.topk_ids);
  check.Output("permuted", args.permuted, {args.x.dtype}, {slots, args.x.shape[1]});
  check.Output("inv_permuted_idx", args.inv_permuted_idx, {EXPERTD_I32}, Shape(args.topk_ids));
  check.Output("permuted_idx", args.permuted_idx, {EXPERTD_I32}, {slots});
  return check.status();
}

}  // namespace expertd::ops
