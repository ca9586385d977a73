// Rows in float64, which the references compute with, and the measure of a result.
//
// Every reference takes checked arguments whose tensors lie in host memory, and rounds
// once, to its outputs' dtypes: give it f32 outputs to judge a kernel by.

#ifndef EXPERTD_KERNELS_REFERENCE_ROWS_H_
#define EXPERTD_KERNELS_REFERENCE_ROWS_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/abi/base/support.h"
#include "kernels/abi/base/types.h"
#include "kernels/ops/status_record.h"

namespace expertd::ops {

using Row = std::vector<double>;

// The tokens to compute or compare. Empty means all of them.
using TokenSubset = absl::Span<const int64_t>;

std::vector<int64_t> ListTokens(TokenSubset subset, int64_t tokens);

// Of a float tensor of rank 1. An absent one gives an empty row.
Row LoadRow(const ExpertdTensor& vector);
void StoreRow(const ExpertdTensor& vector, const Row& row);

// The rows `tokens` of a float matrix.
std::vector<Row> LoadRows(const ExpertdTensor& matrix, const std::vector<int64_t>& tokens);
void StoreRows(const ExpertdTensor& matrix, const std::vector<int64_t>& tokens,
               const std::vector<Row>& rows);

double Dot(const Row& a, const Row& b);

// sum += weight * row. An empty row adds nothing.
void AddRow(Row& sum, const Row& row, double weight = 1);

// weight [N, H] times each of `rows`, plus bias [N] if it is present.
std::vector<Row> Linear(const ExpertdTensor& weight, const ExpertdTensor& bias,
                        const std::vector<Row>& rows);

// |actual - expected| / |expected| in the Euclidean norm, over rows of two float
// matrices: 0 if they are equal, and infinite if either holds a NaN.
double RelativeError(const ExpertdTensor& actual, const ExpertdTensor& expected,
                     TokenSubset tokens = {});

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_ROWS_H_
