// The indexer's scores, with one key in each lane.
//
// Keys are transposed and decoded into a panel that stays in L1 while every head of
// every query passes over it. No sum crosses lanes and heads are added in order, so
// a score's bits depend on its query and its key alone.

#ifndef EXPERTD_KERNELS_CPU_SIMD_INDEXER_SCORE_H_
#define EXPERTD_KERNELS_CPU_SIMD_INDEXER_SCORE_H_

#include "kernels/cpu/simd/base/vector.h"
#include "kernels/cpu/simd/indexer/fp8.h"
#include "kernels/cpu/simd/moe/panels.h"

namespace expertd::cpu {
namespace {

// A step holds Format::kInputs values of each key.
template <typename Format>
struct KeyPanel {
  alignas(F32) uint32_t values[kMaxHeadSize / Format::kInputs][kPanelColumns];
  int64_t steps;
};

// Transposes the first `count` words of a panel's worth of keys, from key `first` on.
inline void TransposeKeys(const KeyTile& tile, int first, int64_t count,
                          uint32_t (*words)[kPanelColumns]) {
  for (int column = 0; column < kPanelColumns; column += kLanes) {
    for (int64_t word = 0; word < count; word += kLanes) {
      F32 square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = LoadBits<F32>(&tile.values[first + column + i][4 * word]);
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) Store(square[i], words[word + i], EXPERTD_F32, column);
    }
  }
}

template <typename Format, ExpertdDType kFormat>
void PackKeys(const KeyTile& tile, int first, KeyPanel<Format>& panel) {
  // Transposing the bytes four at a time leaves a quarter of the shuffles.
  alignas(F32) uint32_t words[kMaxHeadSize / 4][kPanelColumns];
  TransposeKeys(tile, first, tile.depth / 4, words);
  constexpr int kWordSteps = 4 / Format::kInputs;
  for (int64_t step = 0; step < panel.steps; ++step) {
    const int shift = step % kWordSteps * Format::kInputs * 8;
#pragma GCC unroll 1
    for (int column = 0; column < kPanelColumns; ++column) {
      panel.values[step][column] =
          DecodeStep<Format, kFormat>(words[step / kWordSteps][column] >> shift);
    }
  }
}

// Adds weight * max(0, dot) of kHeads heads from `head` on.
template <typename Format, int kHeads>
void AddHeads(const KeyPanel<Format>& panel, const TileQuery& query, int64_t head,
              PanelRow& totals) {
  const uint32_t* const operands = query.steps + head * panel.steps;
  PanelRow dots[kHeads] = {};
  for (int64_t step = 0; step < panel.steps; ++step) {
    PanelRow keys;
    for (int v = 0; v < kPanelVectors; ++v)
      keys[v] = LoadBits<F32>(&panel.values[step][v * kLanes]);
#pragma GCC unroll 6
    for (int h = 0; h < kHeads; ++h) {
      const F32 operand = F32(operands[h * panel.steps + step] + U32{});
      for (int v = 0; v < kPanelVectors; ++v) {
        dots[h][v] = Format::Accumulate(keys[v], operand, dots[h][v]);
      }
    }
  }
#pragma GCC unroll 6
  for (int h = 0; h < kHeads; ++h) {
    for (int v = 0; v < kPanelVectors; ++v) {
      totals[v] = Fma(Max(dots[h][v], F32{}), Splat(query.weights[head + h]), totals[v]);
    }
  }
}

template <typename Format>
void SumHeads(const KeyPanel<Format>& panel, const TileQuery& query, PanelRow& totals) {
  const int64_t heads = query.weights.size();
  int64_t head = 0;
  // The last 8 go as 4 and 4, since fewer than 4 would wait on their own sums.
  for (; heads - head >= kTileRows && heads - head != 8; head += kTileRows) {
    AddHeads<Format, kTileRows>(panel, query, head, totals);
  }
  for (; heads - head >= 4; head += 4) AddHeads<Format, 4>(panel, query, head, totals);
  for (; head < heads; ++head) AddHeads<Format, 1>(panel, query, head, totals);
}

template <typename Format>
void ScoreTile(const KeyTile& tile, std::span<const TileQuery> queries) {
  static_assert(kTileKeys % kPanelColumns == 0);
  KeyPanel<Format> panel;
  panel.steps = tile.depth / Format::kInputs;
  for (int first = 0; first < tile.keys.size(); first += kPanelColumns) {
    if (tile.format == EXPERTD_F8_E4M3FN) {
      PackKeys<Format, EXPERTD_F8_E4M3FN>(tile, first, panel);
    } else if (tile.format == EXPERTD_F8_E4M3FNUZ) {
      PackKeys<Format, EXPERTD_F8_E4M3FNUZ>(tile, first, panel);
    } else {
      TransposeKeys(tile, first, panel.steps, panel.values);
    }
    const int64_t key = tile.keys.begin + first;
    for (const TileQuery& query : queries) {
      const Range wanted = Overlap(query.keys, {key, key + kPanelColumns});
      if (wanted.size() <= 0) continue;
      PanelRow totals = {};
      SumHeads(panel, query, totals);
      float scores[kPanelColumns];
      for (int v = 0; v < kPanelVectors; ++v) {
        Store(totals[v] * LoadBits<F32>(&tile.scales[first + v * kLanes]), scores, EXPERTD_F32,
              v * kLanes);
      }
      std::copy_n(scores + (wanted.begin - key), wanted.size(),
                  query.out + (wanted.begin - query.keys.begin));
    }
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_INDEXER_SCORE_H_
