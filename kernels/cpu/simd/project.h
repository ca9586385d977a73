// Project, as dot products along H, since its weights come unpacked.
//
// A register tile is up to 4 tokens by 3 rows of weights. Each sum has one vector
// to itself and is reduced the same way in any tile, so its bits depend on nothing
// but its own two rows.

#ifndef EXPERTD_KERNELS_CPU_SIMD_PROJECT_H_
#define EXPERTD_KERNELS_CPU_SIMD_PROJECT_H_

#include "kernels/cpu/simd/base/vector.h"
#include "kernels/cpu/simd/moe/sum_rows.h"

namespace expertd::cpu {
namespace {

inline constexpr int kDotTokens = 4;
inline constexpr int kDotColumns = 3;

struct DotTile {
  const float* x;  // Rows of PaddedWidth(hidden), zero up to a whole vector.
  int64_t hidden;
  const void* weights[kDotColumns];
  float dots[kDotTokens][kDotColumns];  // out
};

template <ExpertdDType kDType, int kTokens>
[[gnu::always_inline]] inline void DotStep(const DotTile& tile, int64_t i, int64_t count,
                                           F32 (&sums)[kTokens][kDotColumns]) {
  F32 weights[kDotColumns];
#pragma GCC unroll 3
  for (int c = 0; c < kDotColumns; ++c) weights[c] = LoadUpTo(count, tile.weights[c], kDType, i);
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) {
    const F32 x = Load(tile.x + t * PaddedWidth(tile.hidden), EXPERTD_F32, i);
    for (int c = 0; c < kDotColumns; ++c) sums[t][c] = Fma(x, weights[c], sums[t][c]);
  }
}

template <ExpertdDType kDType, int kTokens>
void Dot(DotTile& tile) {
  F32 sums[kTokens][kDotColumns] = {};
  // The odd end goes first, so that no sum is live across its calls.
  const int64_t whole = tile.hidden / kLanes * kLanes;
  if (whole < tile.hidden) DotStep<kDType>(tile, whole, tile.hidden - whole, sums);
  for (int64_t i = 0; i < whole; i += kLanes) DotStep<kDType>(tile, i, kLanes, sums);
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 3
    for (int c = 0; c < kDotColumns; ++c) tile.dots[t][c] = SumLanes(sums[t][c]);
  }
}

template <ExpertdDType kDType>
constexpr void (*kDots[kDotTokens])(DotTile&) = {Dot<kDType, 1>, Dot<kDType, 2>, Dot<kDType, 3>,
                                                 Dot<kDType, 4>};

// Widens a token into `row`, and returns what its products are to be divided by.
inline float PrepareToken(const ExpertdProjectArgs& args, int64_t token, float* row) {
  const int64_t hidden = args.x.shape[1];
  RowSum x;
  x.Add(Row(args.x, token), 1);
  SumRows(x, args.x.dtype, {row, EXPERTD_F32, hidden});
  Store(F32{}, row, EXPERTD_F32, hidden);
  if (!(args.rms_epsilon > 0)) return 1;
  F32 squares = {};
  for (int64_t i = 0; i < hidden; i += kLanes) {
    const F32 v = Load(row, EXPERTD_F32, i);
    squares = Fma(v, v, squares);
  }
  return std::sqrt(SumLanes(squares) / hidden + args.rms_epsilon);
}

inline void FinishToken(const ExpertdProjectArgs& args, int64_t token, Range columns,
                        const float* dots, float divisor) {
  for (int64_t column = columns.begin; column < columns.end; column += kLanes) {
    const int64_t count = columns.end - column;
    F32 v = LoadUpTo(count, dots, EXPERTD_F32, column - columns.begin) / divisor;
    if (Present(args.bias)) v += LoadUpTo(count, args.bias.data, EXPERTD_F32, column);
    if (Present(args.addend)) v += LoadUpTo(count, Row(args.addend, token), EXPERTD_F32, column);
    StoreUpTo(count, v, Row(args.out, token), args.out.dtype, column);
  }
}

inline void Project(const ExpertdProjectArgs& args, Range tokens, Range columns, float* workspace) {
  const int64_t hidden = args.x.shape[1];
  const int64_t pitch = PaddedWidth(hidden);
  float divisors[kMaxProjectTokens];
  for (int64_t t = 0; t < tokens.size(); ++t) {
    divisors[t] = PrepareToken(args, tokens.begin + t, workspace + t * pitch);
  }
  const auto* const dot = args.weight.dtype == EXPERTD_F32    ? kDots<EXPERTD_F32>
                          : args.weight.dtype == EXPERTD_BF16 ? kDots<EXPERTD_BF16>
                                                              : kDots<EXPERTD_F16>;
  static_assert(kMaxProjectColumns % kDotColumns == 0);
  float dots[kMaxProjectTokens][kMaxProjectColumns];
  DotTile tile = {.hidden = hidden};
  for (int64_t column = 0; column < columns.size(); column += kDotColumns) {
    for (int c = 0; c < kDotColumns; ++c) {
      tile.weights[c] = Row(args.weight, std::min(columns.begin + column + c, columns.end - 1));
    }
    for (int64_t t = 0; t < tokens.size(); t += kDotTokens) {
      const int count = std::min<int64_t>(kDotTokens, tokens.size() - t);
      tile.x = workspace + t * pitch;
      dot[count - 1](tile);
      for (int i = 0; i < count; ++i) {
        std::memcpy(&dots[t + i][column], tile.dots[i], sizeof tile.dots[i]);
      }
    }
  }
  for (int64_t t = 0; t < tokens.size(); ++t) {
    FinishToken(args, tokens.begin + t, columns, dots[t], divisors[t]);
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_PROJECT_H_
