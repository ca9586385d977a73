// What IndexerSelect's options do to the scores before the top-k: a mask, and blocks of keys.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_SELECT_OPTIONS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_SELECT_OPTIONS_H_

#include <cmath>
#include <cstdint>

#include "kernels/gpu/portable/indexer/logits.h"

namespace expertd::portable {

struct MaskScoresBody {
  static constexpr int kThreads = 256;
  using Local = NoLocal;

  ExpertdTensor scores, mask;  // [rows, keys]
  const ScoredRow* rows;
  int32_t blocks_per_row;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    const int32_t row = wave.block() / blocks_per_row, end = rows[row].end;
    float* const own = static_cast<float*>(scores.data) + row * scores.strides[0];
    for (int32_t key = wave.block() % blocks_per_row * kThreads + wave.thread(); key < end;
         key += blocks_per_row * kThreads) {
      const int64_t at = row * mask.strides[0] + key;
      if (mask.dtype != EXPERTD_BOOL) {
        own[key] += LoadFloat<Wave>(mask.data, mask.dtype, at);
      } else if (static_cast<const uint8_t*>(mask.data)[at] == 0) {
        own[key] = -INFINITY;
      }
    }
  }
};

// Gives each *sparse block* of keys its best score. Eight neighbouring lanes share one.
struct PoolScoresBody {
  static constexpr int kThreads = 256, kLanes = 8;
  using Local = NoLocal;

  ExpertdTensor scores;  // [rows, keys]
  ExpertdTensor pooled;  // out [rows, sparse blocks]
  const ScoredRow* rows;
  ScoredRow* pooled_rows;  // out: the windows in `pooled`
  int32_t size, init_blocks, local_blocks;
  int32_t blocks_per_row;  // Of threads.

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    constexpr int kAtOnce = kThreads / kLanes;
    const int32_t row = wave.block() / blocks_per_row, turn = wave.block() % blocks_per_row;
    const int32_t keys = rows[row].end, count = (keys + size - 1) / size;
    if (turn == 0 && wave.thread() == 0) pooled_rows[row] = {0, count};
    const float* const own = static_cast<const float*>(scores.data) + row * scores.strides[0];
    for (int32_t first = turn * kAtOnce; first < count; first += blocks_per_row * kAtOnce) {
      const int32_t b = first + wave.thread() / kLanes;
      const int32_t end = (b + 1) * size < keys ? (b + 1) * size : keys;
      float best = b < init_blocks || b >= count - local_blocks ? INFINITY : -INFINITY;
      for (int32_t key = b * size + wave.thread() % kLanes; key < end; key += kLanes) {
        best = fmaxf(best, own[key]);
      }
#pragma unroll
      for (int mask = kLanes / 2; mask > 0; mask /= 2)
        best = fmaxf(best, wave.ShuffleXor(best, mask));
      if (b < count && wave.thread() % kLanes == 0) {
        static_cast<float*>(pooled.data)[row * pooled.strides[0] + b] = best;
      }
    }
  }
};

// Runs either body with enough blocks for rows of up to `width` threads' work.
template <typename Launcher, typename Body>
void RunOverRows(Launcher& launcher, int64_t width, Body body) {
  const int64_t rows = body.scores.shape[0];
  body.blocks_per_row = BlocksPerRow(launcher, rows, width, Body::kThreads);
  launcher.Run(rows * body.blocks_per_row, body);
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_SELECT_OPTIONS_H_
