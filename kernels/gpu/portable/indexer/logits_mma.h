// The scorer (see logits.h) for bf16, f16 and MXFP4 keys, on NVIDIA's m16n8k16 instruction.
//
// A wave of 32 lanes scores one row. It keeps 32 of the row's heads in registers, and multiplies
// them by 16 keys at a time, which it loads straight into the instruction's layout: a dot product
// may take its terms in any order, so a lane's share of a key is two whole runs. Nothing goes
// through local memory. A block's waves have neighbouring rows, and so find most keys in L1.
//
// The instruction is a parameter, so that a model of it can run on a CPU:
//
//   struct Mma {   // As Mma in kernels/gpu/cuda/ptx/mma.cuh.
//     template <ExpertdDType kDType, typename Wave>
//     static void Add(const Wave& wave, float (&sum)[4], Words<4> a, Words<2> b);
//   };

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_MMA_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_MMA_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/gpu/portable/base/mxfp4.h"
#include "kernels/gpu/portable/indexer/logits.h"

namespace expertd::portable {

template <typename Mma, ExpertdDType kFormat>
struct MmaLogitsBody {
  static constexpr int kThreads = 128, kWaves = kThreads / 32;
  static constexpr int kResidentBlocks = 3;
  static constexpr int kTileKeys = 16;
  static constexpr int kOctets = 4;  // Of heads, in one pass over the keys.
  static constexpr ExpertdDType kOperand = kFormat == kMxfp4Keys ? EXPERTD_BF16 : kFormat;
  using Local = NoLocal;

  // What lane 4g + t holds of a key or a head: its runs t and t + 4.
  struct Share {
    Words<kKeyRun / 2> runs[2];
  };

  // Of each octet, lane 4g + t holds head g, and gets the products of heads 2t and 2t + 1.
  struct Heads {
    Share values[kOctets];
    float weights[kOctets][2];
    int count;
  };

  LogitsJob job;
  int32_t waves_per_row;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& /*local*/) const {
    static_assert(Wave::kWidth == 32);
    const int32_t index = wave.block() * kWaves + WaveInBlock(wave);
    const int32_t row = index % job.row_count(), turn = index / job.row_count();
    const ScoredRow window = job.rows[row];
    const int32_t begin = window.begin + turn * kTileKeys;
    if (turn >= waves_per_row || begin >= window.end) return;
    const int g = wave.lane() / 4, t = wave.lane() % 4;
    float* const scores = job.Scores(row, window);

    for (int first_head = 0; first_head < job.heads(); first_head += 8 * kOctets) {
      const Heads heads = LoadHeads(row, first_head, g, t);
      for (int32_t first = begin; first < window.end; first += waves_per_row * kTileKeys) {
        const Share keys[2] = {LoadKey(window, first + g, t), LoadKey(window, first + g + 8, t)};
        // Lanes 4g and 4g + 1 store keys g and g + 8, and add to them in later passes.
        const int32_t key = first + g + 8 * t;
        const bool stores = t < 2 && key < window.end;
        const float earlier = stores && first_head > 0 ? scores[key] : 0.0f;
        float sums[2] = {};
        Weigh(wave, keys, heads, sums);
        float sum = (t % 2 ? sums[1] : sums[0]) + wave.ShuffleXor(t % 2 ? sums[0] : sums[1], 1);
        sum += wave.ShuffleXor(sum, 2);
        if (stores) scores[key] = earlier + sum;
      }
    }
  }

  EXPERTD_DEVICE static Share LoadShare(const void* values, int t) {
    const auto* const first = static_cast<const uint16_t*>(values) + t * kKeyRun;
    return {{LoadWords<kKeyRun / 2>(first), LoadWords<kKeyRun / 2>(first + 4 * kKeyRun)}};
  }

  // Heads past the last are zero.
  EXPERTD_DEVICE Heads LoadHeads(int32_t row, int first_head, int g, int t) const {
    Heads heads = {.count = job.heads() - first_head};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (8 * octet + g < heads.count) {
        const int64_t at = job.HeadAt(row, first_head + 8 * octet + g);
        heads.values[octet] = LoadShare(static_cast<const uint16_t*>(job.q.data) + at, t);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int head = 8 * octet + 2 * t + i;
        if (head < heads.count) heads.weights[octet][i] = job.Weights(row)[first_head + head];
      }
    }
    return heads;
  }

  // A key past the window repeats its last.
  EXPERTD_DEVICE Share LoadKey(const ScoredRow& window, int32_t key, int t) const {
    const KeySource::Slot slot =
        job.keys.Find(window.request, key < window.end ? key : window.end - 1);
    const KeyPlace place = {slot.block, slot.offset};
    const KeyCache& cache = job.keys.cache;
    if constexpr (kFormat != kMxfp4Keys) return LoadShare(cache.Values(place), t);
    return {
        {Mxfp4Run::Load(cache, place, t).ToBf16(), Mxfp4Run::Load(cache, place, t + 4).ToBf16()}};
  }

  // Adds, for each of the two keys, the terms of the heads whose products this lane gets.
  template <typename Wave>
  EXPERTD_DEVICE static void Weigh(const Wave& wave, const Share (&keys)[2], const Heads& heads,
                                   float (&sums)[2]) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (8 * octet >= heads.count) break;
      float dots[4] = {};
#pragma unroll
      for (int step = 0; step < EXPERTD_KEY_GROUP / 16; ++step) {
        const int run = step / 4, word = step % 4 * 2;
        const auto& low = keys[0].runs[run].values;
        const auto& high = keys[1].runs[run].values;
        const auto& head = heads.values[octet].runs[run].values;
        Mma::template Add<kOperand>(wave, dots,
                                    {{low[word], high[word], low[word + 1], high[word + 1]}},
                                    {{head[word], head[word + 1]}});
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i / 2] = fmaf(heads.weights[octet][i % 2], fmaxf(dots[i], 0), sums[i / 2]);
      }
    }
  }
};

template <typename Mma>
struct MmaScorer : PortableScorer {
  static ExpertdCode Supports(ExpertdDType format, int64_t /*heads*/, int64_t /*dim*/,
                              ExpertdError* reason) {
    if (ElementBytes(ScoringDType(format)) == 2) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes bf16, f16 and MXFP4 keys");
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const LogitsJob& job) {
    if (job.keys.cache.format == kMxfp4Keys) return LaunchFor<kMxfp4Keys>(launcher, job);
    if (job.keys.cache.format == EXPERTD_F16) return LaunchFor<EXPERTD_F16>(launcher, job);
    LaunchFor<EXPERTD_BF16>(launcher, job);
  }

  // Enough waves to fill the device several times, if each then has four tiles for its heads.
  template <ExpertdDType kFormat, typename Launcher>
  static void LaunchFor(Launcher& launcher, const LogitsJob& job) {
    using Body = MmaLogitsBody<Mma, kFormat>;
    const int32_t each =
        std::clamp<int64_t>(CeilDiv(job.max_window, 4 * Body::kTileKeys), 1,
                            CeilDiv(96 * launcher.compute_units(), job.row_count()));
    launcher.Run(CeilDiv(int64_t{each} * job.row_count(), Body::kWaves), Body{job, each});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_MMA_H_
