#include "kernels/reference/weights.h"

#include <algorithm>
#include <cmath>

#include "kernels/ops/tensor.h"
#include "kernels/reference/fp8.h"

namespace expertd::ops {
namespace {

constexpr double kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

Row LoadNibbles(ExpertdWeightFormat format, const ExpertdTensor& vector) {
  const auto* const bytes = static_cast<const uint8_t*>(vector.data);
  Row row(2 * vector.shape[0]);
  for (size_t i = 0; i < row.size(); ++i) {
    const int nibble = i % 2 == 0 ? bytes[i / 2] % 16 : bytes[i / 2] / 16;
    row[i] = format == EXPERTD_WEIGHTS_MXFP4 ? kE2m1[nibble] : nibble;
  }
  return row;
}

}  // namespace

Row LoadWeights(const ExpertdExpertsSpec& spec, const StoredMatrix& matrix, int64_t n) {
  const ExpertdTensor values = Select(matrix.values, n);
  if (spec.format == EXPERTD_WEIGHTS_PLAIN) return LoadRow(values);
  Row row =
      spec.format == EXPERTD_WEIGHTS_FP8 ? LoadFp8Row(values) : LoadNibbles(spec.format, values);
  const int64_t columns = std::ssize(row);
  const int64_t group = spec.group_columns == 0 ? columns : spec.group_columns;
  for (int64_t first = 0; first < columns; first += group) {
    const int64_t at[] = {n / spec.group_rows, first / group};
    const double scale = spec.format == EXPERTD_WEIGHTS_MXFP4
                             ? std::ldexp(1.0, static_cast<int>(LoadInt(matrix.scales, at)) - 127)
                             : LoadFloat(matrix.scales, at);
    double zero = spec.format == EXPERTD_WEIGHTS_INT4 ? 8 : 0;
    if (spec.zero_points) zero = static_cast<double>(LoadInt(matrix.zeros, at));
    for (int64_t i = first; i < std::min(first + group, columns); ++i) {
      row[i] = (row[i] - zero) * scale;
    }
  }
  return row;
}

}  // namespace expertd::ops
