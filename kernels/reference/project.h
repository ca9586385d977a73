// Project in float64.

#ifndef EXPERTD_KERNELS_REFERENCE_PROJECT_H_
#define EXPERTD_KERNELS_REFERENCE_PROJECT_H_

#include <vector>

#include "kernels/abi/ops/project.h"
#include "kernels/reference/rows.h"

namespace expertd::ops {

void Reference(const ExpertdProjectArgs& args, TokenSubset tokens = {});

// The rows of `out`, unrounded, one for each of `tokens`.
std::vector<Row> ProjectRows(const ExpertdProjectArgs& args, const std::vector<int64_t>& tokens);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_REFERENCE_PROJECT_H_
