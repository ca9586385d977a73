#include "client/cpp/wire/host_tensor.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace expertd {
inline namespace api {
namespace {

// Visits the longest dense runs of bytes, in row-major order.
template <typename Visit>
void ForEachRun(const Tensor& tensor, Visit visit) {
  if (std::ranges::count(tensor.shape, 0) > 0) return;
  const int64_t element = DTypeBytes(tensor.dtype);
  int outer = tensor.shape.size();
  int64_t run = 1;
  while (outer > 0 && (tensor.strides.empty() || tensor.shape[outer - 1] == 1 ||
                       tensor.strides[outer - 1] == run)) {
    run *= tensor.shape[--outer];
  }
  const auto walk = [&](const auto& self, int dim, char* at) -> void {
    if (dim == outer) return visit(at, run * element);
    for (int64_t i = 0; i < tensor.shape[dim]; ++i) {
      self(self, dim + 1, at + i * tensor.strides[dim] * element);
    }
  };
  walk(walk, 0, static_cast<char*>(tensor.data));
}

}  // namespace

absl::StatusOr<int64_t> DenseBytes(absl::string_view name, const Tensor& tensor) {
  if (!tensor.cuda) return DenseBytesAnywhere(name, tensor);
  return absl::InvalidArgumentError(absl::StrCat(
      name, " is in CUDA memory outside a region, which only a stream-ordered call takes"));
}

absl::StatusOr<int64_t> DenseBytesAnywhere(absl::string_view name, const Tensor& tensor) {
  const auto refuse = [&](const auto&... why) {
    return absl::InvalidArgumentError(absl::StrCat(name, why...));
  };
  int64_t bytes = DTypeBytes(tensor.dtype);
  if (bytes == 0) return refuse(" has the unknown dtype ", static_cast<int>(tensor.dtype));
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    return refuse(" has ", tensor.shape.size(), " dimensions, but ", tensor.strides.size(),
                  " strides");
  }
  for (const int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      return refuse(" has the impossible shape [", absl::StrJoin(tensor.shape, ","), "]");
    }
  }
  if (bytes > 0 && !tensor.region && tensor.data == nullptr)
    return refuse(" has neither a region nor data");
  return bytes;
}

bool IsDense(const Tensor& tensor) {
  int64_t run = 1;
  for (size_t dim = tensor.strides.size(); dim-- > 0; run *= tensor.shape[dim]) {
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != run) return false;
  }
  return true;
}

void Pack(const Tensor& from, char* to) {
  ForEachRun(from, [&](const char* run, int64_t bytes) {
    std::memcpy(to, run, bytes);
    to += bytes;
  });
}

void Unpack(const char* from, const Tensor& to) {
  ForEachRun(to, [&](char* run, int64_t bytes) {
    std::memcpy(run, from, bytes);
    from += bytes;
  });
}

}  // namespace api
}  // namespace expertd
