// A GPU's resident weights: images, kept with the module's own memory and streams.

#ifndef EXPERTD_KERNELS_GPU_COMMON_EXPERTS_H_
#define EXPERTD_KERNELS_GPU_COMMON_EXPERTS_H_

#include "kernels/abi/base/image.h"
#include "kernels/abi/module.h"

struct ExpertdExperts {
  ExpertdDevice* device;
  ExpertdExpertsSpec spec;
  expertd::ImageMatrix gate_up;
  expertd::ImageMatrix down;
  ExpertdAllocation memory;  // Null if the images lie in borrowed memory.
};

namespace expertd::gpu {

void AddExpertsFunctions(ExpertdModule& module);

}  // namespace expertd::gpu

#endif  // EXPERTD_KERNELS_GPU_COMMON_EXPERTS_H_
