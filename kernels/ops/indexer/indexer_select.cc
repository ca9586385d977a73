#include "kernels/ops/indexer/indexer_select.h"

#include "kernels/ops/indexer/indexer_checks.h"

namespace expertd::ops {
namespace {

void CheckQueries(const ExpertdIndexerSelectArgs& args, Checker& check) {
  const ExpertdTensor& q = args.q;
  check.Input("q", q, {EXPERTD_BF16, EXPERTD_F16, args.cache.format},
              {kAny, kAny, EXPERTD_KEY_GROUP});
  check.Size("q", q.shape[0], "tokens", 0, kMaxTokens);
  check.Size("q", q.shape[1], "heads", 1, kMaxHeads);
  const ExpertdDType weights[] = {EXPERTD_F32, q.dtype};
  check.Input("weights", args.weights, DTypes(weights, q.dtype == args.cache.format ? 1 : 2),
              {q.shape[0], q.shape[1]});
}

}  // namespace

absl::Status Check(const ExpertdIndexerSelectArgs& args) {
  Checker check;
  CheckScoredCache(args.cache, check);
  CheckQueries(args, check);
  const int64_t tokens = args.q.shape[0];
  if (Present(args.k) || Present(args.slot_mapping)) {
    CheckNewKeys(args.k, args.slot_mapping, args.cache, check);
    check.Require(tokens > 0 || args.k.shape[0] == 0, "k has ", args.k.shape[0],
                  " keys, but q has no tokens: store them with IndexerKQuantAndCache");
  }
  CheckBlockTable(args.block_table, kAny, tokens, check);
  if (!check.ok()) return check.status();

  const int64_t requests = args.block_table.shape[0];
  check.Input("cu_seq_lens", args.cu_seq_lens, {EXPERTD_I32}, {requests + 1});
  check.Input("seq_lens", args.seq_lens, {EXPERTD_I32}, {requests});
  check.Range("tokens_per_key", args.tokens_per_key, 1, kMaxTokens);
  check.Range("max_keys", args.max_keys, 1, TableKeys(args.block_table, args.cache));
  CheckIndices(args.indices, tokens, check);
  return check.status();
}

}  // namespace expertd::ops
