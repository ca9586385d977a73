// An expert's matrices in float64, whatever format they are stored in.

#ifndef EXPERTD_KERNELS_REFERENCE_WEIGHTS_H_
#define EXPERTD_KERNELS_REFERENCE_WEIGHTS_H_

#include <cstdint>

#include "kernels/abi/base/experts.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {

// What the matrix's row `n` stands for, exactly.
Row LoadWeights(const ExpertdExpertsSpec& spec, const ExpertdMatrixSource& matrix, int64_t n);

// With INT8 activations, so many columns share a scale, in a token and in a row of weights.
inline constexpr int64_t kInt8Group = 256;

// With INT8 activations, what a weight's value is multiplied by to make it a byte, where its scale
// is the largest of its group. 0 for weights that take no such activations.
int Int8Gain(const ExpertdExpertsSpec& spec);

// What the row stands for once its weights are those bytes.
Row LoadWeightsAsInt8(const ExpertdExpertsSpec& spec, const ExpertdMatrixSource& matrix, int64_t n);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_WEIGHTS_H_
