// The CUDA module's table.

#include "kernels/abi/module.h"
#include "expertd_abi_hash.h"

#include <unistd.h>

#include <cstdlib>

#include "kernels/gpu/common/device.h"
#include "kernels/gpu/common/experts.h"
#include "kernels/gpu/cuda/device_pointers.h"
#include "kernels/gpu/cuda/kernels.h"
#include "kernels/gpu/runtime/runtime.h"

namespace expertd::cuda {
namespace {

const ExpertdKernel* const* Kernels(ExpertdOp op) {
  static const ExpertdKernel* const kNone[] = {nullptr};
  switch (op) {
    case EXPERTD_OP_PROJECT:
      return ProjectKernels();
#ifdef EXPERTD_HAS_SM90A
    case EXPERTD_OP_ROUTER:
      return RouterKernels();
#endif
    case EXPERTD_OP_FUSED_MOE:
      return FusedMoeKernels();
    default:
      if (const auto* kernels = PlainKernels(op)) return kernels;
      if (const auto* kernels = ScoringKernels(op)) return kernels;
      return kNone;
  }
}

ExpertdSharing MakeSharing() {
  ExpertdSharing sharing{
      .borrow_stream =
          [](ExpertdDevice* device, void* native) {
            return new ExpertdStream{.device = device, .handle = static_cast<cudaStream_t>(native)};
          },
      .return_stream = [](ExpertdStream* stream) { delete stream; },
  };
  AddMemoryFunctions(sharing);
  AddCachedCallFunctions(sharing);
  AddMappedCallFunctions(sharing);
  return sharing;
}

// Null stays null, and device memory keeps its address.
void* DevicePointerOf(void* address) {
  cudaPointerAttributes attributes;
  if (cudaPointerGetAttributes(&attributes, address) == cudaSuccess &&
      attributes.type == cudaMemoryTypeHost) {
    return attributes.devicePointer;
  }
  return address;
}

ExpertdModule MakeModule() {
  static const ExpertdSharing sharing = MakeSharing();
  ExpertdModule module{
      .abi_hash = EXPERTD_ABI_HASH,
      .name = "cuda",
      .kernels = Kernels,
      .sharing = &sharing,
  };
  AddDeviceFunctions(module);
  AddMemoryFunctions(module);
  AddStreamFunctions(module);
  AddReplayFunctions(module);
  AddPeerFunctions(module);
  gpu::AddExpertsFunctions(module);
  return UsesDevicePointers() ? WithDevicePointers(module, DevicePointerOf) : module;
}

}  // namespace

// The table is made before CUDA starts, so WSL2 is known by its GPUs' device file.
bool UsesDevicePointers() {
  static const bool uses =
      access("/dev/dxg", F_OK) == 0 || std::getenv("EXPERTD_CUDA_DEVICE_POINTERS") != nullptr;
  return uses;
}

}  // namespace expertd::cuda

const ExpertdModule& expertd::gpu::ThisModule() {
  static const ExpertdModule module = cuda::MakeModule();
  return module;
}

const ExpertdModule* ExpertdGetModule() { return &expertd::gpu::ThisModule(); }
