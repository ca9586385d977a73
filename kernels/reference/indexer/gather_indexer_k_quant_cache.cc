#include "kernels/reference/indexer/indexer.h"

#include <cstring>

#include "kernels/ops/tensor.h"
#include "kernels/reference/indexer/indexer_cache.h"

namespace expertd::ops {

void Reference(const ExpertdGatherIndexerKQuantCacheArgs& args) {
  const Paging paging = Paging::Of(args.cache, args.block_table, args.status);
  if (!Rises(args.cu_seq_lens, {args.keys.shape[0], paging.keys()}, args.status)) return;
  for (int64_t b = 0; b < args.block_table.shape[0]; ++b) {
    const int64_t first = LoadInt(args.cu_seq_lens, {b});
    for (int64_t row = first; row < LoadInt(args.cu_seq_lens, {b + 1}); ++row) {
      const std::optional<int64_t> slot = paging.Slot(b, row - first);
      if (!slot) continue;
      for (int64_t d = 0; d < args.keys.shape[1]; ++d) {
        StoreInt(args.keys, {row, d}, *ValueAddress(args.cache, *slot, d));
      }
      std::memcpy(Address(args.key_scales, {row}), ScalesAddress(args.cache, *slot),
                  args.key_scales.shape[1] * sizeof(float));
    }
  }
}

}  // namespace expertd::ops
