// An expert's matrices in float64, whatever format they are stored in.

#ifndef EXPERTD_KERNELS_REFERENCE_WEIGHTS_H_
#define EXPERTD_KERNELS_REFERENCE_WEIGHTS_H_

#include <cstdint>

#include "kernels/abi/base/experts.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {

// What the matrix's row `n` stands for, exactly.
Row LoadWeights(const ExpertdExpertsSpec& spec, const ExpertdMatrixSource& matrix, int64_t n);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_WEIGHTS_H_
