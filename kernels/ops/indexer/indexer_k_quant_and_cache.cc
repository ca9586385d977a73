#include "kernels/ops/indexer/indexer_k_quant_and_cache.h"

#include "kernels/ops/indexer/indexer_checks.h"

namespace expertd::ops {

absl::Status Check(const ExpertdIndexerKQuantAndCacheArgs& args) {
  Checker check;
  CheckCache(args.cache, check);
  CheckNewKeys(args.k, args.slot_mapping, args.cache, check);
  return check.status();
}

}  // namespace expertd::ops
