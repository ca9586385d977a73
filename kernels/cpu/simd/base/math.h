// Elementary functions of vectors, good to a few units in the last place. Every
// lane is computed alike, and a NaN stays one.

#ifndef EXPERTD_KERNELS_CPU_SIMD_BASE_MATH_H_
#define EXPERTD_KERNELS_CPU_SIMD_BASE_MATH_H_

#include "kernels/cpu/simd/base/vector.h"

namespace expertd::cpu {
namespace {

// Coefficients start at the highest power.
template <int kTerms>
F32 Polynomial(F32 x, const float (&coefficients)[kTerms]) {
  F32 sum = Splat(coefficients[0]);
  for (int i = 1; i < kTerms; ++i) sum = Fma(sum, x, Splat(coefficients[i]));
  return sum;
}

inline F32 PowerOfTwo(I32 exponent) { return F32(U32(exponent + 127) << 23); }

// 2^n * e^r, with |r| <= ln(2) / 2.
inline F32 Exp(F32 x) {
  constexpr float kRounder = 0x1.8p23f;    // Adding it leaves an integer in the low bits.
  constexpr float kLn2High = 0x1.62ep-1f;  // Short, so that n times it is exact.
  constexpr float kLn2Low = 0.6931471805599453 - kLn2High;
  x = Min(Splat(89), Max(Splat(-105), x));
  const F32 shifted = Fma(x, Splat(1.44269504f), Splat(kRounder));
  const F32 n = shifted - kRounder;
  const F32 r = Fma(n, Splat(-kLn2Low), Fma(n, Splat(-kLn2High), x));
  const F32 series =
      Polynomial(r, {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f});
  // Scale by 2^n in two halves, so that the result can overflow, and underflow gradually.
  const I32 exponent = I32(U32(shifted) - U32(Splat(kRounder)));
  const I32 half = exponent >> 1;
  return series * PowerOfTwo(half) * PowerOfTwo(exponent - half);
}

inline F32 Sigmoid(F32 x) { return 1 / (1 + Exp(-x)); }

// Near 0, where the exponential form cancels, it is Lambert's continued fraction.
inline F32 Tanh(F32 x) {
  const F32 square = x * x;
  const F32 shortfall = square * Polynomial(square, {27.f, 2772.f, 45045.f}) /
                        Polynomial(square, {28.f, 3150.f, 62370.f, 135135.f});
  const F32 far = 1 - 2 / (Exp(2 * Abs(x)) + 1);
  return square < 1 ? Fma(-x, shortfall, x) : x < 0 ? -far : far;
}

// max(x, 0) + ln(1 + t) with t = e^-|x|, and ln(1 + t) = 2 atanh(t / (2 + t)).
inline F32 Softplus(F32 x) {
  const F32 t = Exp(-Abs(x));
  const F32 s = t / (2 + t);
  const F32 series =
      Polynomial(s * s, {2.f / 15, 2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f});
  return Fma(s, series, Max(F32{}, x));
}

inline F32 Sqrt(F32 x) {
  F32 root = {};
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(x[lane]);
  return root;
}

// (1 + erf(x / sqrt(2))) / 2 to within 1e-7, by Abramowitz and Stegun's 7.1.26.
inline F32 NormalCdf(F32 x) {
  const F32 z = Abs(x) * 0.70710678f;
  const F32 t = 1 / Fma(z, Splat(0.3275911f), Splat(1));
  const F32 tail =
      0.5f * t * Exp(-z * z) *
      Polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
  return x < 0 ? tail : 1 - tail;
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_BASE_MATH_H_
