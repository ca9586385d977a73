#include "kernels/ops/indexer/gather_indexer_k_quant_cache.h"

#include "kernels/ops/indexer/indexer_checks.h"

namespace expertd::ops {

absl::Status Check(const ExpertdGatherIndexerKQuantCacheArgs& args) {
  Checker check;
  CheckCache(args.cache, check);
  const int64_t rows = args.keys.shape[0];
  const int64_t size = KeySize(args.cache);
  CheckBlockTable(args.block_table, kAny, rows, check);
  if (!check.ok()) return check.status();
  check.Input("cu_seq_lens", args.cu_seq_lens, {EXPERTD_I32}, {args.block_table.shape[0] + 1});
  check.Output("keys", args.keys, {args.cache.format, EXPERTD_U8}, {kAny, size});
  check.Size("keys", rows, "rows", 0, kMaxSlots);
  check.Output("key_scales", args.key_scales, {EXPERTD_F32}, {rows, size / EXPERTD_KEY_GROUP});
  return check.status();
}

}  // namespace expertd::ops
