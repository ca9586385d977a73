// What the code in this folder needs from the module that it is linked into.

#ifndef EXPERTD_KERNELS_GPU_COMMON_DEVICE_H_
#define EXPERTD_KERNELS_GPU_COMMON_DEVICE_H_

#include <string>
#include <string_view>

#include "kernels/abi/module.h"

namespace expertd::gpu {

// What decides which kernels a device takes. It is fixed once the device is open.
struct Traits {
  int width;                // Lanes in a wave.
  std::string_view matrix;  // The kName of its matrix unit (see kernel_table.h), or empty.
  // Why the self-check has disabled the matrix kernels of FusedMoe, and of the logits.
  std::string experts_fault;
  std::string logits_fault;
};

// The module defines these.
const Traits& TraitsOf(const ExpertdDevice& device);
const ExpertdModule& ThisModule();

}  // namespace expertd::gpu

#endif  // EXPERTD_KERNELS_GPU_COMMON_DEVICE_H_
