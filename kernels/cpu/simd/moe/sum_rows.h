// A weighted sum of rows, which with one row is also a conversion.

#ifndef EXPERTD_KERNELS_CPU_SIMD_MOE_SUM_ROWS_H_
#define EXPERTD_KERNELS_CPU_SIMD_MOE_SUM_ROWS_H_

#include "kernels/cpu/simd/base/vector.h"

namespace expertd::cpu {
namespace {

// Takes kVectors from `column` on. Only a single vector may be cut short.
template <ExpertdDType kDType, int kVectors>
void SumColumns(const RowSum& sum, const RowOutput& out, int64_t column) {
  const int64_t count = kVectors > 1 ? kLanes : out.width - column;
  F32 totals[kVectors] = {};
  for (int i = 0; i < sum.count; ++i) {
    for (int v = 0; v < kVectors; ++v) {
      totals[v] = Fma(LoadUpTo(count, sum.rows[i], kDType, column + v * kLanes),
                      Splat(sum.weights[i]), totals[v]);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    const int64_t at = column + v * kLanes;
    F32 total = totals[v] * out.scale;
    if (out.addend != nullptr) total += LoadUpTo(count, out.addend, EXPERTD_F32, at);
    StoreUpTo(count, total, out.data, out.dtype, at);
  }
}

template <ExpertdDType kDType>
void SumRowsOf(const RowSum& sum, RowOutput out) {
  constexpr int kVectors = 4;
  int64_t column = 0;
  for (; column + kVectors * kLanes <= out.width; column += kVectors * kLanes) {
    SumColumns<kDType, kVectors>(sum, out, column);
  }
  for (; column < out.width; column += kLanes) SumColumns<kDType, 1>(sum, out, column);
}

inline void SumRows(const RowSum& sum, ExpertdDType dtype, const RowOutput& out) {
  if (dtype == EXPERTD_F32) return SumRowsOf<EXPERTD_F32>(sum, out);
  if (dtype == EXPERTD_BF16) return SumRowsOf<EXPERTD_BF16>(sum, out);
  SumRowsOf<EXPERTD_F16>(sum, out);
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_MOE_SUM_ROWS_H_
