// Copies an expert's matrices into panels: see packed_matrix.h.

#ifndef EXPERTD_KERNELS_CPU_MOE_PACK_H_
#define EXPERTD_KERNELS_CPU_MOE_PACK_H_

#include <cstdint>

#include "kernels/abi/base/experts.h"
#include "kernels/abi/base/types.h"
#include "kernels/cpu/moe/packed_matrix.h"

namespace expertd::cpu {

// `matrix.outputs` columns of one panel.
struct PanelPart {
  const PackedMatrix& matrix;
  int64_t expert;
  int64_t panel;
  int64_t first_column;
};

// Fills `part` from the rows of `source` that belong to its panel.
void Pack(const ExpertdExpertsSpec& spec, const PanelKernel& kernel,
          const ExpertdMatrixSource& source, const PanelPart& part);

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_MOE_PACK_H_
