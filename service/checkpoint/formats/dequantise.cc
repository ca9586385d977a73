#include "service/checkpoint/formats/dequantise.h"

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/abi/base/fp8.h"
#include "kernels/ops/tensor.h"
#include "kernels/ops/weight_format.h"
#include "service/checkpoint/formats/unpack.h"

namespace expertd::service {
namespace {

// What each code stands for, before its zero point and its scale. Integers get the offset that
// their zero points have.
std::array<float, 256> CodeValues(ValueEncoding encoding) {
  constexpr float kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  std::array<float, 256> values = {};
  for (int code = 0; code < 256; ++code) {
    switch (encoding) {
      case ValueEncoding::kActivation:
        break;
      case ValueEncoding::kE4m3:
        values[code] = Fp8ToFloat(code, EXPERTD_F8_E4M3FN);
        break;
      case ValueEncoding::kE2m1:
        values[code] = (code & 8) != 0 ? -kE2m1[code & 7] : kE2m1[code & 7];
        break;
      case ValueEncoding::kUint4:
        values[code] = code;
        break;
      case ValueEncoding::kInt8:
        values[code] = code ^ 0x80;
        break;
    }
  }
  return values;
}

// Of a row that UnpackValues gave.
uint8_t CodeAt(const uint8_t* row, int64_t column, int bits) {
  return bits == 8 ? row[column] : row[column / 2] >> (column % 2 * 4) & 15;
}

}  // namespace

ExpertdTensor Dequantise(const StoredMatrix& stored, ExpertdDType dtype, Converter& converter) {
  const FormatTraits& traits = stored.encoding.traits();
  if (!traits.quantised()) return converter.As(stored.values, dtype);

  const Encoding by_row = {stored.encoding.format, 1, stored.encoding.group_columns};
  const bool integer =
      traits.values == ValueEncoding::kUint4 || traits.values == ValueEncoding::kInt8;
  const ExpertdTensor values = UnpackValues(stored, converter);
  const ExpertdTensor scales = UnpackScales(stored, by_row, EXPERTD_F32, converter);
  const ExpertdTensor zeros = integer ? UnpackZeros(stored, by_row, converter) : ExpertdTensor{};
  const float global_scale = GlobalScale(stored, converter);
  const std::vector<int64_t> order = CheckedColumnOrder(stored, converter);
  converter.Add(ops::CheckWeightValues(stored.name, values, WithEncoding({}, by_row)));
  converter.Add(
      ops::CheckScaleValues(stored.name + "'s scale", scales, {.format = EXPERTD_WEIGHTS_FP8}));

  const std::array<float, 256> meanings = CodeValues(traits.values);
  const int64_t size = by_row.group_columns == 0 ? stored.columns : by_row.group_columns;
  const ExpertdTensor weights = converter.Allocate(EXPERTD_F32, {stored.rows, stored.columns});
  for (int64_t row = 0; row < stored.rows; ++row) {
    const auto* const codes = static_cast<const uint8_t*>(ops::Select(values, row).data);
    const auto* const row_scales = static_cast<const float*>(ops::Select(scales, row).data);
    const auto* const row_zeros = static_cast<const uint8_t*>(ops::Select(zeros, row).data);
    auto* const out = static_cast<float*>(ops::Select(weights, row).data);
    for (int64_t group = 0; group < scales.shape[1]; ++group) {
      const float scale = row_scales[group] * global_scale, zero = integer ? row_zeros[group] : 0;
      for (int64_t i = group * size; i < std::min((group + 1) * size, stored.columns); ++i) {
        const int64_t column = order.empty() ? i : order[i];
        out[column] = (meanings[CodeAt(codes, column, traits.bits)] - zero) * scale;
      }
    }
  }
  return converter.As(weights, dtype);
}

}  // namespace expertd::service
