// Small C++ helpers over the C types, for both sides of the interface and for
// device code.

#ifndef EXPERTD_KERNELS_ABI_BASE_SUPPORT_H_
#define EXPERTD_KERNELS_ABI_BASE_SUPPORT_H_

#include <cstdint>
#include <cstdio>

#include "kernels/abi/base/types.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define EXPERTD_HOST_DEVICE __host__ __device__
#else
#define EXPERTD_HOST_DEVICE
#endif

namespace expertd {

EXPERTD_HOST_DEVICE constexpr int64_t CeilDiv(int64_t n, int64_t d) { return (n + d - 1) / d; }

EXPERTD_HOST_DEVICE constexpr int64_t RoundUp(int64_t n, int64_t d) { return CeilDiv(n, d) * d; }

EXPERTD_HOST_DEVICE constexpr bool Present(const ExpertdTensor& tensor) {
  return tensor.dtype != EXPERTD_ABSENT;
}

// 0 for a value that names no dtype.
EXPERTD_HOST_DEVICE constexpr int ElementBytes(ExpertdDType dtype) {
  switch (dtype) {
    case EXPERTD_U8:
    case EXPERTD_BOOL:
    case EXPERTD_F8_E4M3FN:
    case EXPERTD_F8_E4M3FNUZ:
      return 1;
    case EXPERTD_F16:
    case EXPERTD_BF16:
      return 2;
    case EXPERTD_F32:
    case EXPERTD_I32:
    case EXPERTD_U32:
      return 4;
    case EXPERTD_I64:
      return 8;
    default:
      return 0;
  }
}

// One load of an i32, u32 or i64 index, which a client may be rewriting. A u32 of
// all ones is -1.
EXPERTD_HOST_DEVICE inline int64_t LoadIndex(const void* data, ExpertdDType dtype, int64_t i) {
  if (dtype == EXPERTD_I64) return static_cast<const volatile int64_t*>(data)[i];
  const int32_t bits = static_cast<const volatile int32_t*>(data)[i];
  return dtype == EXPERTD_U32 && bits != -1 ? int64_t{static_cast<uint32_t>(bits)} : bits;
}

struct BadIndex {
  ExpertdIndexTensor tensor;
  int64_t position;  // Row-major.
  int64_t value;
};

// What a kernel offers to word `word` of a status record.
EXPERTD_HOST_DEVICE constexpr uint64_t StatusWord(const BadIndex& bad, int word) {
  return static_cast<uint64_t>(bad.tensor) << 56 | static_cast<uint64_t>(bad.position) << 16 |
         (static_cast<uint64_t>(bad.value) >> (16 * word) & 0xffff);
}

// Leaves a printf-style message in `error` and returns `code`.
template <typename... Values>
ExpertdCode Fail(ExpertdError* error, ExpertdCode code, const char* format, Values... values) {
  if constexpr (sizeof...(Values) == 0) {
    std::snprintf(error->message, sizeof error->message, "%s", format);
  } else {
    std::snprintf(error->message, sizeof error->message, format, values...);
  }
  return code;
}

// Deals out a launch's scratch. Over a null base it only counts, so one function
// can serve both `scratch_bytes` and `launch`.
class BumpAllocator {
 public:
  explicit BumpAllocator(void* base) : base_(static_cast<char*>(base)) {}

  template <typename T>
  T* Take(int64_t count) {
    T* const piece = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += RoundUp(count * static_cast<int64_t>(sizeof(T)), 256);
    return piece;
  }

  uint64_t bytes() const { return bytes_; }

 private:
  char* base_;
  uint64_t bytes_ = 0;
};

}  // namespace expertd

#endif  // EXPERTD_KERNELS_ABI_BASE_SUPPORT_H_
