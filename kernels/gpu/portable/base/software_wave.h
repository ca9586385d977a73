// The functions of a Wave (wave.h) that not every GPU has an instruction for.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_BASE_SOFTWARE_WAVE_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_BASE_SOFTWARE_WAVE_H_

#include <cstdint>

#include "kernels/abi/base/fp8.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

struct SoftwareWave {
  EXPERTD_DEVICE static uint16_t FloatToBf16(float value) {
    const uint32_t bits = FloatBits(value);
    return __builtin_isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  EXPERTD_DEVICE static float Saturate(float value) {
    return value > 0 ? (value < 1 ? value : 1) : 0;
  }
  EXPERTD_DEVICE static float MinOrNan(float a, float b) {
    return a < b || __builtin_isnan(a) ? a : b;
  }
  EXPERTD_DEVICE static float Negate(float value) {
    return __builtin_isnan(value) ? FloatOfBits(INT32_MAX) : 0.0f - value;
  }
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_BASE_SOFTWARE_WAVE_H_
