// The scorer (see logits.h) for a GPU with matrix instructions. A block multiplies 64 of a
// row's heads by 64 keys at a time. Both kinds of FP8 are widened to bf16, which is exact, so
// the GPU's own kind does not matter.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_TILED_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_TILED_H_

#include <cmath>
#include <cstdint>

#include "kernels/gpu/portable/base/tile.h"
#include "kernels/gpu/portable/indexer/logits.h"

namespace expertd::portable {

// A source of tile.h: a query or a key, whose runs are `run_pitch` bytes apart.
struct Fp8Line {
  const uint8_t* values;
  int run_pitch;
  int count;
  ExpertdDType format;

  EXPERTD_DEVICE KeyRun Load(int depth) const {
    return LoadUpTo(values + depth / kKeyRun * run_pitch, count - depth);
  }

  EXPERTD_DEVICE TileRunBits Decode(const KeyRun& raw) const {
    TileRunBits bits = {};
#pragma unroll
    for (int i = 0; i < kKeyRun; ++i) {
      const float value = Fp8ToFloat(raw.values[i / 4] >> (i % 4 * 8), format);
      bits.values[i / 2] |= FloatBits(value) >> 16 << (i % 2 * 16);
    }
    return bits;
  }
};

template <typename Product>
struct TiledLogitsBody {
  static_assert(kKeyRun == kTileRun);
  static constexpr int kThreads = kTileThreads;
  using Local = TileLocal<Product>;

  LogitsJob job;
  int32_t blocks_per_row;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    const int32_t row = wave.block() / blocks_per_row, line = TileLine(wave);
    const ScoredRow window = job.rows[row];
    for (int32_t first = window.begin + wave.block() % blocks_per_row * kTileSide;
         first < window.end; first += blocks_per_row * kTileSide) {
      // A key past the window repeats its last, and is not stored.
      const bool wanted = first + line < window.end;
      const KeySource::Slot slot =
          job.keys.Find(window.request, wanted ? first + line : window.end - 1);
      const uint8_t* const run = job.keys.RunOf(slot, 0);
      const Fp8Line key{run, static_cast<int>(job.keys.RunOf(slot, 1) - run), job.dim(),
                        job.q.dtype};

      // The threads that loaded a key share out its heads.
      float score = 0;
      for (int head = 0; head < job.heads(); head += kTileSide) {
        const int heads = job.heads() - head < kTileSide ? job.heads() - head : kTileSide;
        const Fp8Line query{job.Query(row, head + line), kKeyRun, line < heads ? job.dim() : 0,
                            job.q.dtype};
        MultiplyTile(wave, local, query, key, heads, job.dim(), EXPERTD_BF16);
        for (int h = wave.thread() % kStepRuns; h < heads; h += kStepRuns) {
          score = fmaf(job.Weights(row)[head + h], fmaxf(local.sums.values[h][line], 0), score);
        }
      }
      score = SumAcross<kStepRuns>(wave, score);
      if (wanted && wave.thread() % kStepRuns == 0) {
        job.Scores(row, window)[first + line] =
            score * FloatOfBits(LoadWords<1>(job.keys.ScaleOf(slot)).values[0]);
      }
    }
  }
};

template <typename Product>
struct TiledScorer : PortableScorer {
  static ExpertdCode Supports(ExpertdDType format, int64_t /*heads*/, int64_t /*dim*/,
                              ExpertdError* reason) {
    return IsFp8(format) ? EXPERTD_OK : Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes FP8 keys");
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const LogitsJob& job) {
    const int32_t each = BlocksPerRow(launcher, job.row_count(), job.max_window, kTileSide);
    launcher.Run(int64_t{each} * job.row_count(), TiledLogitsBody<Product>{job, each});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_TILED_H_
