#include "kernels/ops/indexer/fp8_mqa_logits.h"

#include "kernels/ops/checker.h"

namespace expertd::ops {

absl::Status Check(const ExpertdFp8MqaLogitsArgs& args) {
  Checker check;
  const int64_t rows = args.q.shape[0];
  const int64_t keys = args.keys.shape[0];
  check.Input("q", args.q, kFp8s, {kAny, kAny, kAny});
  check.Size("q", rows, "tokens", 0, kMaxTokens);
  check.Size("q", args.q.shape[1], "heads", 1, kMaxHeads);
  check.Size("q", args.q.shape[2], "values a head", 1, kMaxHeadSize);
  check.Input("keys", args.keys, {args.q.dtype}, {kAny, args.q.shape[2]});
  check.Size("keys", keys, "rows", 0, kMaxKeys);
  check.Input("key_scales", args.key_scales, {EXPERTD_F32}, {keys});
  check.Input("weights", args.weights, {EXPERTD_F32}, {rows, args.q.shape[1]});
  check.Input("row_starts", args.row_starts, {EXPERTD_I32}, {rows});
  check.Input("row_ends", args.row_ends, {EXPERTD_I32}, {rows});
  check.Output("logits", args.logits, {EXPERTD_F32}, {rows, args.relative ? kAny : keys});
  check.Size("logits", args.logits.shape[1], "columns", 0, kMaxKeys);
  return check.status();
}

}  // namespace expertd::ops
