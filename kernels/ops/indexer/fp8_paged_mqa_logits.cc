#include "kernels/ops/indexer/fp8_paged_mqa_logits.h"

#include "kernels/ops/indexer/indexer_checks.h"

namespace expertd::ops {

absl::Status Check(const ExpertdFp8PagedMqaLogitsArgs& args) {
  Checker check;
  const int64_t requests = args.q.shape[0];
  const int64_t next_n = args.q.shape[1];
  CheckScoredCache(args.cache, check);
  check.Input("q", args.q, {args.cache.format}, {kAny, kAny, kAny, EXPERTD_KEY_GROUP});
  check.Size("q", next_n, "tokens a request", 1, kMaxTokens);
  check.Size("q", args.q.shape[2], "heads", 1, kMaxHeads);
  if (!check.ok()) return check.status();

  const int64_t rows = requests * next_n;
  check.Size("q", rows, "tokens", 0, kMaxTokens);
  check.Input("weights", args.weights, {EXPERTD_F32}, {rows, args.q.shape[2]});
  CheckSeqLens(args.seq_lens, requests, next_n, check);
  CheckBlockTable(args.block_table, requests, rows, check);
  check.Output("logits", args.logits, {EXPERTD_F32}, {rows, kAny});
  check.Size("logits", args.logits.shape[1], "columns", 0, kMaxKeys);
  return check.status();
}

}  // namespace expertd::ops
