// The scorer (see logits.h) for e4m3fn keys on NVIDIA's 16-bit m16n8k16 instruction, which
// logits_mma.h describes. It serves every card without Hopper's wgmma. `Mma` may also have
// E4m3fnsToF16s(pair), which widens two values, the first in the low bits.
//
// A wave keeps 64 heads in registers: those of one row, or of two with up to 32 each. A block's
// four waves score a group. Each loads a tile of 16 keys straight into the instruction's layout,
// widens it to f16 and leaves it in local memory, so that all four share that work: each
// instruction beside the products costs about a cycle. A small group needs fewer waves, which then
// take turns at the tiles.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_FP8_MMA_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_FP8_MMA_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/gpu/portable/indexer/fp8_tiles.h"
#include "kernels/gpu/portable/indexer/logits.h"

namespace expertd::portable {

// A wave's kRows rows, each with kOctets times 8 heads. Of each octet, lane 4g + t holds head g,
// and gets the products of heads 2t and 2t + 1.
template <typename Mma, int kRows, int kOctets>
class Fp8MmaRows {
 public:
  // Heads past the last are zero, as are the rows from `end_row` on.
  EXPERTD_DEVICE Fp8MmaRows(const LogitsJob& job, int32_t first_row, int32_t end_row, int lane) {
    const int g = lane / 4, t = lane % 4;
#pragma unroll
    for (int octet = 0; octet < kRows * kOctets; ++octet) {
      const int32_t row = first_row + octet / kOctets, first_head = octet % kOctets * 8;
      const int heads = row < end_row ? job.heads() : 0;
      Fp8Share head = {};
      if (first_head + g < heads) {
        const uint8_t* const values = job.Query(row, first_head + g) + t * kKeyRun;
        head = {{LoadWords<4>(values), LoadWords<4>(values + 4 * kKeyRun)}};
      }
#pragma unroll
      for (int step = 0; step < Fp8Share::kSteps; ++step)
        values_[octet][step] = head.Widen<Mma>(step);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int mine = first_head + 2 * t + i;
        weights_[octet][i] = mine < heads ? job.Weights(row)[mine] * kDotBound : 0.0f;
      }
    }
    // The lane stores key g + 8 (t % 2). t / 2 picks its row, or with one row its tile of two.
    const int32_t row = first_row + t / 2 % kRows;
    const ScoredRow window = row < end_row ? job.rows[row] : ScoredRow{};
    scores_ = job.Scores(row, window) + window.begin;
    begin_ = window.begin - (g + t % (4 / kRows) * 8);
    count_ = window.end - window.begin;
  }

  // Scores one tile, or two neighbours.
  template <int kTiles, typename Wave>
  EXPERTD_DEVICE void Score(const Wave& wave, const WidenedTile* tiles, int32_t first_key) const {
    if constexpr (kRows * kTiles > 2) {
      Score<1>(wave, tiles, first_key);
      Score<1>(wave, tiles + 1, first_key + Fp8Tile::kKeys);
    } else {
      float sums[2] = {};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) Weigh(wave, tiles[tile], sums + tile);
      const int upper = wave.lane() / 2 % 2;
      const float sum = (upper ? sums[1] : sums[0]) + wave.ShuffleXor(upper ? sums[0] : sums[1], 2);
      const float score = sum * tiles[upper % kTiles].scales[wave.lane()];
      const uint32_t place = first_key - begin_;
      if (upper < kRows * kTiles && place < count_) scores_[place] = score;
    }
  }

 private:
  // No dot product reaches this, so scaling one down and clamping it to [0, 1] is an exact ReLU.
  // A multiplication does both, at twice the rate of a maximum.
  static constexpr float kDotBound = 1 << 25;

  // For each row, the sum for this lane's key over the heads that it and its neighbour get.
  template <typename Wave>
  EXPERTD_DEVICE void Weigh(const Wave& wave, const WidenedTile& tile, float* pairs) const {
    float dots[kRows * kOctets][4] = {};
#pragma unroll
    for (int step = 0; step < Fp8Share::kSteps; ++step) {
      const Words<4> keys = tile.steps[step][wave.lane()];
#pragma unroll
      for (int octet = 0; octet < kRows * kOctets; ++octet)
        Mma::template Add<EXPERTD_F16>(wave, dots[octet], keys, values_[octet][step]);
    }
    const bool odd = wave.lane() % 2;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        const int octet = row * kOctets + i / 4, key = i / 2 % 2;
        const float relu =
            Wave::Saturate(dots[octet][i % 4] * (Fp8Share::kProductScale<Mma> / kDotBound));
        sums[key] = fmaf(weights_[octet][i % 2], relu, sums[key]);
      }
      pairs[row] = (odd ? sums[1] : sums[0]) + wave.ShuffleXor(odd ? sums[0] : sums[1], 1);
    }
  }

  Words<2> values_[kRows * kOctets][Fp8Share::kSteps];
  float weights_[kRows * kOctets][2];
  float* scores_;  // The window's.
  int32_t begin_;  // The window's first key, less this lane's key within a tile.
  uint32_t count_;
};

// Each row has `turns` blocks, and those of a group's rows share its keys.
template <typename Mma, int kMostRows, typename Loader>
struct Fp8MmaLogitsBody {
  static constexpr int kThreads = 128, kWaves = kThreads / 32;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kStageKeys = kWaves * Fp8Tile::kKeys;
  static constexpr int kLeastStages = 4;  // That a block is worth loading the heads for.
  struct Local {
    WidenedTile stages[2][kWaves];
  };

  LogitsJob job;
  Loader loader;
  int32_t turns;

