// Callers name pinned host memory by its host address. Under WSL2 a GPU sees it at another one, its
// device pointer. There the module's table is wrapped in one that translates those addresses.

#ifndef EXPERTD_KERNELS_GPU_CUDA_DEVICE_POINTERS_H_
#define EXPERTD_KERNELS_GPU_CUDA_DEVICE_POINTERS_H_

#include "kernels/abi/module.h"

namespace expertd::cuda {

// Whether this process's table is wrapped.
bool UsesDevicePointers();

// Gives the address at which kernels find pinned memory, and leaves any other address as it is.
using DevicePointerFunction = void* (*)(void* address);

// `module`, with each pinned address that a kernel follows translated. Call it once in a process.
//
// The result has no signals and no graphs: with those, a kernel follows the address of a failure
// flag that it reads from a status record, which the host follows too. It also has no Router.
ExpertdModule WithDevicePointers(const ExpertdModule& module, DevicePointerFunction translate);

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_CUDA_DEVICE_POINTERS_H_
