// Moving vectors to and from memory, and between lanes.

#ifndef EXPERTD_KERNELS_CPU_SIMD_BASE_VECTOR_H_
#define EXPERTD_KERNELS_CPU_SIMD_BASE_VECTOR_H_

#include "kernels/cpu/simd/base/baseline.h"

namespace expertd::cpu {
namespace {

// Subtracting 0 changes no value, not even -0.
inline F32 Splat(float value) { return value - F32{}; }
inline I32 SplatInt(int32_t value) { return value - I32{}; }

// Both give `b` if either is NaN.
inline F32 Min(F32 a, F32 b) { return a < b ? a : b; }
inline F32 Max(F32 a, F32 b) { return a > b ? a : b; }

inline I32 Min(I32 a, I32 b) { return a < b ? a : b; }
inline I32 Max(I32 a, I32 b) { return a > b ? a : b; }

inline F32 Abs(F32 v) { return F32(U32(v) & 0x7fffffff); }
inline I32 IsNan(F32 v) { return I32(Abs(v)) > 0x7f800000; }

template <typename Vector>
Vector LoadBits(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline U16 F32ToBf16(F32 v) {
  const U32 bits = U32(v);
  const U32 rounded = IsNan(v) ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector(rounded >> 16, U16);
}

// Elements [i, i + kLanes) of an f32, f16 or bf16 row.
[[gnu::always_inline]] inline F32 Load(const void* row, ExpertdDType dtype, int64_t i) {
  if (dtype == EXPERTD_F32) return LoadBits<F32>(static_cast<const float*>(row) + i);
  const U16 bits = LoadBits<U16>(static_cast<const uint16_t*>(row) + i);
  return dtype == EXPERTD_BF16 ? F32(ZeroExtend(bits) << 16) : F16ToF32(bits);
}

[[gnu::always_inline]] inline void Store(F32 v, void* row, ExpertdDType dtype, int64_t i) {
  if (dtype == EXPERTD_F32) {
    std::memcpy(static_cast<float*>(row) + i, &v, sizeof v);
  } else {
    const U16 bits = dtype == EXPERTD_BF16 ? F32ToBf16(v) : F32ToF16(v);
    std::memcpy(static_cast<uint16_t*>(row) + i, &bits, sizeof bits);
  }
}

// As Load and Store, but for `count` elements if that is less than a vector. The
// other lanes read as 0.
[[gnu::always_inline]] inline F32 LoadUpTo(int64_t count, const void* row, ExpertdDType dtype,
                                           int64_t i) {
  if (count >= kLanes) [[likely]]
    return Load(row, dtype, i);
  const int bytes = ElementBytes(dtype);
  char padded[sizeof(F32)] = {};
  std::memcpy(padded, static_cast<const char*>(row) + i * bytes, count * bytes);
  return Load(padded, dtype, 0);
}

[[gnu::always_inline]] inline void StoreUpTo(int64_t count, F32 v, void* row, ExpertdDType dtype,
                                             int64_t i) {
  if (count >= kLanes) [[likely]]
    return Store(v, row, dtype, i);
  const int bytes = ElementBytes(dtype);
  char padded[sizeof(F32)];
  Store(v, padded, dtype, 0);
  std::memcpy(static_cast<char*>(row) + i * bytes, padded, count * bytes);
}

using Lanes = std::make_integer_sequence<int, kLanes>;

// Exchanges the odd runs of kRun lanes in `a` with the even runs in `b`.
template <int kRun, int... kLane>
void SwapRuns(F32& a, F32& b, std::integer_sequence<int, kLane...> /*lanes*/) {
  const F32 even = __builtin_shufflevector(a, b, (kLane & kRun ? kLanes + kLane - kRun : kLane)...);
  b = __builtin_shufflevector(a, b, (kLane & kRun ? kLanes + kLane : kLane + kRun)...);
  a = even;
}

template <int kRun = kLanes / 2>
[[gnu::always_inline]] inline void Transpose(F32 (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kRun) == 0) SwapRuns<kRun>(rows[i], rows[i | kRun], Lanes());
  }
  if constexpr (kRun > 1) Transpose<kRun / 2>(rows);
}

using Unit = uint32_t __attribute__((vector_size(16)));

template <typename Half, int... kLane>
[[gnu::always_inline]] inline auto Join(Half low, Half high, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(low, high, kLane...);
}

// A vector of the units at at(first), at(first + 1) and so on.
template <int kUnits = kLanes / 4, typename At>
[[gnu::always_inline]] inline auto GatherUnits(const At& at, int first = 0) {
  if constexpr (kUnits == 1) {
    return LoadBits<Unit>(at(first));
  } else {
    return Join(GatherUnits<kUnits / 2>(at, first), GatherUnits<kUnits / 2>(at, first + kUnits / 2),
                std::make_integer_sequence<int, 4 * kUnits>());
  }
}

// Transposes the 4 x 4 lanes that each unit has in the four vectors.
[[gnu::always_inline]] inline void TransposeUnits(F32 (&v)[4]) {
  SwapRuns<2>(v[0], v[2], Lanes());
  SwapRuns<2>(v[1], v[3], Lanes());
  SwapRuns<1>(v[0], v[1], Lanes());
  SwapRuns<1>(v[2], v[3], Lanes());
}

template <int kRun = kLanes / 2>
float SumLanes(F32 v) {
  F32 other = v;
  SwapRuns<kRun>(v, other, Lanes());
  if constexpr (kRun > 1) return SumLanes<kRun / 2>(v + other);
  return v[0] + other[0];
}

// None is NaN.
template <int kRun = kLanes / 2>
float MaxLanes(F32 v) {
  F32 other = v;
  SwapRuns<kRun>(v, other, Lanes());
  if constexpr (kRun > 1) return MaxLanes<kRun / 2>(Max(v, other));
  return std::max(v[0], other[0]);
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_BASE_VECTOR_H_
