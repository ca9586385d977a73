// Prefix sums across a wave and across a block.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_BASE_SCAN_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_BASE_SCAN_H_

#include <cstdint>

#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

struct Scanned {
  int32_t before;  // The sum over the threads before this one.
  int32_t total;
};

template <typename Wave>
EXPERTD_DEVICE Scanned ScanWave(const Wave& wave, int32_t value) {
  Scanned result{0, value};
#pragma unroll
  for (int mask = 1; mask < Wave::kWidth; mask *= 2) {
    const int32_t other = wave.ShuffleXor(result.total, mask);
    if (wave.lane() & mask) result.before += other;
    result.total += other;
  }
  return result;
}

template <int kThreads>
struct ScanTotals {
  int32_t waves[kThreads / 16];
};

// The prefix sum over the waves' own totals. There must be a barrier before `local` is used again.
template <typename Wave, int kThreads>
EXPERTD_DEVICE Scanned ScanWaves(const Wave& wave, ScanTotals<kThreads>& local, int32_t total) {
  if (wave.lane() == 0) local.waves[WaveInBlock(wave)] = total;
  wave.Barrier();
  Scanned mine{0, 0};
#pragma unroll
  for (int first = 0; first < kThreads / Wave::kWidth; first += Wave::kWidth) {
    const int other = first + wave.lane();
    const int32_t theirs = other < kThreads / Wave::kWidth ? local.waves[other] : 0;
    mine.before += other < WaveInBlock(wave) ? theirs : 0;
    mine.total += theirs;
  }
  return {wave.Sum(mine.before), wave.Sum(mine.total)};
}

template <typename Wave, int kThreads>
EXPERTD_DEVICE Scanned ScanBlock(const Wave& wave, ScanTotals<kThreads>& local, int32_t value) {
  const Scanned lanes = ScanWave(wave, value);
  const Scanned waves = ScanWaves(wave, local, lanes.total);
  wave.Barrier();
  return {waves.before + lanes.before, waves.total};
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_BASE_SCAN_H_
