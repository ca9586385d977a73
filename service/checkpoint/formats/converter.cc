#include "service/checkpoint/formats/converter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "kernels/abi/base/half.h"
#include "kernels/ops/tensor.h"

namespace expertd::service {
namespace {

constexpr float kF16Overflow = 65520;  // The least magnitude that rounds to infinity.

// Writes convert(element) for each element of `from`. A transposed matrix goes tile by tile, so
// that each cache line read is used whole.
template <typename From, typename To, typename Convert>
void Transform(const ExpertdTensor& from, To* to, Convert convert) {
  constexpr int64_t kTile = 64;
  const int64_t rows = from.rank == 2 ? from.shape[0] : 1;
  const int64_t columns = from.shape[from.rank - 1];
  const int64_t pitch = from.strides[0] * sizeof(From);
  const int64_t step = from.strides[from.rank - 1] * sizeof(From);
  const int64_t tile_columns = step == sizeof(From) ? columns : kTile;
  const auto* const data = static_cast<const char*>(from.data);
  for (int64_t top = 0; top < rows; top += kTile) {
    for (int64_t left = 0; left < columns; left += tile_columns) {
      const int64_t right = std::min(left + tile_columns, columns);
      for (int64_t row = top; row < std::min(top + kTile, rows); ++row) {
        for (int64_t column = left; column < right; ++column) {
          From element;
          std::memcpy(&element, data + row * pitch + column * step, sizeof element);
          to[row * columns + column] = convert(element);
        }
      }
    }
  }
}

// Baseline x86-64 converts f16 in a library call, which costs far more than a look-up.
template <auto kFunction>
auto Tabulated(uint16_t bits) {
  static const auto kTable = [] {
    std::array<decltype(kFunction(0)), 1 << 16> table;
    for (size_t i = 0; i < table.size(); ++i) table[i] = kFunction(i);
    return table;
  }();
  return kTable[bits];
}

uint16_t Bf16ToF16(uint16_t bits) { return FloatToF16(Bf16ToFloat(bits)); }

// Writes narrow(value) for each value of `from`.
template <typename To, typename Narrow>
void TransformValues(const ExpertdTensor& from, To* to, Narrow narrow) {
  if (from.dtype == EXPERTD_F32) {
    Transform<float>(from, to, narrow);
  } else if (from.dtype == EXPERTD_BF16) {
    Transform<uint16_t>(from, to, [&](uint16_t bits) { return narrow(Bf16ToFloat(bits)); });
  } else {
    Transform<uint16_t>(from, to,
                        [&](uint16_t bits) { return narrow(Tabulated<F16ToFloat>(bits)); });
  }
}

// Returns a value that was too large, or 0.
float NarrowToF16(const ExpertdTensor& from, uint16_t* to) {
  float lost = 0;
  const bool tabulated = from.dtype == EXPERTD_BF16;
  TransformValues(from, to, [&](float value) {
    if (std::abs(value) >= kF16Overflow && std::isfinite(value)) lost = value;
    return tabulated ? Tabulated<Bf16ToF16>(FloatToBf16(value)) : FloatToF16(value);
  });
  return lost;
}

}  // namespace

ExpertdTensor Converter::As(const ExpertdTensor& stored, ExpertdDType dtype) {
  if (!Present(stored)) return stored;
  const bool ready = stored.dtype == dtype && ops::IsDense(stored) &&
                     reinterpret_cast<uintptr_t>(stored.data) % ElementBytes(dtype) == 0;
  return ready ? stored : Copy(stored, dtype);
}

ExpertdTensor Converter::DenseRows(const ExpertdTensor& stored) {
  if (stored.strides[1] == 1) return stored;
  const ExpertdTensor copy = Allocate(stored.dtype, ops::Shape(stored));
  const auto move = [&]<typename T>(T) {
    Transform<T>(stored, static_cast<T*>(copy.data), [](T bits) { return bits; });
  };
  const int bytes = ElementBytes(stored.dtype);
  bytes == 1 ? move(uint8_t{}) : bytes == 2 ? move(uint16_t{}) : move(uint32_t{});
  return copy;
}

ExpertdTensor Converter::Allocate(ExpertdDType dtype, ops::Dims shape) {
  ExpertdTensor tensor = ops::DenseView(nullptr, dtype, shape);
  const size_t bytes = ops::ElementCount(tensor) * ElementBytes(dtype);
  tensor.data = copies_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
  return tensor;
}

ExpertdTensor Converter::Copy(const ExpertdTensor& stored, ExpertdDType dtype) {
  const ExpertdTensor copy = Allocate(dtype, ops::Shape(stored));
  void* const data = copy.data;
  auto* const halves = static_cast<uint16_t*>(data);
  if (dtype == EXPERTD_F32) {
    TransformValues(stored, static_cast<float*>(data), [](float value) { return value; });
  } else if (dtype == stored.dtype) {
    Transform<uint16_t>(stored, halves, [](uint16_t bits) { return bits; });
  } else if (dtype == EXPERTD_BF16) {
    TransformValues(stored, halves, [](float value) { return FloatToBf16(value); });
  } else if (const float lost = NarrowToF16(stored, halves); lost != 0) {
    Add(absl::InvalidArgumentError(absl::StrCat(
        "a weight is ", lost, ", but the largest f16 is 65504; load the model as bf16")));
  }
  return copy;
}

}  // namespace expertd::service
