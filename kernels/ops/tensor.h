// Making, measuring and printing tensor views, and reading those in host memory.

#ifndef EXPERTD_KERNELS_OPS_TENSOR_H_
#define EXPERTD_KERNELS_OPS_TENSOR_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "kernels/abi/base/support.h"
#include "kernels/abi/base/types.h"

namespace expertd::ops {

// A shape, or a position in one: at most EXPERTD_MAX_RANK numbers.
using Dims = absl::Span<const int64_t>;

// Row-major. If the shape's product overflows, ByteSpan refuses the result.
ExpertdTensor DenseView(const void* data, ExpertdDType dtype, Dims shape);

// tensor[index], of one rank less. Both this and Slice leave an absent tensor absent.
ExpertdTensor Select(const ExpertdTensor& tensor, int64_t index);

// Entries first, first + step, ... of the first dimension, `count` in all.
ExpertdTensor Slice(const ExpertdTensor& tensor, int64_t first, int64_t count, int64_t step = 1);

inline Dims Shape(const ExpertdTensor& tensor) { return Dims(tensor.shape, tensor.rank); }

// The bytes from `data` to the end of the last element; 0 if there is none. Fails,
// naming the tensor, on an unknown dtype, a rank outside 1 to 4, a negative size or
// stride, or a span or dense size past 2^63. The rest of this file trusts the view.
absl::StatusOr<uint64_t> ByteSpan(absl::string_view name, const ExpertdTensor& tensor);

int64_t ElementCount(const ExpertdTensor& tensor);

// Row-major without gaps.
bool IsDense(const ExpertdTensor& tensor);

// The position of the element that is `flat` places into row-major order, as "[17,3]".
std::string PositionText(const ExpertdTensor& tensor, int64_t flat);

std::string ShapeText(Dims shape);                // "[128,2048]"
absl::string_view DTypeName(ExpertdDType dtype);  // "bf16"

// Host memory only. Floats are f32, f16 and bf16, and a store rounds to nearest;
// integers are the rest, and a u32 of all ones is -1.
void* Address(const ExpertdTensor& tensor, Dims position);
double LoadFloat(const ExpertdTensor& tensor, Dims position);
void StoreFloat(const ExpertdTensor& tensor, Dims position, double value);
int64_t LoadInt(const ExpertdTensor& tensor, Dims position);
void StoreInt(const ExpertdTensor& tensor, Dims position, int64_t value);

// The nearest value that a float dtype can hold.
double RoundTo(ExpertdDType dtype, double value);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_TENSOR_H_
