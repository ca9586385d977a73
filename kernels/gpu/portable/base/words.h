// Moving 32-bit words from and to any address, in the widest pieces that it allows.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_BASE_WORDS_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_BASE_WORDS_H_

#include <cstdint>

#include "kernels/gpu/portable/base/pack.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

template <int kCount>
using Words = Pack<uint32_t, kCount>;

template <int kCount>
EXPERTD_DEVICE Words<kCount> LoadWords(const void* from) {
  const auto address = reinterpret_cast<uintptr_t>(from);
  if (address % alignof(Words<kCount>) == 0) return *static_cast<const Words<kCount>*>(from);
  Words<kCount> words;
  if (address % 4 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) words.values[i] = static_cast<const uint32_t*>(from)[i];
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint8_t* bytes = static_cast<const uint8_t*>(from) + 4 * i;
      words.values[i] = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | uint32_t{bytes[3]} << 24;
    }
  }
  return words;
}

template <int kCount>
EXPERTD_DEVICE void StoreWords(void* to, const Words<kCount>& words) {
  const auto address = reinterpret_cast<uintptr_t>(to);
  if (address % alignof(Words<kCount>) == 0) {
    *static_cast<Words<kCount>*>(to) = words;
  } else if (address % 4 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) static_cast<uint32_t*>(to)[i] = words.values[i];
  } else {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      static_cast<uint8_t*>(to)[i] = words.values[i / 4] >> (i % 4 * 8);
    }
  }
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_BASE_WORDS_H_
