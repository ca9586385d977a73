#include "service/checkpoint/formats/unpack.h"

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/abi/base/fp8.h"
#include "kernels/ops/tensor.h"
#include "kernels/ops/weight_format.h"

namespace expertd::service {
namespace {

const uint8_t* At(const ExpertdTensor& matrix, int64_t row, int64_t column) {
  return static_cast<const uint8_t*>(matrix.data) +
         (row * matrix.strides[0] + column * matrix.strides[1]) * ElementBytes(matrix.dtype);
}

// Which nibble of a word holds its row i: AWQ packs rows 0, 2, 4, 6, 1, 3, 5, 7.
int AwqNibble(int64_t i) { return i / 2 + i % 2 * 4; }

ExpertdTensor UnpackAwq(const StoredMatrix& stored, Converter& converter) {
  const ExpertdTensor words = converter.DenseRows(stored.values);
  const ExpertdTensor values = converter.Allocate(EXPERTD_U8, {stored.rows, stored.columns / 2});
  auto* out = static_cast<uint8_t*>(values.data);
  for (int64_t row = 0; row < stored.rows; ++row) {
    const int nibble = AwqNibble(row % 8), shift = nibble % 2 * 4;
    const uint8_t* const in = At(words, row / 8, 0) + nibble / 2;
    for (int64_t j = 0; j < values.shape[1]; ++j) {
      *out++ = (in[8 * j] >> shift & 15) | (in[8 * j + 4] >> shift & 15) << 4;
    }
  }
  return values;
}

// Calls visit(stored row, stored group of columns) for each group of `encoding`, row by row.
template <typename Visit>
void ForEachGroup(const StoredMatrix& stored, const Encoding& encoding, Visit visit) {
  const int64_t size = stored.encoding.group_columns;
  const int64_t groups = ops::GroupCount(stored.columns, encoding.group_columns);
  for (int64_t row = 0; row < stored.rows; row += encoding.group_rows) {
    for (int64_t group = 0; group < groups; ++group) {
      visit(stored.first_row + row * stored.row_step, size == encoding.group_columns ? group
                                                      : size == 0
                                                          ? 0
                                                          : group * encoding.group_columns / size);
    }
  }
}

ExpertdTensor AllocateGrid(const StoredMatrix& stored, const Encoding& encoding, ExpertdDType dtype,
                           Converter& converter) {
  return converter.Allocate(
      dtype, ops::ScalesShape(WithEncoding({}, encoding), stored.rows, stored.columns));
}

// In the stored dtype.
ExpertdTensor Regroup(const StoredMatrix& stored, const Encoding& encoding, Converter& converter) {
  const int64_t rows = stored.encoding.group_rows;
  if (rows == encoding.group_rows && stored.encoding.group_columns == encoding.group_columns) {
    return converter.DenseRows(ops::Slice(stored.scales, stored.first_row / rows,
                                          CeilDiv(stored.rows, rows), stored.row_step));
  }
  const ExpertdTensor scales = AllocateGrid(stored, encoding, stored.scales.dtype, converter);
  const size_t bytes = ElementBytes(scales.dtype);
  auto* out = static_cast<uint8_t*>(scales.data);
  ForEachGroup(stored, encoding, [&](int64_t row, int64_t group) {
    std::memcpy(out, At(stored.scales, rows == 0 ? 0 : row / rows, group), bytes);
    out += bytes;
  });
  return scales;
}

// Exponents, of which 255 means NaN and becomes infinite, or e4m3fn.
ExpertdTensor WidenBytes(const ExpertdTensor& bytes, Converter& converter) {
  const ExpertdTensor floats = converter.Allocate(EXPERTD_F32, ops::Shape(bytes));
  auto* out = static_cast<float*>(floats.data);
  for (int64_t row = 0; row < bytes.shape[0]; ++row) {
    const uint8_t* const in = At(bytes, row, 0);
    for (int64_t i = 0; i < bytes.shape[1]; ++i) {
      *out++ = bytes.dtype == EXPERTD_U8 ? std::ldexp(1.0f, in[i] - 127)
                                         : Fp8ToFloat(in[i], bytes.dtype);
    }
  }
  return floats;
}

}  // namespace

ExpertdTensor UnpackValues(const StoredMatrix& stored, Converter& converter) {
  if (stored.packing == Packing::kAwq) return UnpackAwq(stored, converter);
  ExpertdTensor values = converter.DenseRows(stored.values);
  if (values.dtype != EXPERTD_I32) return values;
  // Little-endian words of fields are the module's bytes.
  values.dtype = EXPERTD_U8;
  values.shape[1] *= 4;
  values.strides[0] *= 4;
  if (stored.encoding.format == EXPERTD_WEIGHTS_INT4) return values;
  const ExpertdTensor bytes = converter.Allocate(EXPERTD_U8, ops::Shape(values));
  auto* out = static_cast<uint8_t*>(bytes.data);
  for (int64_t row = 0; row < stored.rows; ++row) {
    const uint8_t* const in = At(values, row, 0);
    for (int64_t i = 0; i < stored.columns; ++i) *out++ = in[i] ^ 0x80;  // Takes the 128 off.
  }
  return bytes;
}

ExpertdTensor UnpackScales(const StoredMatrix& stored, const Encoding& encoding, ExpertdDType dtype,
                           Converter& converter) {
  // A dead expert's scales were divided by zero when they were made, and may be NaN.
  if (GlobalScale(stored, converter) == 0) {
    const ExpertdTensor zeros = AllocateGrid(stored, encoding, dtype, converter);
    std::memset(zeros.data, 0, ops::ElementCount(zeros) * ElementBytes(dtype));
    return zeros;
  }
  const ExpertdTensor scales = Regroup(stored, encoding, converter);
  if (ElementBytes(dtype) == 1) return scales;
  return converter.As(ElementBytes(scales.dtype) == 1 ? WidenBytes(scales, converter) : scales,
                      dtype);
}

ExpertdTensor UnpackZeros(const StoredMatrix& stored, const Encoding& encoding,
                          Converter& converter) {
  const ExpertdTensor zeros = AllocateGrid(stored, encoding, EXPERTD_U8, converter);
  auto* out = static_cast<uint8_t*>(zeros.data);
  const int bits = stored.encoding.traits().bits, fields = 32 / bits;
  if (!Present(stored.zeros)) {
    std::memset(out, 1 << (bits - 1), ops::ElementCount(zeros));
    return zeros;
  }
  const uint32_t mask = (1 << bits) - 1;
  // GPTQModel subtracts the ones from the whole word, so that a zero point of 0 borrows.
  const uint32_t ones = stored.packing == Packing::kGptq ? UINT32_MAX / mask : 0;
  ForEachGroup(stored, encoding, [&](int64_t row, int64_t group) {
    uint32_t word = 0;
    std::memcpy(&word, At(stored.zeros, row / fields, group), sizeof word);
    const int field = stored.packing == Packing::kAwq ? AwqNibble(row % fields) : row % fields;
    *out++ = (word + ones) >> (field * bits) & mask;
  });
  return zeros;
}

float GlobalScale(const StoredMatrix& stored, Converter& converter) {
  if (!Present(stored.global_scale)) return 1;
  const float value = *static_cast<float*>(converter.Copy(stored.global_scale, EXPERTD_F32).data);
  const float scale = stored.global_scale_divides && value != 0 ? 1 / value : value;
  if (std::isfinite(scale)) return scale;
  converter.Add(absl::InvalidArgumentError(
      absl::StrCat(stored.name, "'s global scale is ", value, ", but must be finite")));
  return 0;
}

std::vector<int64_t> CheckedColumnOrder(const StoredMatrix& stored, Converter& converter) {
  absl::StatusOr<std::vector<int64_t>> order = ColumnOrder(stored);
  if (order.ok() && !order->empty() && !stored.reordered) {
    order = absl::InvalidArgumentError(absl::StrCat(
        stored.name, "'s g_idx reorders its columns, but config.json has no desc_act: true"));
  }
  converter.Add(order.status());
  return std::move(order).value_or(std::vector<int64_t>());
}

}  // namespace expertd::service
