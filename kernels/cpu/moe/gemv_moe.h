// FusedMoe for a few tokens on experts' images, which is what a GPU's cache leaves to the CPU.

#ifndef EXPERTD_KERNELS_CPU_MOE_GEMV_MOE_H_
#define EXPERTD_KERNELS_CPU_MOE_GEMV_MOE_H_

#include <cstdint>

#include "kernels/cpu/runtime/ops.h"

namespace expertd::cpu {

// The call's experts must have a GEMV kernel.
uint64_t GemvScratchBytes(const Device& device, const FusedMoeCall& call);
void RunGemv(Device& device, const FusedMoeCall& call, void* scratch);

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_MOE_GEMV_MOE_H_
