#include "kernels/reference/rows.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/abi/base/half.h"
#include "kernels/ops/tensor.h"

namespace expertd::ops {
namespace {

// Without F16C a conversion is a library call.
const std::vector<float>& F16Values() {
  static const std::vector<float> values = [] {
    std::vector<float> table(1 << 16);
    for (size_t bits = 0; bits < table.size(); ++bits) table[bits] = F16ToFloat(bits);
    return table;
  }();
  return values;
}

}  // namespace

// Several running sums, which the compiler may keep in vectors.
double Dot(const Row& a, const Row& b) {
  constexpr size_t kLanes = 8;
  double sums[kLanes] = {};
  size_t i = 0;
  for (; i + kLanes <= a.size(); i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < a.size(); ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums, sums + kLanes, 0.0);
}

std::vector<int64_t> ListTokens(TokenSubset subset, int64_t tokens) {
  if (!subset.empty()) return {subset.begin(), subset.end()};
  std::vector<int64_t> all(tokens);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Row LoadRow(const ExpertdTensor& vector) {
  const int64_t size = ElementCount(vector);
  const auto* const singles = static_cast<const float*>(vector.data);
  if (vector.dtype == EXPERTD_F32) return {singles, singles + size};
  const auto* const halves = static_cast<const uint16_t*>(vector.data);
  Row row(size);
  if (vector.dtype == EXPERTD_BF16) {
    for (int64_t i = 0; i < size; ++i) row[i] = Bf16ToFloat(halves[i]);
  } else {
    const std::vector<float>& values = F16Values();
    for (int64_t i = 0; i < size; ++i) row[i] = values[halves[i]];
  }
  return row;
}

void StoreRow(const ExpertdTensor& vector, const Row& row) {
  for (int64_t i = 0; i < vector.shape[0]; ++i) StoreFloat(vector, {i}, row[i]);
}

void AddRow(Row& sum, const Row& row, double weight) {
  for (size_t i = 0; i < row.size(); ++i) sum[i] += weight * row[i];
}

std::vector<Row> Linear(const ExpertdTensor& weight, const ExpertdTensor& bias,
                        const std::vector<Row>& rows) {
  std::vector<Row> out(rows.size(), Row(weight.shape[0]));
  for (int64_t n = 0; n < weight.shape[0]; ++n) {
    const Row weights = LoadRow(Select(weight, n));
    const double offset = Present(bias) ? LoadFloat(bias, {n}) : 0;
    for (size_t i = 0; i < rows.size(); ++i) out[i][n] = Dot(weights, rows[i]) + offset;
  }
  return out;
}

std::vector<Row> LoadRows(const ExpertdTensor& matrix, const std::vector<int64_t>& tokens) {
  std::vector<Row> rows;
  rows.reserve(tokens.size());
  for (const int64_t t : tokens) rows.push_back(LoadRow(Select(matrix, t)));
  return rows;
}

void StoreRows(const ExpertdTensor& matrix, const std::vector<int64_t>& tokens,
               const std::vector<Row>& rows) {
  for (size_t i = 0; i < tokens.size(); ++i) StoreRow(Select(matrix, tokens[i]), rows[i]);
}

double RelativeError(const ExpertdTensor& actual, const ExpertdTensor& expected,
                     TokenSubset tokens) {
  double error = 0;
  double norm = 0;
  for (const int64_t t : ListTokens(tokens, expected.shape[0])) {
    const Row wanted = LoadRow(Select(expected, t));
    Row difference = LoadRow(Select(actual, t));
    AddRow(difference, wanted, -1);
    error += Dot(difference, difference);
    norm += Dot(wanted, wanted);
  }
  if (std::isnan(error)) return std::numeric_limits<double>::infinity();
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace expertd::ops
