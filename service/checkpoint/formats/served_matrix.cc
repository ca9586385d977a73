#include "service/checkpoint/formats/served_matrix.h"

#include <cmath>
#include <cstdint>

#include "kernels/ops/tensor.h"
#include "kernels/ops/weight_format.h"

namespace expertd::service {
namespace {

const uint8_t* RowBytes(const ExpertdTensor& matrix, int64_t row) {
  return static_cast<const uint8_t*>(matrix.data) +
         row * matrix.strides[0] * ElementBytes(matrix.dtype);
}

// Each exponent s as the f32 2^(s - 127); 255, which means NaN, becomes infinite.
ExpertdTensor PowersOfTwo(const ExpertdTensor& exponents, Converter& converter) {
  const ExpertdTensor powers = converter.Allocate(EXPERTD_F32, ops::Shape(exponents));
  auto* out = static_cast<float*>(powers.data);
  for (int64_t row = 0; row < exponents.shape[0]; ++row) {
    const uint8_t* const bytes = RowBytes(exponents, row);
    for (int64_t i = 0; i < exponents.shape[1]; ++i) *out++ = std::ldexp(1.0f, bytes[i] - 127);
  }
  return powers;
}

ExpertdTensor ServeScales(const StoredMatrix& stored, ExpertdDType dtype, Converter& converter) {
  if (dtype == EXPERTD_U8) return stored.scales;
  return stored.scales.dtype == EXPERTD_U8 ? PowersOfTwo(stored.scales, converter)
                                           : converter.As(stored.scales, dtype);
}

// Zero points are stored with the same offset of 8 as the values, so the two cancel.
ExpertdTensor UnpackZeros(const StoredMatrix& stored, Converter& converter) {
  const ExpertdTensor zeros = converter.Allocate(EXPERTD_U8, ops::Shape(stored.scales));
  auto* out = static_cast<uint8_t*>(zeros.data);
  for (int64_t row = 0; row < zeros.shape[0]; ++row) {
    const uint8_t* const bytes = RowBytes(stored.zeros, row / 8) + row % 8 / 2;
    for (int64_t i = 0; i < zeros.shape[1]; ++i) *out++ = bytes[4 * i] >> (row % 2 * 4) & 15;
  }
  return zeros;
}

}  // namespace

ExpertdMatrixSource ServeMatrix(const StoredMatrix& stored, const ExpertdExpertsSpec& spec,
                                Converter& converter) {
  if (!stored.encoding.traits().quantised()) return {converter.As(stored.values, spec.dtype)};
  converter.Add(ops::CheckWeightValues(stored.name, stored.values, spec));
  const ExpertdTensor scales = ServeScales(stored, ScaleDType(spec), converter);
  converter.Add(ops::CheckScaleValues(stored.name + "'s scale", scales, spec));
  return {stored.values, scales,
          spec.zero_points ? UnpackZeros(stored, converter) : ExpertdTensor{}};
}

}  // namespace expertd::service
