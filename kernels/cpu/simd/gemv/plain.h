// GEMV on bf16 and f16 images, in f32.
//
// A vector's lanes are columns of one row of weights, which one shuffle unswizzles. A tile is four
// rows of weights by a few rows of activations, and goes through all the given steps before its
// lanes are added up. So each step is read as a sequential stream of its own. One stream, a step at
// a time, is no faster for one row, and a third slower for eight.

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

// Lane i of the result is the sum of the lanes of v[i], for i < 4.
[[gnu::always_inline]] inline F32 SumLanesOfFour(F32 (&v)[4]) {
  SwapRuns<1>(v[0], v[1], Lanes());
  SwapRuns<1>(v[2], v[3], Lanes());
  F32 sums = v[0] + v[1], other = v[2] + v[3];
  SwapRuns<2>(sums, other, Lanes());
  sums += other;
  if constexpr (kLanes > 4) SwapRuns<4>(sums, other = sums, Lanes()), sums += other;
  if constexpr (kLanes > 8) SwapRuns<8>(sums, other = sums, Lanes()), sums += other;
  return sums;
}

template <typename Words>
void MultiplyPlainSteps(const GemvProduct& product, Range steps, ImageSums* sums) {
  constexpr int kBytes = StepBytes(StepLayout::kSwizzled), kTileBytes = 4 * kRowBytes;
  constexpr int kAhead = 2048;  // In each stream.
  const char* const first_step =
      product.matrix.Panel(product.image, product.panel) + steps.begin * kBytes;
  const char* const end = first_step + steps.size() * kBytes;
  for (int row = 0; row < kPanelRows; row += 4) {
    const int offset = row * kRowBytes, swizzle = row % 8 * 16;
    // Each stream goes on in the steps that the caller takes next.
    const char* const ahead = offset + kAhead < kBytes     ? first_step + offset + kAhead
                              : end < product.prefetch_end ? end + offset + kAhead - kBytes
                                                           : first_step + offset;
    // The inverse of QuadRow. The tile's other rows are in the next quads.
    const int place = 4 * (row % 64 / 16 * 8 + row % 8) + row / 8 % 2 + row / 64 * 2;
    ForEachTile<kPanelVectors>(product.rows.size(), [&]<int kRows>(int first) {
      F32 tile[kRows][4] = {};
      for (int64_t step = 0; step < steps.size(); ++step) {
        if (first == 0) PrefetchBytes<kTileBytes>(ahead + step * kBytes);
        const char* const weights = first_step + step * kBytes + offset;
#pragma GCC unroll 8
        for (int v = 0; v < kStepColumns / (2 * kLanes); ++v) {
          const int64_t input = (steps.begin + step) * kStepColumns + 2 * kLanes * v;
          const auto add = [&]<int kRow>() __attribute__((always_inline)) {
            const U32 words = Unswizzled<kRow>(weights, v, swizzle, Lanes());
#pragma GCC unroll 4
            for (int r = 0; r < kRows; ++r) {
              const float* const x = product.rows[first + r] + input;
              tile[r][kRow] = Fma(Words::Second(words), LoadBits<F32>(x + kLanes),
                                  Fma(Words::First(words), LoadBits<F32>(x), tile[r][kRow]));
            }
          };
          add.template operator()<0>();
          add.template operator()<1>();
          add.template operator()<2>();
          add.template operator()<3>();
        }
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const F32 four = SumLanesOfFour(tile[r]);
        for (int i = 0; i < 4; ++i) sums[first + r][place + 4 * i] = four[i];
      }
    });
  }
}

template <typename Words>
constexpr GemvKernel kPlainGemv = {ReorderInputs<Words::ColumnOf>, MultiplyPlainSteps<Words>};

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_GEMV_PLAIN_H_
