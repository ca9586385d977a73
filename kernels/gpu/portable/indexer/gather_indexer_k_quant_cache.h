// GatherIndexerKQuantCache, with a thread for every 16 bytes of output.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_GATHER_INDEXER_K_QUANT_CACHE_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_GATHER_INDEXER_K_QUANT_CACHE_H_

#include <cstdint>

#include "kernels/abi/base/key_cache.h"
#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/indexer.h"
#include "kernels/gpu/portable/base/fp8.h"
#include "kernels/gpu/portable/base/wave.h"
#include "kernels/gpu/portable/base/words.h"
#include "kernels/gpu/portable/indexer/cu_seq_lens.h"

namespace expertd::portable {

struct GatherKeys {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  ExpertdGatherIndexerKQuantCacheArgs args;
  KeyCache cache;
  const int32_t* starts;  // [B + 1], from CheckCuSeqLens

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const ExpertdTensor& table = args.block_table;
    const GroupLane at = GroupLaneOf<kThreads>(wave, cache.groups);
    if (at.row >= starts[table.shape[0]]) return;
    const int32_t request = RequestOfRow(starts, table.shape[0], at.row);
    const auto [page, offset] = cache.Place(at.row - starts[request]);
    const KeyPlace key{LoadIndex(table.data, EXPERTD_I32, request * table.strides[0] + page),
                       offset};
    if (!cache.HasBlock(key.block)) {
      const int64_t position = request * table.shape[1] + page;
      if (offset == 0) Report(wave, args.status, {EXPERTD_INDEX_BLOCK_TABLE, position, key.block});
      return;
    }
    // Both loads are in flight before the first store.
    const Words<4> values = LoadWords<4>(cache.Run(key, at.run()));
    const Words<1> scale = LoadWords<1>(cache.Scale(key, at.group));
    auto* const keys = static_cast<uint8_t*>(args.keys.data);
    StoreWords(keys + at.row * args.keys.strides[0] + at.run() * kKeyRun, values);
    if (at.lane != 0) return;
    auto* const scales = static_cast<uint32_t*>(args.key_scales.data);
    scales[at.row * args.key_scales.strides[0] + at.group] = scale.values[0];
  }
};

struct GatherIndexerKQuantCacheKernel {
  using Args = ExpertdGatherIndexerKQuantCacheArgs;
  static constexpr char kName[] = "portable.gather_indexer_k_quant_cache";

  static uint64_t ScratchBytes(const Args& args) {
    return args.cu_seq_lens.shape[0] * sizeof(int32_t);
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const Args& args, void* scratch) {
    const KeyCache cache(args.cache);
    const int64_t rows = args.keys.shape[0];
    auto* const starts = static_cast<int32_t*>(scratch);
    launcher.Run(1, CheckCuSeqLens{.cu_seq_lens = args.cu_seq_lens,
                                   .rows = rows,
                                   .max_length = args.block_table.shape[1] * cache.block_size,
                                   .status = args.status,
                                   .starts = starts});
    launcher.Run(BlocksForGroups<GatherKeys::kThreads>(rows * cache.groups),
                 GatherKeys{args, cache, starts});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_GATHER_INDEXER_K_QUANT_CACHE_H_
