// Whether the machine has a GPU, asked without the kernel modules, which may be absent or too new
// for the driver.

#ifndef EXPERTD_SERVICE_MAIN_GPU_PRESENCE_H_
#define EXPERTD_SERVICE_MAIN_GPU_PRESENCE_H_

#include <string>
#include <vector>

namespace expertd::service {

// Whether NVIDIA's driver shows this process a GPU, or fails for another cause than having none.
bool NvidiaDriverHasGpu();

// The kinds, "cuda" and "hip", whose vendors have a GPU on the PCI bus. That does not show that
// this process is meant to have one: a container sees the whole bus.
std::vector<std::string> GpuKindsOnBus();

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_GPU_PRESENCE_H_
