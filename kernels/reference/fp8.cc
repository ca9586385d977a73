#include "kernels/reference/fp8.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "kernels/ops/tensor.h"

namespace expertd::ops {
namespace {

constexpr int kSign = 0x80;

using Table = std::array<double, kSign>;

constexpr Table ListMagnitudes(int bias) {
  Table table = {};
  for (int code = 0; code < kSign; ++code) {
    const int steps = code < 8 ? 2 * code : (8 + code % 8) << (code / 8);
    table[code] = steps / (8.0 * (1 << bias));
  }
  return table;
}

const Table& Magnitudes(ExpertdDType format) {
  static constexpr Table kFn = ListMagnitudes(7);
  static constexpr Table kFnuz = ListMagnitudes(8);
  return format == EXPERTD_F8_E4M3FN ? kFn : kFnuz;
}

float Largest(ExpertdDType format) { return format == EXPERTD_F8_E4M3FN ? 448 : 224; }

}  // namespace

double DecodeFp8(ExpertdDType format, uint8_t byte) {
  const bool fnuz = format == EXPERTD_F8_E4M3FNUZ;
  if (fnuz ? byte == kSign : byte % kSign == kSign - 1) {
    return std::numeric_limits<double>::quiet_NaN();
  }
  return (byte < kSign ? 1 : -1) * Magnitudes(format)[byte % kSign];
}

uint8_t EncodeFp8(ExpertdDType format, float value) {
  const bool fnuz = format == EXPERTD_F8_E4M3FNUZ;
  if (std::isnan(value)) return fnuz ? kSign : kSign - 1;
  const double size = std::min(std::abs(value), Largest(format));
  const Table& table = Magnitudes(format);
  auto code = std::ranges::lower_bound(table, size) - table.begin();
  if (code > 0) {
    const double middle = (table[code - 1] + table[code]) / 2;
    if (size < middle || (size == middle && code % 2 == 1)) --code;
  }
  return std::signbit(value) && (code > 0 || !fnuz) ? code + kSign : code;
}

Row LoadFp8Row(const ExpertdTensor& vector) {
  const auto* const bytes = static_cast<const uint8_t*>(vector.data);
  Row row(vector.shape[0]);
  for (size_t i = 0; i < row.size(); ++i) row[i] = DecodeFp8(vector.dtype, bytes[i]);
  return row;
}

float Quantizer::Quantize(const double* values, int64_t count, uint8_t* bytes) const {
  double amax = epsilon;
  for (int64_t i = 0; i < count; ++i) amax = std::fmax(amax, std::abs(values[i]));
  float scale = static_cast<float>(amax) / Largest(format);
  if (ue8m0) scale = std::exp2(std::ceil(std::log2(double{std::max(scale, 1e-10F)})));
  for (int64_t i = 0; i < count; ++i) {
    bytes[i] = EncodeFp8(format, static_cast<float>(values[i]) / scale);
  }
  return scale;
}

Query::Query(const ExpertdTensor& q, const ExpertdTensor& weights) : weights_(LoadRow(weights)) {
  const auto load = ElementBytes(q.dtype) == 1 ? LoadFp8Row : LoadRow;
  for (int64_t h = 0; h < q.shape[0]; ++h) heads_.push_back(load(Select(q, h)));
}

double Query::Score(const Key& key) const {
  double sum = 0;
  for (size_t h = 0; h < heads_.size(); ++h) {
    sum += weights_[h] * std::max(0.0, Dot(heads_[h], key.values));
  }
  return key.scale * sum;
}

}  // namespace expertd::ops
