// Activations as integers, for processors whose byte products are much faster than their float
// ones.
//
// A *chunk* of a row's inputs shares a power of two, under which each input is a 14-bit integer.
// That is split into two signed bytes, its *terms*. An input is then off by at most 2^-13 of its
// chunk's largest, and a bf16 of at least a 32nd of that is exact.
//
// Trained models have a few inputs that are thousands of times the rest, and may carry no weight.
// Their neighbours would lose nearly all their bits, so such a chunk gets a third term, and 21
// bits.

#ifndef EXPERTD_KERNELS_CPU_SIMD_MOE_ROW_TERMS_H_
#define EXPERTD_KERNELS_CPU_SIMD_MOE_ROW_TERMS_H_

#include "kernels/cpu/simd/base/vector.h"

namespace expertd::cpu {
namespace {

// Input i is ((high[i] << kTermBits) + low[i]) * coarse.scale + extra[i] * fine.scale. Terms are
// from -64 to 64, so that 16-bit sums of their products with 4-bit weights last for a chunk.
template <int kGroups>
struct TermScale {
  float scale;  // NaN if an input is not finite.
  // What takes the weights' zero point out of a scaled sum, for each group that has its own scale.
  float corrections[kGroups];
};

template <int kInputs, int kGroups = 1>
struct ChunkTerms {
  static constexpr int kGroupCount = kGroups;

  bool has_extra() const { return FloatBits(fine.scale) != 0; }

  int8_t high[kInputs];
  int8_t low[kInputs];
  TermScale<kGroups> coarse, fine;
  int8_t extra[kInputs];
};

inline constexpr float kLeastPower = 0x1p-100f;

// The size of the chunk's largest input, rounded down to a power of two.
template <int kInputs>
float ChunkPower(const float* inputs) {
  F32 powers = Splat(kLeastPower);
  for (int i = 0; i < kInputs; i += kLanes) {
    powers = Max(powers, F32(LoadBits<U32>(inputs + i) & 0x7f800000));
  }
  return MaxLanes(powers);
}

// The power from which a chunk holds an outlier: 32 times the median of the chunks that are not
// zero.
template <int kInputs>
float OutlierPower(const float* row, int64_t depth) {
  uint16_t by_exponent[256] = {};
  int chunks = 0;
  for (int64_t i = 0; i < depth; i += kInputs) {
    const float power = ChunkPower<kInputs>(row + i);
    if (power > kLeastPower) ++by_exponent[FloatBits(power) >> 23], ++chunks;
  }
  if (chunks == 0) return INFINITY;
  uint32_t exponent = 255;
  for (int above = by_exponent[exponent]; 2 * above <= chunks;) above += by_exponent[--exponent];
  return 32 * FloatOfBits(exponent << 23);
}

// Stores each lane's lowest byte. A whole vector is shuffled, since GCC narrows one a lane at a
// time.
template <int... kLane>
void StoreLowBytes(U32 v, int8_t* to, std::integer_sequence<int, kLane...> /*lanes*/) {
  using Bytes = int8_t __attribute__((vector_size(sizeof v)));
  const Bytes low = __builtin_shufflevector(Bytes(v), Bytes(v), 4 * kLane..., 4 * kLane...,
                                            4 * kLane..., 4 * kLane...);
  std::memcpy(to, &low, kLanes);
}

// To the nearest integer, of at most 22 bits. The sum leaves that in the low bits of a float.
inline U32 RoundSmall(F32 v) { return U32(v + 0x1.8p23f) - FloatBits(0x1.8p23f); }
inline F32 IntToF32(U32 v) { return __builtin_convertvector(I32(v), F32); }

// Rewrites a row of floats as its chunks' terms, in place. They are for weights whose
// code c stands for (c - zero) * unit.
template <int kInputs, int kGroups = 1>
void SplitIntoTerms(float* row, int64_t depth, float zero, float unit) {
  static_assert(sizeof(ChunkTerms<kInputs, kGroups>) <= kInputs * sizeof(float));
  const float outlier = OutlierPower<kInputs>(row, depth);
  for (int64_t chunk = 0; chunk < depth / kInputs; ++chunk) {
    const float* const inputs = row + chunk * kInputs;
    const float power = ChunkPower<kInputs>(inputs);
    const float step = power / (1 << (2 * kTermBits - 2)), inverse = 1 / step;
    const bool extra = power >= outlier;
    ChunkTerms<kInputs, kGroups> terms = {};
    F32 totals[kGroups] = {}, extra_totals[kGroups] = {};
    for (int i = 0; i < kInputs; i += kLanes) {
      const F32 steps = LoadBits<F32>(inputs + i) * inverse;
      const U32 whole = RoundSmall(steps);
      const U32 high = U32(I32(whole + (1 << (kTermBits - 1))) >> kTermBits);
      StoreLowBytes(high, terms.high + i, Lanes());
      StoreLowBytes(whole - (high << kTermBits), terms.low + i, Lanes());
      totals[i * kGroups / kInputs] += IntToF32(whole);
      if (!extra) continue;
      const U32 rest = RoundSmall((steps - IntToF32(whole)) * Splat(1 << kTermBits));
      StoreLowBytes(rest, terms.extra + i, Lanes());
      extra_totals[i * kGroups / kInputs] += IntToF32(rest);
    }
    const float scale = std::isinf(power) ? NAN : step * unit, fine = scale / (1 << kTermBits);
    terms.coarse.scale = scale;
    if (extra) terms.fine.scale = fine;
    for (int g = 0; g < kGroups; ++g) {
      terms.coarse.corrections[g] = -zero * SumLanes(totals[g]) * scale;
      if (extra) terms.fine.corrections[g] = -zero * SumLanes(extra_totals[g]) * fine;
    }
    std::memcpy(reinterpret_cast<char*>(row) + chunk * sizeof terms, &terms, sizeof terms);
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_MOE_ROW_TERMS_H_
