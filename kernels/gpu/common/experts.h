// Resident weights of the HIP and XPU modules, kept with the module's own memory and streams.

#ifndef EXPERTD_KERNELS_GPU_COMMON_EXPERTS_H_
#define EXPERTD_KERNELS_GPU_COMMON_EXPERTS_H_

#include "kernels/abi/module.h"
#include "kernels/gpu/portable/moe/row_weights.h"

struct ExpertdExperts {
  ExpertdDevice* device;
  ExpertdExpertsSpec spec;
  ExpertdAllocation memory;  // Holds all the records.
  expertd::portable::RowWeights gate_up;
  expertd::portable::RowWeights down;
};

namespace expertd::gpu {

void AddExpertsFunctions(ExpertdModule& module);

}  // namespace expertd::gpu

#endif  // EXPERTD_KERNELS_GPU_COMMON_EXPERTS_H_
