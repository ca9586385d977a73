// Rows to and from FP8. The compiler vectorises the loops over kernels/abi/base/fp8.h.

#ifndef EXPERTD_KERNELS_CPU_SIMD_INDEXER_FP8_H_
#define EXPERTD_KERNELS_CPU_SIMD_INDEXER_FP8_H_

#include "kernels/cpu/simd/base/vector.h"

namespace expertd::cpu {
namespace {

template <ExpertdDType kFormat>
void EncodeQuotients(const float* values, int64_t count, float scale, uint8_t* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = FloatToFp8(values[i] / scale, kFormat);
}

inline float Quantise(const FloatGroup& group, const Fp8Rule& rule, uint8_t* out) {
  alignas(F32) float values[kMaxQuantGroup];
  F32 largest = {};
  for (int64_t i = 0; i < group.count; i += kLanes) {
    const F32 v = LoadUpTo(group.count - i, group.data, group.dtype, i);
    largest = Max(Abs(v), largest);
    Store(v, values, EXPERTD_F32, i);
  }
  float amax = 0;
  for (int lane = 0; lane < kLanes; ++lane) amax = RaiseAmax(amax, largest[lane]);
  const float scale = rule.Scale(amax);
  if (rule.format == EXPERTD_F8_E4M3FN) {
    EncodeQuotients<EXPERTD_F8_E4M3FN>(values, group.count, scale, out);
  } else {
    EncodeQuotients<EXPERTD_F8_E4M3FNUZ>(values, group.count, scale, out);
  }
  return scale;
}

// The operands of a panel format (see panels.h) that fill 32 bits, from the low
// bytes of `bytes`. Every FP8 value is exact in bf16.
template <typename Format, ExpertdDType kFormat>
[[gnu::always_inline]] inline uint32_t DecodeStep(uint32_t bytes) {
  const uint32_t first = FloatBits(Fp8ToFloat(bytes, kFormat));
  if constexpr (Format::kInputs == 1) return first;
  return first >> 16 | FloatBits(Fp8ToFloat(bytes >> 8, kFormat));
}

template <typename Format, ExpertdDType kFormat>
void DecodeAs(const uint8_t* __restrict bytes, int64_t count, uint32_t* __restrict steps) {
  using Step = std::conditional_t<Format::kInputs == 1, uint8_t, uint16_t>;
  for (int64_t i = 0; i < count / Format::kInputs; ++i) {
    steps[i] = DecodeStep<Format, kFormat>(LoadBits<Step>(bytes + i * sizeof(Step)));
  }
}

template <typename Format>
void Decode(std::span<const uint8_t> bytes, ExpertdDType format, uint32_t* steps) {
  if (format == EXPERTD_F8_E4M3FN) {
    DecodeAs<Format, EXPERTD_F8_E4M3FN>(bytes.data(), bytes.size(), steps);
  } else {
    DecodeAs<Format, EXPERTD_F8_E4M3FNUZ>(bytes.data(), bytes.size(), steps);
  }
}

}  // namespace
}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_SIMD_INDEXER_FP8_H_
