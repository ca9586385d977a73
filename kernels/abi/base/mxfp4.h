// MXFP4 as the indexer's cache holds it: e2m1 values, of which each 32 share a scale that is a
// power of two. The results are bit for bit the same on the host and on any device.

#ifndef EXPERTD_KERNELS_ABI_BASE_MXFP4_H_
#define EXPERTD_KERNELS_ABI_BASE_MXFP4_H_

#include <cstdint>

#include "kernels/abi/base/fp8.h"

namespace expertd {

// Values that share a scale.
inline constexpr int kMxfp4Group = 32;

// The e8m0 byte of max(amax / 6, 2^-126), rounded up to a power of two of at most 2^127.
EXPERTD_INLINE uint8_t Mxfp4Scale(float amax) {
  const float least = 0x6p-126f;
  const uint32_t exponent = (FloatBits((amax > least ? amax : least) / 6) + 0x7fffff) >> 23;
  return exponent < 254 ? exponent : 254;
}

// 2^(byte - 127), or NaN for 255.
EXPERTD_INLINE float E8m0ToFloat(uint32_t byte) {
  return FloatOfBits(byte << 23 | (byte == 0 || byte == 255 ? 1 << 22 : 0));
}

// Clamps to +-6 and rounds to nearest even. The format has no NaN, which becomes 6.
EXPERTD_INLINE uint32_t FloatToE2m1(float value) {
  const float size = FloatOfBits(FloatBits(value) & 0x7fffffff);
  const uint32_t code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                        (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return FloatBits(size) > 0x7f800000 ? 7 : code | (FloatBits(value) >> 28 & 8);
}

// Of the low four bits of `nibble`.
EXPERTD_INLINE float E2m1ToFloat(uint32_t nibble) {
  const uint32_t code = nibble & 7, half = 126 << 23;
  return FloatOfBits((code < 2 ? code * half : half + (code << 22)) | (nibble & 8) << 28);
}

}  // namespace expertd

#endif  // EXPERTD_KERNELS_ABI_BASE_MXFP4_H_
