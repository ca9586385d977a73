// The two e4m3 formats and the rule for their scales, bit for bit the same on the
// host and on any device. Nothing here branches, so loops over it vectorise.

#ifndef EXPERTD_KERNELS_ABI_BASE_FP8_H_
#define EXPERTD_KERNELS_ABI_BASE_FP8_H_

#include <cstdint>

#include "kernels/abi/base/support.h"
#include "kernels/abi/base/types.h"

// Code that is built once for each instruction set must leave no shared copy behind.
#define EXPERTD_INLINE EXPERTD_HOST_DEVICE inline __attribute__((always_inline))

namespace expertd {

inline constexpr float kKeyEpsilon = 1e-4f;
inline constexpr float kQueryEpsilon = 1e-10f;

EXPERTD_INLINE uint32_t FloatBits(float value) { return __builtin_bit_cast(uint32_t, value); }
EXPERTD_INLINE float FloatOfBits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// The larger of `amax` and the size of `value`, unless that is a NaN.
EXPERTD_INLINE float RaiseAmax(float amax, float value) {
  const float size = FloatOfBits(FloatBits(value) & 0x7fffffff);
  return size > amax ? size : amax;
}

// F, the size that a group's largest value is scaled to.
EXPERTD_INLINE float Fp8Limit(ExpertdDType format) {
  return format == EXPERTD_F8_E4M3FNUZ ? 224.0f : 448.0f;
}

// What f32's exponent bias exceeds the format's by.
EXPERTD_INLINE uint32_t Fp8Rebias(ExpertdDType format) {
  return format == EXPERTD_F8_E4M3FNUZ ? 127 - 8 : 127 - 7;
}

// Clamps to +-F and rounds to nearest even.
EXPERTD_INLINE uint8_t FloatToFp8(float value, ExpertdDType format) {
  const bool fnuz = format == EXPERTD_F8_E4M3FNUZ;
  const uint32_t rebias = Fp8Rebias(format);
  const uint32_t limit = FloatBits(Fp8Limit(format));
  const uint32_t size = FloatBits(value) & 0x7fffffff;
  const uint32_t bits = size < limit ? size : limit;
  const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (rebias << 3);
  // The last bit of `magic` is worth one subnormal step, so the sum does the rounding.
  const uint32_t magic = (rebias + 21) << 23;
  const uint32_t subnormal = FloatBits(FloatOfBits(bits) + FloatOfBits(magic)) - magic;
  const uint32_t code = bits < (rebias + 1) << 23 ? subnormal : normal;
  const uint32_t sign = fnuz && code == 0 ? 0 : FloatBits(value) >> 24 & 0x80;
  const uint32_t nan = fnuz ? 0x80 : 0x7f;
  return size > 0x7f800000 ? nan : code | sign;
}

// Of the low byte of `byte`, which spares a caller that holds four the masking.
EXPERTD_INLINE float Fp8ToFloat(uint32_t byte, ExpertdDType format) {
  const uint32_t rebias = Fp8Rebias(format);
  const uint32_t code = byte & 0x7f;
  const uint32_t bits = (code << 20) + (rebias << 23);
  // A subnormal is the value with exponent 1, less the leading one.
  const float subnormal = FloatOfBits(bits + (1 << 23)) - FloatOfBits((rebias + 1) << 23);
  const uint32_t size = code < 8 ? FloatBits(subnormal) : bits;
  const bool nan = format == EXPERTD_F8_E4M3FNUZ ? (byte & 0xff) == 0x80 : code == 0x7f;
  return FloatOfBits(nan ? 0x7fc00000 : size | (byte & 0x80) << 24);
}

// An e4m3fn from 0 to 448 in a form that is never subnormal, and so widens by a shift: five bits of
// exponent, biased by kE5m3Bias, and three of mantissa. Zero stays zero.
inline constexpr int kE5m3Bias = 21;
EXPERTD_INLINE uint8_t E4m3ToE5m3(uint8_t byte) {
  const uint32_t bits = FloatBits(Fp8ToFloat(byte, EXPERTD_F8_E4M3FN));
  return byte == 0 ? 0 : (bits >> 20) - ((127 - kE5m3Bias) << 3);
}

// How a group is quantised; see ExpertdPerTokenGroupQuantArgs.
struct Fp8Rule {
  ExpertdDType format;
  float epsilon;
  bool ue8m0;

  // Needs a correctly rounded division.
  EXPERTD_INLINE float Scale(float amax) const {
    const float plain = (amax > epsilon ? amax : epsilon) / Fp8Limit(format);
    const uint32_t floored = FloatBits(plain > 1e-10f ? plain : 1e-10f);
    return ue8m0 ? FloatOfBits((floored + 0x7fffff) & 0x7f800000) : plain;
  }
};

}  // namespace expertd

#endif  // EXPERTD_KERNELS_ABI_BASE_FP8_H_