  template <typename Wave>
  EXPERTD_DEVICE void operator()(const Wave& wave, Local& local) const {
    static_assert(Wave::kWidth == 32);
    const int32_t row = wave.block() % job.row_count();
    int32_t leader = row, rows = 0;
#pragma unroll
    for (int back = 0; back < kWaves * kMostRows; ++back) {
      const int32_t led = back <= row ? job.rows[row - back].group_rows : 0;
      if (led > back) leader = row - back, rows = led;
    }
    ScoredRow span = {INT32_MAX, 0, job.rows[leader].request, rows};
#pragma unroll
    for (int i = 0; i < kWaves * kMostRows; ++i) {
      const ScoredRow window = i < rows ? job.rows[leader + i] : ScoredRow{};
      if (window.begin == window.end) continue;
      span.begin = window.begin < span.begin ? window.begin : span.begin;
      span.end = window.end > span.end ? window.end : span.end;
    }
    if (span.end == 0) return;
    span.begin &= -Fp8Tile::kKeys;
    const int32_t worth = CeilDiv(span.end - span.begin, kLeastStages * kStageKeys);
    const int32_t turn = wave.block() / job.row_count() * rows + row - leader;
    if (turn >= worth) return;
    const int32_t stride = (worth < turns * rows ? worth : turns * rows) * kStageKeys;
    span.begin += turn * kStageKeys;
    if (kMostRows > 1 && rows > kWaves) return Score<kMostRows>(wave, local, leader, span, stride);
    Score<1>(wave, local, leader, span, stride);
  }

  // Scores a stage from the span's beginning on, and then one at every `stride`.
  template <int kRows, typename Wave>
  EXPERTD_DEVICE void Score(const Wave& wave, Local& local, int32_t leader, const ScoredRow& span,
                            int32_t stride) const {
    const int mine = WaveInBlock(wave), lane = wave.lane();
    // A tile is loaded two stages ahead, and its entry of the table three. Past the span's end the
    // last tile is loaded again, which keeps branches out of the loop.
    const int32_t last_tile = (span.end - 1) & -Fp8Tile::kKeys;
    int32_t next = span.begin + mine * Fp8Tile::kKeys;
    next = next < last_tile ? next : last_tile;
    KeySource::Slot slot = job.keys.Find(span.request, next);
    Fp8Tile loaded;
    const auto load = [&] {
      loaded = loader.Load(job.keys, span.request, next, slot, span.end - 1 - next, lane);
      next = next + stride < last_tile ? next + stride : last_tile;
      slot = job.keys.Find(span.request, next);
    };
    const auto widen = [&](int stage) {
      local.stages[stage][mine].template Set<Mma>(loaded, lane);
      load();
    };
    load();
    // So many waves have the same rows, and take turns at the tiles.
    const int busy = CeilDiv(span.group_rows, kRows), ways = busy > 2 ? 1 : kWaves / busy;
    const Fp8MmaRows<Mma, kRows, 8 / kMostRows> rows(job, leader + mine / ways * kRows,
                                                     leader + span.group_rows, lane);
    widen(0);
    const auto for_each_stage = [&](auto work) {
      int stage = 0;
#pragma unroll 1
      for (int32_t first = span.begin; first < span.end; first += stride, stage ^= 1) {
        wave.Barrier();
        work(local.stages[stage], first, stage ^ 1);
      }
    };
    if (ways == 1) {
      return for_each_stage([&](const WidenedTile* tiles, int32_t first, int other) {
        rows.template Score<2>(wave, tiles, first);
        rows.template Score<2>(wave, tiles + 2, first + 2 * Fp8Tile::kKeys);
        widen(other);  // Last, as the compiler moves its loads to the end of the loop anyway.
      });
    }
    for_each_stage([&](const WidenedTile* tiles, int32_t first, int other) {
      widen(other);
#pragma unroll 1
      for (int tile = mine & (ways - 1); tile < kWaves; tile += ways)
        rows.template Score<1>(wave, tiles + tile, first + tile * Fp8Tile::kKeys);
    });
  }
};

template <typename Mma>
struct Fp8MmaScorer {
  static int GroupRows(int64_t heads) { return heads <= 32 ? 8 : 4; }

  static ExpertdCode Supports(ExpertdDType format, int64_t heads, int64_t dim,
                              ExpertdError* reason) {
    if (format == EXPERTD_F8_E4M3FN && heads <= 64 && dim == 128) return EXPERTD_OK;
    return Fail(reason, EXPERTD_UNIMPLEMENTED, "it takes e4m3fn and up to 64 heads of 128");
  }

  template <typename Launcher>
  static void Launch(Launcher& launcher, const LogitsJob& job) {
    const bool regular = RegularTileLoader::Takes(job.keys), pairs = job.heads() <= 32;
    if (regular && pairs) return LaunchFor<2, RegularTileLoader>(launcher, job);
    if (regular) return LaunchFor<1, RegularTileLoader>(launcher, job);
    if (pairs) return LaunchFor<2, GeneralTileLoader>(launcher, job);
    LaunchFor<1, GeneralTileLoader>(launcher, job);
  }

  // Enough blocks to fill the device twice.
  template <int kMostRows, typename Loader, typename Launcher>
  static void LaunchFor(Launcher& launcher, const LogitsJob& job) {
    using Body = Fp8MmaLogitsBody<Mma, kMostRows, Loader>;
    const int64_t blocks = 2 * Body::kResidentBlocks * launcher.compute_units();
    const int64_t most = job.max_window / (Body::kLeastStages * Body::kStageKeys) + 1;
    const int32_t turns = std::clamp<int64_t>(blocks / job.row_count(), 1, most);
    launcher.Run(int64_t{turns} * job.row_count(), Body{job, Loader(job.keys), turns});
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_INDEXER_LOGITS_FP8_MMA_H_
