// Reading and writing a tensor's floats as f32.

#ifndef EXPERTD_KERNELS_GPU_PORTABLE_BASE_ELEMENT_H_
#define EXPERTD_KERNELS_GPU_PORTABLE_BASE_ELEMENT_H_

#include <cstdint>
#include <cstring>

#include "kernels/abi/base/types.h"
#include "kernels/gpu/portable/base/wave.h"

namespace expertd::portable {

template <typename To, typename From>
EXPERTD_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// `dtype` is bf16 or f16.
template <typename Wave>
EXPERTD_DEVICE float Widen(uint16_t bits, ExpertdDType dtype) {
  return dtype == EXPERTD_BF16 ? BitCast<float>(uint32_t{bits} << 16) : Wave::F16ToFloat(bits);
}

template <typename Wave>
EXPERTD_DEVICE uint16_t Narrow(float value, ExpertdDType dtype) {
  return dtype == EXPERTD_BF16 ? Wave::FloatToBf16(value) : Wave::FloatToF16(value);
}

// `dtype` is f32, bf16 or f16.
template <typename Wave>
EXPERTD_DEVICE float LoadFloat(const void* data, ExpertdDType dtype, int64_t i) {
  if (dtype == EXPERTD_F32) return static_cast<const float*>(data)[i];
  return Widen<Wave>(static_cast<const uint16_t*>(data)[i], dtype);
}

template <typename Wave>
EXPERTD_DEVICE void StoreFloat(void* data, ExpertdDType dtype, int64_t i, float value) {
  if (dtype == EXPERTD_F32) {
    static_cast<float*>(data)[i] = value;
  } else {
    static_cast<uint16_t*>(data)[i] = Narrow<Wave>(value, dtype);
  }
}

// `count` rows from `first` on. A tensor that is absent stays so.
inline ExpertdTensor RowsOf(ExpertdTensor tensor, int64_t first, int64_t count) {
  tensor.data =
      static_cast<char*>(tensor.data) + first * tensor.strides[0] * ElementBytes(tensor.dtype);
  tensor.shape[0] = count;
  return tensor;
}

// Whether every row starts on a multiple of `bytes`, so that it can be moved in
// vectors of that size.
inline bool RowsAligned(const ExpertdTensor& tensor, int bytes) {
  auto bits = reinterpret_cast<uintptr_t>(tensor.data);
  for (int axis = 0; axis < tensor.rank - 1; ++axis) {
    bits |= tensor.strides[axis] * ElementBytes(tensor.dtype);
  }
  return bits % bytes == 0;
}

}  // namespace expertd::portable

#endif  // EXPERTD_KERNELS_GPU_PORTABLE_BASE_ELEMENT_H_
