// Tensors in the caller's memory, to and from dense bytes.

#ifndef EXPERTD_CLIENT_CPP_WIRE_HOST_TENSOR_H_
#define EXPERTD_CLIENT_CPP_WIRE_HOST_TENSOR_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "expertd/tensor.h"

namespace expertd {
inline namespace api {

// The size of a host tensor once dense, or why it cannot be copied.
absl::StatusOr<int64_t> DenseBytes(absl::string_view name, const Tensor& tensor);
// The same for one that may be in CUDA memory.
absl::StatusOr<int64_t> DenseBytesAnywhere(absl::string_view name, const Tensor& tensor);

inline bool IsInline(const Tensor& tensor) {
  return tensor.dtype != DType::kAbsent && !tensor.region;
}

// For tensors that DenseBytes accepts.
bool IsDense(const Tensor& tensor);
void Pack(const Tensor& from, char* to);
void Unpack(const char* from, const Tensor& to);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_WIRE_HOST_TENSOR_H_
