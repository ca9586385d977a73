// GEMV on bf16 and f16 images, in f32.
//
// A vector's lanes are columns of one row of weights, which one shuffle unswizzles. A tile is four
// rows of weights by a few rows of activations, for one step, so that the image is read as one
// sequential stream. That is faster than the several streams of a tile that goes through the steps.

#ifndef EXPERTD_KERNELS_CPU_SIMD_GEMV_PLAIN_H_
#define EXPERTD_KERNELS_CPU_SIMD_GEMV_PLAIN_H_

#include "kernels/cpu/simd/gemv/steps.h"

namespace expertd::cpu {
namespace {

// Widens a vector of weights into two, whose lanes have the columns that ColumnOf gives.
struct Bf16Words {
  static constexpr int ColumnOf(int i) {
    return i / (2 * kLanes) * 2 * kLanes + i % kLanes * 2 + i / kLanes % 2;
  }
  static F32 First(U32 v) { return F32(v << 16); }
  static F32 Second(U32 v) { return F32(v & 0xffff0000); }
};

struct F16Words {
  static constexpr int ColumnOf(int i) { return i; }
  static F32 First(U32 v) { return WidenHalf<0>(v, Lanes()); }
  static F32 Second(U32 v) { return WidenHalf<1>(v, Lanes()); }
};

// The `vector`-th of row kRow of four. `swizzle` is that of the first of the four, in bytes.
template <int kRow, int... kLane>
[[gnu::always_inline]] inline U32 Unswizzled(const char* rows, int vector, int swizzle,
                                             std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kBytes = sizeof(U32);
  const int offset = vector * kBytes ^ 16 * kRow / kBytes * kBytes ^ swizzle;
  const U32 v = LoadBits<U32>(rows + kRow * kRowBytes + offset);
  return __builtin_shufflevector(v, v, (kLane ^ 4 * kRow % kLanes)...);
}

// Lane i of each unit of the result is the sum of that unit of v[i].
[[gnu::always_inline]] inline F32 SumWithinUnits(F32 (&v)[4]) {
  SwapRuns<1>(v[0], v[1], Lanes());
  SwapRuns<1>(v[2], v[3], Lanes());
  F32 first = v[0] + v[1], second = v[2] + v[3];
  SwapRuns<2>(first, second, Lanes());
  return first + second;
}

// Each unit of the result is the sum of all units.
[[gnu::always_inline]] inline F32 SumUnits(F32 v) {
  F32 other;
  if constexpr (kLanes > 4) SwapRuns<4>(v, other = v, Lanes()), v += other;
  if constexpr (kLanes > 8) SwapRuns<8>(v, other = v, Lanes()), v += other;
  return v;
}

// Of one row of activations: a vector for each four rows of weights.
using TileSums = F32[kPanelRows / 4];

template <typename Words, int kRows>
[[gnu::always_inline]] inline void AddPlainStep(const GemvProduct& product, int64_t step, int first,
                                                TileSums* sums) {
  const char* weights =
      product.matrix.Panel(product.image, product.panel) + step * StepBytes(StepLayout::kSwizzled);
  const float* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = product.rows[first + r] + step * kStepColumns;
  for (int row = 0; row < kPanelRows; row += 4, weights += 4 * kRowBytes) {
    if (first == 0) PrefetchBytes<4 * kRowBytes>(Ahead(product, weights));
    F32 tile[kRows][4] = {};
#pragma GCC unroll 8
    for (int v = 0; v < kStepColumns / (2 * kLanes); ++v) {
      const auto add = [&]<int kRow>() __attribute__((always_inline)) {
        const U32 words = Unswizzled<kRow>(weights, v, row % 8 * 16, Lanes());
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          const float* const x = rows[r] + 2 * kLanes * v;
          tile[r][kRow] = Fma(Words::Second(words), LoadBits<F32>(x + kLanes),
                              Fma(Words::First(words), LoadBits<F32>(x), tile[r][kRow]));
        }
      };
      add.template operator()<0>();
      add.template operator()<1>();
      add.template operator()<2>();
      add.template operator()<3>();
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) sums[first + r][row / 4] += SumWithinUnits(tile[r]);
  }
}

template <typename Words>
void MultiplyPlainSteps(const GemvProduct& product, Range steps, ImageSums* sums) {
  const int count = product.rows.size();
  TileSums tiles[kMaxGemvRows];
  std::memset(tiles, 0, count * sizeof *tiles);
  for (int64_t step = steps.begin; step < steps.end; ++step) {
    ForEachTile<kPanelVectors>(count, [&]<int kRows>(int first) {
      AddPlainStep<Words, kRows>(product, step, first, tiles);
    });
  }
  // Four rows of weights are the same member of four quads.
  for (int r = 0; r < count; ++r) {
    for (int quad = 0; quad < kPanelRows / 4; quad += 4) {
      Unit members[4];
      for (int m = 0; m < 4; ++m) {
        const F32 four = SumUnits(tiles[r][QuadRow(quad, m) / 4]);
        members[m] = LoadBits<Unit>(&four);
      }
      for (int i = 0; i < 4; ++i) {
        const Unit places = {members[0][i], members[1][i], members[2][i], members[3][i]};
        std::memcpy(&sums[r][4 * (quad + i)], &places, sizeof places);
      }
    }
  }
}

template <typename Words>
constexpr GemvKernel kPlainGemv = {ReorderInputs<Words::ColumnOf>, MultiplyPlainSteps<Words>};

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_GEMV_PLAIN_H_
