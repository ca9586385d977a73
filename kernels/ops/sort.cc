#include "kernels/ops/sort.h"

#include <algorithm>

#include "kernels/ops/checker.h"
#include "kernels/ops/step.h"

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

std::string IndexLimit(const ExpertdMoeAlignBlockSizeArgs& args, ExpertdIndexTensor) {
  return absl::StrCat("num_experts is ", args.num_experts);
}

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

std::string IndexLimit(const ExpertdMoePermuteArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_TOPK_IDS) return absl::StrCat("num_experts is ", args.num_experts);
  return absl::StrCat("num_local_experts is ", args.expert_first_token_offset.shape[0] - 1);
}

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

std::string IndexLimit(const ExpertdMoeUnpermuteArgs& args, ExpertdIndexTensor tensor) {
  const int64_t rows = args.permuted.shape[0];
  const int64_t slots = ElementCount(args.inv_permuted_idx);
  if (tensor == EXPERTD_INDEX_INV_PERMUTED_IDX && slots > rows) {
    return absl::StrCat("there are ", slots, " slots");
  }
  return absl::StrCat("permuted has ", rows, " rows");
}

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

std::string IndexLimit(const ExpertdMoeSumArgs& args, ExpertdIndexTensor tensor) {
  if (tensor == EXPERTD_INDEX_EXPERT_MAP || !Present(args.expert_map)) {
    return "the only negative id is -1";
  }
  return absl::StrCat("expert_map has ", args.expert_map.shape[0], " experts");
}

}  // namespace expertd::ops
