// bf16 and f16 as bit patterns, for host code. Conversions round to nearest even.

#ifndef EXPERTD_KERNELS_ABI_BASE_HALF_H_
#define EXPERTD_KERNELS_ABI_BASE_HALF_H_

#include <bit>
#include <cmath>
#include <cstdint>

namespace expertd {

inline float Bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#if defined(__aarch64__)
using NativeF16 = __fp16;  // On Arm, g++ has _Float16 only from release 13 on.
#else
using NativeF16 = _Float16;
#endif

inline float F16ToFloat(uint16_t bits) { return std::bit_cast<NativeF16>(bits); }

inline uint16_t FloatToF16(float value) {
  return std::bit_cast<uint16_t>(static_cast<NativeF16>(value));
}

}  // namespace expertd

#endif  // EXPERTD_KERNELS_ABI_BASE_HALF_H_
