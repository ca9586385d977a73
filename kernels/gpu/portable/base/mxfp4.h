// MXFP4 for lanes that hold a run of 16 values each, as in fp8.h. Two neighbours share a scale.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_BASE_MXFP4_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_BASE_MXFP4_H_

#include <cstdint>

#include "kernels/abi/base/mxfp4.h"
#include "kernels/gpu/portable/base/fp8.h"

namespace expertd::portable {

struct Mxfp4Run {
  // The whole wave calls it.
  template <typename Wave>
  EXPERTD_DEVICE static Mxfp4Run Quantise(const Wave& wave, const FloatRun& floats) {
    float amax = 0;
#pragma unroll
    for (const float value : floats.values) amax = RaiseAmax(amax, value);
    Mxfp4Run run = {.scale = Mxfp4Scale(RaiseAmax(amax, wave.ShuffleXor(amax, 1)))};
    const float inverse = E8m0ToFloat(254 - run.scale);
#pragma unroll
    for (int i = 0; i < kKeyRun; ++i) {
      run.nibbles.values[i / 8] |= FloatToE2m1(floats.values[i] * inverse) << (i % 8 * 4);
    }
    return run;
  }

  EXPERTD_DEVICE static Mxfp4Run Load(const KeyCache& cache, const KeyPlace& key, int run) {
    return {LoadWords<2>(cache.Values(key) + run * kKeyRun / 2), cache.Scale(key, 0)[run / 2]};
  }

  EXPERTD_DEVICE float Value(int i) const {
    return E2m1ToFloat(nibbles.values[i / 8] >> (i % 8 * 4)) * E8m0ToFloat(scale);
  }

  // The values in bf16, which is exact.
  EXPERTD_DEVICE Words<kKeyRun / 2> ToBf16() const {
    Words<kKeyRun / 2> pairs;
#pragma unroll
    for (int i = 0; i < kKeyRun; i += 2) {
      pairs.values[i / 2] = FloatBits(Value(i)) >> 16 | (FloatBits(Value(i + 1)) & 0xffff0000);
    }
    return pairs;
  }

  Words<2> nibbles;
  uint32_t scale;  // e8m0
};

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_BASE_MXFP4_H_
