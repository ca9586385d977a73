#include <span>

#include "kernels/abi/base/key_cache.h"
#include "kernels/cpu/indexer/paging.h"
#include "kernels/cpu/runtime/ops.h"
#include "kernels/cpu/runtime/tensor.h"

namespace expertd::cpu {
namespace {

constexpr int64_t kTaskRows = 1024;

}  // namespace

uint64_t ScratchBytes(const Device& /*device*/, const ExpertdGatherIndexerKQuantCacheArgs& args) {
  return args.cu_seq_lens.shape[0] * sizeof(int32_t);
}

void Run(Device& device, const ExpertdGatherIndexerKQuantCacheArgs& args, void* scratch) {
  const KeyCache cache(args.cache);
  const BlockTable table = {args.block_table, cache.block_size, cache.blocks, args.status};
  const std::span starts(static_cast<int32_t*>(scratch), args.cu_seq_lens.shape[0]);
  const StartLimits limits = {.rows = args.keys.shape[0], .max_length = table.max_keys()};
  if (!CopyStarts(args.cu_seq_lens, limits, args.status, starts.data())) return;
  device.pool.ForEach(CeilDiv(starts.back(), kTaskRows), [&](int64_t task, int /*thread*/) {
    const Range rows = Overlap({0, starts.back()}, {task * kTaskRows, (task + 1) * kTaskRows});
    for (int64_t b = RequestOfRow(starts, rows.begin); starts[b] < rows.end; ++b) {
      const int64_t first = starts[b];
      const Range own = Overlap(rows, {first, starts[b + 1]});
      table.ForEachKey(b, {own.begin - first, own.end - first},
                       [&](int64_t key, const KeyPlace& place) {
                         ReadKey(cache, place, Row<uint8_t>(args.keys, first + key),
                                 Row<float>(args.key_scales, first + key));
                       });
    }
  });
}

}  // namespace expertd::cpu
