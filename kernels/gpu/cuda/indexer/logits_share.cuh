// How persistent blocks divide a LogitsJob. Each finds its own equal share from the rows'
// lengths, which saves a scheduling launch.

#ifndef EXPERTD_KERNELS_GPU_CUDA_INDEXER_LOGITS_SHARE_CUH_
#define EXPERTD_KERNELS_GPU_CUDA_INDEXER_LOGITS_SHARE_CUH_

#include <cstdint>

#include "kernels/gpu/cuda/wave.cuh"
#include "kernels/gpu/portable/indexer/logits_job.h"

namespace expertd::cuda {

inline constexpr int kTileKeys = 64;

// Some keys of one group of rows, from a multiple of 16 on.
struct Span {
  int32_t row, rows, request;
  int32_t begin, end;

  EXPERTD_DEVICE int32_t tiles() const { return (end - begin + kTileKeys - 1) / kTileKeys; }
};

// With the groups' costs laid end to end, a block has one interval of them.
template <int kThreads, int kGroupRows>
class Share {
 public:
  struct Local {
    int64_t warp_costs[kThreads / Wave::kWidth];
    int64_t from, to;  // Counted from the start of the first group.
    int32_t row;       // The first group's first row.
  };

  // The whole block calls it.
  EXPERTD_DEVICE static void Find(const portable::LogitsJob& job, Local& local) {
    const Wave wave;
    const int32_t each = CeilDiv(job.row_count(), kThreads);
    const int32_t begin = wave.thread() * each, end = min(begin + each, job.row_count());
    int64_t mine = 0;
#pragma unroll 4
    for (int32_t row = begin; row < end; ++row) mine += CostAt(job, row);

    int64_t at = 0, total = mine;
    for (int mask = 1; mask < Wave::kWidth; mask *= 2) {
      const int64_t other = wave.ShuffleXor(total, mask);
      if (wave.lane() & mask) at += other;
      total += other;
    }
    if (wave.lane() == 0) local.warp_costs[portable::WaveInBlock(wave)] = total;
    if (wave.thread() == 0) local.row = job.row_count();
    wave.Barrier();
    total = 0;
    for (int warp = 0; warp < kThreads / Wave::kWidth; ++warp) {
      if (warp == portable::WaveInBlock(wave)) at += total;
      total += local.warp_costs[warp];
    }

    const int64_t share = CeilDiv(total, wave.blocks()), from = share * wave.block();
    if (at <= from && from < at + mine) {
      int32_t row = begin;
      for (; at + CostAt(job, row) <= from; ++row) at += CostAt(job, row);
      local.from = from - at;
      local.to = min(from + share, total) - at;
      local.row = row;
    }
    wave.Barrier();
  }

  // Whole warps call it.
  template <typename Function>
  EXPERTD_DEVICE static void ForEachSpan(const portable::LogitsJob& job, const Local& local,
                                         Function function) {
    const Wave wave;
    int64_t at = 0;
    for (int32_t row = local.row; row < job.row_count() && at < local.to;) {
      const portable::ScoredRow leader = job.rows[row];
      const int32_t rows = Uniform(leader.group_rows);
      const portable::ScoredRow mine = job.rows[row + (wave.lane() < rows ? wave.lane() : 0)];
      const bool empty = mine.begin == mine.end;
      const int32_t begin =
          __reduce_min_sync(Wave::kAllLanes, empty ? INT32_MAX : mine.begin) & ~15;
      const int32_t end = __reduce_max_sync(Wave::kAllLanes, empty ? 0 : mine.end);
      const int32_t cost = Cost(rows, begin, end);
      if (rows > 0 && begin < end) {
        // The block has the same part of the group's tiles as of its cost.
        const int32_t tiles = Span{.begin = begin, .end = end}.tiles();
        const auto key_at = [&](int64_t position) {
          const int32_t tile =
              position >= cost ? tiles : __fdividef(max(position, int64_t{0}), cost) * tiles;
          return Uniform(min(begin + tile * kTileKeys, end));
        };
        const Span span{row, rows, leader.request, key_at(local.from - at), key_at(local.to - at)};
        if (span.begin < span.end) function(span);
      }
      at += cost;
      row += max(rows, 1);
    }
  }

 private:
  // A guess at a group's time. Staging queries costs a few tiles, and a tile takes at least
  // as long to read as half a group takes to score it.
  EXPERTD_DEVICE static int32_t Cost(int32_t rows, int32_t begin, int32_t end) {
    if (rows == 0) return 0;
    return (max(end - begin, 0) / kTileKeys + 4) * (rows > kGroupRows / 2 ? 2 : 1);
  }

  // The cost of the group that `row` leads, or 0 if it leads none.
  EXPERTD_DEVICE static int32_t CostAt(const portable::LogitsJob& job, int32_t row) {
    const int32_t rows = job.rows[row].group_rows;
    int32_t begin = INT32_MAX, end = 0;
#pragma unroll 4
    for (int32_t i = 0; i < rows; ++i) {
      const portable::ScoredRow window = job.rows[row + i];
      if (window.begin == window.end) continue;
      begin = min(begin, window.begin);
      end = max(end, window.end);
    }
    return Cost(rows, begin & ~15, end);
  }
};

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_INDEXER_LOGITS_SHARE_CUH_
