// The tensor arguments of a call.

#ifndef EXPERTD_TENSOR_H_
#define EXPERTD_TENSOR_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

// The inline namespace keeps the client's symbols apart from the daemon's.
namespace expertd {
inline namespace api {

// The values are those of expertd.v1.DType.
enum class DType {
  kAbsent,
  kF32,
  kF16,
  kBf16,
  kI32,
  kU32,
  kI64,
  kU8,
  kBool,
  kF8E4m3fn,
  kF8E4m3fnuz
};

// 0 for a value that names no dtype.
int DTypeBytes(DType dtype);

// Such as "bf16".
std::string_view DTypeName(DType dtype);

// The values are those of expertd.v1.WeightFormat.
enum class WeightFormat { kPlain, kFp8, kMxfp4, kInt4, kNvfp4, kMxfp8, kInt8 };

using Dims = std::vector<int64_t>;

// A place in one of the client's regions.
struct RegionOffset {
  uint64_t region = 0;
  uint64_t offset = 0;  // In bytes.
};

// A view that owns nothing, of a region (see Region::View) or of the caller's host
// memory. The default value leaves an optional tensor out.
struct Tensor {
  // Memory borrowed for one call. An input travels in the request; an output comes
  // back in the response and is written to `data`.
  static Tensor Host(const void* data, DType dtype, Dims shape, Dims strides = {}) {
    return {dtype, std::move(shape), std::move(strides), std::nullopt, const_cast<void*>(data)};
  }

  // Dense memory of the caller's GPU, for a stream-ordered call. The stream copies it, so as with
  // any kernel, an address that its GPU cannot reach is a fault of the CUDA context.
  static Tensor Cuda(const void* data, DType dtype, Dims shape) {
    return {dtype, std::move(shape), {}, std::nullopt, const_cast<void*>(data), true};
  }

  DType dtype = DType::kAbsent;
  Dims shape;
  // In elements; empty for row-major. Host memory may have any strides. In a region
  // none is negative and the last is 1.
  Dims strides;
  std::optional<RegionOffset> region;
  void* data = nullptr;  // Used if there is no `region`.
  bool cuda = false;     // Whether `data` is a device pointer.
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_TENSOR_H_
