#include "kernels/reference/weights.h"

#include <algorithm>
#include <cmath>

#include "kernels/abi/base/weight_formats.h"
#include "kernels/ops/tensor.h"
#include "kernels/reference/fp8.h"

namespace expertd::ops {
namespace {

constexpr double kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

Row LoadNibbles(const ExpertdTensor& vector) {
  const auto* const bytes = static_cast<const uint8_t*>(vector.data);
  Row row(2 * vector.shape[0]);
  for (size_t i = 0; i < row.size(); ++i) {
    const int nibble = i % 2 == 0 ? bytes[i / 2] % 16 : bytes[i / 2] / 16;
    row[i] = nibble;
  }
  return row;
}

Row LoadSignedBytes(const ExpertdTensor& vector) {
  const auto* const bytes = static_cast<const int8_t*>(vector.data);
  return {bytes, bytes + vector.shape[0]};
}

Row LoadValues(ValueEncoding encoding, const ExpertdTensor& vector) {
  switch (encoding) {
    case ValueEncoding::kActivation:
      return LoadRow(vector);
    case ValueEncoding::kE4m3:
      return LoadFp8Row(vector);
    case ValueEncoding::kUint4:
      return LoadNibbles(vector);
    case ValueEncoding::kInt8:
      return LoadSignedBytes(vector);
    case ValueEncoding::kE2m1:
      Row row = LoadNibbles(vector);
      for (double& value : row) value = kE2m1[static_cast<int>(value)];
      return row;
  }
  __builtin_unreachable();
}

double LoadScale(ScaleEncoding encoding, const ExpertdTensor& scales, Dims position) {
  switch (encoding) {
    case ScaleEncoding::kNone:
      return 1;
    case ScaleEncoding::kActivation:
    case ScaleEncoding::kF32:
      return LoadFloat(scales, position);
    case ScaleEncoding::kE8m0:
      return std::ldexp(1.0, static_cast<int>(LoadInt(scales, position)) - 127);
    case ScaleEncoding::kE4m3:
      return DecodeFp8(scales.dtype, *static_cast<const uint8_t*>(Address(scales, position)));
  }
  __builtin_unreachable();
}

}  // namespace

Row LoadWeights(const ExpertdExpertsSpec& spec, const ExpertdMatrixSource& matrix, int64_t n) {
  const FormatTraits& format = FormatTraitsOf(spec.format);
  Row row = LoadValues(format.values, Select(matrix.values, n));
  if (!format.quantised()) return row;
  const int64_t columns = std::ssize(row);
  const int64_t group = spec.group_columns == 0 ? columns : spec.group_columns;
  for (int64_t first = 0; first < columns; first += group) {
    const int64_t at[] = {n / spec.group_rows, first / group};
    const double scale = LoadScale(format.scales, matrix.scales, at) *
                         (format.global_scale ? matrix.global_scale : 1);
    double zero = format.default_zero;
    if (spec.zero_points) zero = static_cast<double>(LoadInt(matrix.zeros, at));
    for (int64_t i = first; i < std::min(first + group, columns); ++i) {
      row[i] = (row[i] - zero) * scale;
    }
  }
  return row;
}

int Int8Gain(const ExpertdExpertsSpec& spec) {
  const FormatTraits& format = FormatTraitsOf(spec.format);
  switch (format.values) {
    case ValueEncoding::kActivation:
    case ValueEncoding::kE4m3:
      break;
    case ValueEncoding::kE2m1:
      return format.scales == ScaleEncoding::kE8m0 ? 16 : 20;
    case ValueEncoding::kUint4:
      return spec.zero_points ? 8 : 15;
    case ValueEncoding::kInt8:
      return 1;
  }
  return 0;
}

Row LoadWeightsAsInt8(const ExpertdExpertsSpec& spec, const ExpertdMatrixSource& matrix,
                      int64_t n) {
  const FormatTraits& format = FormatTraitsOf(spec.format);
  Row row = LoadWeights(spec, matrix, n);
  const int64_t columns = std::ssize(row);
  const int64_t group = spec.group_columns == 0 ? columns : spec.group_columns;
  for (int64_t first = 0; first < columns; first += kInt8Group) {
    const int64_t end = std::min(first + kInt8Group, columns);
    double largest = 0;
    for (int64_t g = first / group; g * group < end; ++g) {
      const double scale = LoadScale(format.scales, matrix.scales, {n / spec.group_rows, g});
      if (std::abs(scale) > std::abs(largest)) largest = scale;
    }
    if (format.global_scale) largest *= matrix.global_scale;
    if (largest == 0) continue;
    const int gain = Int8Gain(spec);
    for (int64_t i = first; i < end; ++i)
      row[i] = std::min(std::floor(row[i] * gain / largest + 0.5), 127.0) * largest / gain;
  }
  return row;
}

}  // namespace expertd::ops
