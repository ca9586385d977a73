// Devices and streams: what the module's opaque handles hold.

#ifndef EXPERTD_KERNELS_GPU_RUNTIME_RUNTIME_H_
#define EXPERTD_KERNELS_GPU_RUNTIME_RUNTIME_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <vector>

#include "kernels/abi/module.h"

struct ExpertdDevice {
  int index;
  cudaDeviceProp properties;
  int capability;  // 90 for sm_90; no higher than the options' cap.
  bool can_export;
  bool overlaps_grids;  // Programmatic dependent launch; see launcher.cuh.
};

struct ExpertdStream {
  ExpertdDevice* device;
  cudaStream_t handle;
  uint64_t finished = 0;            // The newest token known to be done.
  std::deque<cudaEvent_t> pending;  // Of the tokens after it, in order.
  std::vector<cudaEvent_t> spare;
  cudaEvent_t followed = nullptr;  // What other streams wait for; made by the first that does.
  ExpertdPacer pacer = {};
  ExpertdGraph* capture = nullptr;  // Between begin_graph and end_graph.
};

namespace expertd::cuda {

// Turns a failure of `what` into a code and a message.
ExpertdCode Translate(cudaError_t result, const char* what, ExpertdError* error);

// Before each grid. False if the launch is to stop.
inline bool PassPausePoint(const ExpertdStream& stream) {
  return stream.pacer.pause == nullptr || stream.pacer.pause(stream.pacer.context) == 0;
}

// For functions that have an `error` to fill.
#define EXPERTD_CUDA_TRY(call)                                      \
  do {                                                              \
    if (const cudaError_t result = (call); result != cudaSuccess) { \
      return ::expertd::cuda::Translate(result, __func__, error);   \
    }                                                               \
  } while (false)

// Adds a __global__ function to those that are loaded when a device opens, if
// the device has code for it. Returns true, to initialise a static with.
bool PreloadAtOpen(const void* function);

// Each fills its part of the module's table.
void AddDeviceFunctions(ExpertdModule& module);
void AddMemoryFunctions(ExpertdModule& module);
void AddStreamFunctions(ExpertdModule& module);
void AddReplayFunctions(ExpertdModule& table);
void AddPeerFunctions(ExpertdModule& table);
void AddMemoryFunctions(ExpertdSharing& sharing);
void AddMappedCallFunctions(ExpertdSharing& sharing);
void AddCachedCallFunctions(ExpertdSharing& sharing);

// Whether the driver can export this device's memory as a descriptor.
bool CanExport(int device_index);

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_RUNTIME_RUNTIME_H_
