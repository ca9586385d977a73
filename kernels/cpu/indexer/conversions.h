// Converting one key or query between formats.

#ifndef EXPERTD_KERNELS_CPU_INDEXER_CONVERSIONS_H_
#define EXPERTD_KERNELS_CPU_INDEXER_CONVERSIONS_H_

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/abi/base/half.h"
#include "kernels/abi/base/indexer_cache.h"
#include "kernels/abi/base/mxfp4.h"
#include "kernels/cpu/runtime/isa.h"

namespace expertd::cpu {

// From one of f32, f16 and bf16 to another, at any alignment. It may turn -0 into +0.
inline void Convert(const Isa& isa, const FloatGroup& from, ExpertdDType dtype, void* to) {
  if (from.dtype == dtype) {
    std::memcpy(to, from.data, from.count * ElementBytes(dtype));
    return;
  }
  RowSum row;
  row.Add(from.data, 1);
  isa.sum_rows(row, from.dtype, {to, dtype, from.count});
}

// A group of EXPERTD_KEY_GROUP values in MXFP4.
struct Mxfp4Group {
  static Mxfp4Group Quantise(const void* data, ExpertdDType dtype) {
    float floats[EXPERTD_KEY_GROUP];
    if (dtype == EXPERTD_F32) {
      std::memcpy(floats, data, sizeof floats);
    } else {  // Not by Convert, since the cache's bytes show the sign of a zero.
      std::transform(static_cast<const uint16_t*>(data),
                     static_cast<const uint16_t*>(data) + EXPERTD_KEY_GROUP, floats,
                     dtype == EXPERTD_BF16 ? Bf16ToFloat : F16ToFloat);
    }
    Mxfp4Group group;
    for (int first = 0; first < EXPERTD_KEY_GROUP; first += kMxfp4Group) {
      float amax = 0;
      for (int i = first; i < first + kMxfp4Group; ++i) amax = RaiseAmax(amax, floats[i]);
      const float scale = E8m0ToFloat(group.scales[first / kMxfp4Group] = Mxfp4Scale(amax));
      for (int i = first; i < first + kMxfp4Group; i += 2) {
        group.values[i / 2] = FloatToE2m1(floats[i] / scale) | FloatToE2m1(floats[i + 1] / scale)
                                                                   << 4;
      }
    }
    return group;
  }

  // To f32 or bf16, which is exact.
  void Widen(const Isa& isa, ExpertdDType dtype, void* to) const {
    float floats[EXPERTD_KEY_GROUP];
    for (int first = 0; first < EXPERTD_KEY_GROUP; first += kMxfp4Group) {
      const float scale = E8m0ToFloat(scales[first / kMxfp4Group]);
      for (int i = first; i < first + kMxfp4Group; i += 2) {
        floats[i] = E2m1ToFloat(values[i / 2]) * scale;
        floats[i + 1] = E2m1ToFloat(values[i / 2] >> 4) * scale;
      }
    }
    Convert(isa, {floats, EXPERTD_F32, EXPERTD_KEY_GROUP}, dtype, to);
  }

  uint8_t values[EXPERTD_KEY_GROUP / 2];
  uint8_t scales[EXPERTD_KEY_GROUP / kMxfp4Group];
};

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_INDEXER_CONVERSIONS_H_
