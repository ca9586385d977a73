#include "kernels/ops/moe/moe_sum.h"

#include "kernels/ops/checker.h"

namespace expertd::ops {

absl::Status Check(const ExpertdMoeSumArgs& args) {
  Checker check;
  const int64_t tokens = args.x.shape[0];
  check.Input("x", args.x, kFloats, {kAny, kAny, kAny});
  check.TokenRows("x", args.x);
  check.TokenSlots("x", args.x);
  check.OptionalInput("topk_ids", args.topk_ids, kIds, {tokens, args.x.shape[1]});
  if (Present(args.expert_map)) {
    check.Require(Present(args.topk_ids), "expert_map needs topk_ids");
    check.Input("expert_map", args.expert_map, {EXPERTD_I32}, {kAny});
    check.Size("expert_map", args.expert_map.shape[0], "experts", 1, kMaxExperts);
  }
  check.Output("out", args.out, {args.x.dtype}, {tokens, args.x.shape[2]});
  check.Finite("scale", args.scale);
  return check.status();
}

}  // namespace expertd::ops
