#include "kernels/ops/tensor.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/abi/base/half.h"

namespace expertd::ops {
namespace {

template <typename... Pieces>
absl::Status Invalid(const Pieces&... message) {
  return absl::InvalidArgumentError(absl::StrCat(message...));
}

}  // namespace

ExpertdTensor DenseView(const void* data, ExpertdDType dtype, Dims shape) {
  ExpertdTensor tensor = {const_cast<void*>(data), dtype, static_cast<int32_t>(shape.size())};
  uint64_t stride = 1;  // Unsigned, so that it may wrap.
  for (int i = tensor.rank - 1; i >= 0; --i) {
    tensor.shape[i] = shape[i];
    tensor.strides[i] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[i], 1);
  }
  return tensor;
}

ExpertdTensor Select(const ExpertdTensor& tensor, int64_t index) {
  if (!Present(tensor)) return {};
  ExpertdTensor entry = {Slice(tensor, index, 1).data, tensor.dtype, tensor.rank - 1};
  std::copy_n(tensor.shape + 1, entry.rank, entry.shape);
  std::copy_n(tensor.strides + 1, entry.rank, entry.strides);
  return entry;
}

ExpertdTensor Slice(const ExpertdTensor& tensor, int64_t first, int64_t count, int64_t step) {
  if (!Present(tensor)) return {};
  ExpertdTensor slice = tensor;
  if (tensor.data != nullptr) slice.data = Address(tensor, {first});
  slice.shape[0] = count;
  if (count > 1) slice.strides[0] *= step;
  return slice;
}

absl::StatusOr<uint64_t> ByteSpan(absl::string_view name, const ExpertdTensor& tensor) {
  const int64_t element_bytes = ElementBytes(tensor.dtype);
  if (element_bytes == 0) {
    return Invalid(name, " has the unknown dtype ", static_cast<int>(tensor.dtype));
  }
  if (tensor.rank < 1 || tensor.rank > EXPERTD_MAX_RANK) {
    return Invalid(name, " has rank ", tensor.rank, ", but it must be from 1 to ",
                   int{EXPERTD_MAX_RANK});
  }
  const Dims shape = Shape(tensor);
  const Dims strides(tensor.strides, tensor.rank);
  int64_t dense = element_bytes;
  for (const int64_t size : shape) {
    if (size < 0) return Invalid(name, " has shape ", ShapeText(shape), ", with a negative size");
    if (__builtin_mul_overflow(dense, std::max<int64_t>(size, 1), &dense)) {
      return Invalid(name, " has shape ", ShapeText(shape), ", whose bytes overflow 63 bits");
    }
  }
  int64_t span = element_bytes;
  for (int i = 0; i < tensor.rank; ++i) {
    if (strides[i] < 0) {
      return Invalid(name, " has strides ", ShapeText(strides), ", but none may be negative");
    }
    int64_t reach = 0;
    if (__builtin_mul_overflow(strides[i], element_bytes, &reach) ||
        __builtin_mul_overflow(reach, std::max<int64_t>(shape[i] - 1, 0), &reach) ||
        __builtin_add_overflow(span, reach, &span)) {
      return Invalid(name, " has shape ", ShapeText(shape), " and strides ", ShapeText(strides),
                     ", whose bytes overflow 63 bits");
    }
  }
  return ElementCount(tensor) == 0 ? 0 : span;
}

int64_t ElementCount(const ExpertdTensor& tensor) {
  int64_t count = Present(tensor) ? 1 : 0;
  for (const int64_t size : Shape(tensor)) count *= size;
  return count;
}

bool IsDense(const ExpertdTensor& tensor) {
  if (ElementCount(tensor) == 0) return true;
  int64_t stride = 1;
  for (int i = tensor.rank - 1; i >= 0; --i) {
    if (tensor.shape[i] > 1 && tensor.strides[i] != stride) return false;
    stride *= tensor.shape[i];
  }
  return true;
}

std::string PositionText(const ExpertdTensor& tensor, int64_t flat) {
  int64_t position[EXPERTD_MAX_RANK] = {};
  for (int i = tensor.rank - 1; i >= 0; --i) {
    const int64_t size = std::max<int64_t>(tensor.shape[i], 1);
    position[i] = flat % size;
    flat /= size;
  }
  return ShapeText(Dims(position, tensor.rank));
}

std::string ShapeText(Dims shape) { return absl::StrCat("[", absl::StrJoin(shape, ","), "]"); }

absl::string_view DTypeName(ExpertdDType dtype) {
  static constexpr absl::string_view kNames[] = {"absent", "f32",       "f16",        "bf16",
                                                 "i32",    "u32",       "i64",        "u8",
                                                 "bool",   "f8_e4m3fn", "f8_e4m3fnuz"};
  const auto index = static_cast<size_t>(dtype);
  return index < std::size(kNames) ? kNames[index] : "unknown";
}

void* Address(const ExpertdTensor& tensor, Dims position) {
  int64_t offset = 0;
  for (size_t i = 0; i < position.size(); ++i) offset += position[i] * tensor.strides[i];
  return static_cast<char*>(tensor.data) + offset * ElementBytes(tensor.dtype);
}

double LoadFloat(const ExpertdTensor& tensor, Dims position) {
  const void* const element = Address(tensor, position);
  if (tensor.dtype == EXPERTD_F32) return *static_cast<const float*>(element);
  const uint16_t bits = *static_cast<const uint16_t*>(element);
  return tensor.dtype == EXPERTD_BF16 ? Bf16ToFloat(bits) : F16ToFloat(bits);
}

void StoreFloat(const ExpertdTensor& tensor, Dims position, double value) {
  void* const element = Address(tensor, position);
  const auto single = static_cast<float>(value);
  if (tensor.dtype == EXPERTD_F32) {
    *static_cast<float*>(element) = single;
  } else {
    *static_cast<uint16_t*>(element) =
        tensor.dtype == EXPERTD_BF16 ? FloatToBf16(single) : FloatToF16(single);
  }
}

int64_t LoadInt(const ExpertdTensor& tensor, Dims position) {
  const void* const element = Address(tensor, position);
  if (ElementBytes(tensor.dtype) == 1) return *static_cast<const uint8_t*>(element);
  return LoadIndex(element, tensor.dtype, 0);
}

void StoreInt(const ExpertdTensor& tensor, Dims position, int64_t value) {
  void* const element = Address(tensor, position);
  switch (ElementBytes(tensor.dtype)) {
    case 1:
      *static_cast<uint8_t*>(element) = static_cast<uint8_t>(value);
      break;
    case 4:
      *static_cast<uint32_t*>(element) = static_cast<uint32_t>(value);
      break;
    default:
      *static_cast<int64_t*>(element) = value;
  }
}

double RoundTo(ExpertdDType dtype, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == EXPERTD_F32) return single;
  return dtype == EXPERTD_BF16 ? Bf16ToFloat(FloatToBf16(single)) : F16ToFloat(FloatToF16(single));
}

}  // namespace expertd::ops
