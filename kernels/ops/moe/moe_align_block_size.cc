#include "kernels/ops/moe/moe_align_block_size.h"

#include <algorithm>

#include "kernels/ops/checker.h"

namespace expertd::ops {

absl::StatusOr<int64_t> SortedLength(const ExpertdMoeAlignBlockSizeArgs& args) {
  Checker check;
  check.Input("topk_ids", args.topk_ids, kIds, {kAny, kAny});
  check.TokenSlots("topk_ids", args.topk_ids);
  check.Range("num_experts", args.num_experts, 1, kMaxExperts);
  check.Range("block_size", args.block_size, 1, kMaxBlockSize);
  if (!check.ok()) return check.status();
  const int64_t slots = ElementCount(args.topk_ids);
  return std::min(slots + args.num_experts * (args.block_size - 1), slots * args.block_size);
}

absl::Status Check(const ExpertdMoeAlignBlockSizeArgs& args) {
  const absl::StatusOr<int64_t> least = SortedLength(args);
  if (!least.ok()) return least.status();
  Checker check;
  const int64_t length = args.sorted_token_ids.shape[0];
  check.OptionalInput("expert_map", args.expert_map, {EXPERTD_I32}, {args.num_experts});
  check.Output("sorted_token_ids", args.sorted_token_ids, {EXPERTD_I32}, {kAny});
  check.Size("sorted_token_ids", length, "entries", *least, kMaxSortedLength);
  if (!check.ok()) return check.status();
  check.Output("expert_ids", args.expert_ids, {EXPERTD_I32}, {kAny});
  check.Size("expert_ids", args.expert_ids.shape[0], "entries", CeilDiv(length, args.block_size),
             kMaxSortedLength);
  check.Output("num_tokens_post_pad", args.num_tokens_post_pad, {EXPERTD_I32}, {1});
  return check.status();
}

}  // namespace expertd::ops
