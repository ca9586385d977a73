// Finding, opening and describing AMD's GPUs. It takes the place of kernels/gpu/cuda/device.cc
// beside the memory and stream code of that folder.

#include "kernels/gpu/common/device.h"

#include <cstdio>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/common/self_check.h"
#include "kernels/gpu/runtime/runtime.h"

namespace expertd::hip {
namespace {

struct Device : ExpertdDevice {
  std::string target;  // "gfx942"
  gpu::Traits traits;
};

std::vector<const void*>& Functions() {
  static std::vector<const void*> functions;
  return functions;
}

// As matrix_units.h has them.
std::string_view MatrixUnitOf(std::string_view target) {
  if (target == "gfx90a" || target == "gfx942" || target == "gfx950") return "mfma";
  return target.starts_with("gfx11") ? "wmma" : "";
}

ExpertdCode CountDevices(int32_t* count, ExpertdError* error) {
  const hipError_t result = hipGetDeviceCount(count);
  if (result == hipSuccess) return EXPERTD_OK;
  *count = 0;
  return Fail(error, EXPERTD_UNAVAILABLE, "HIP finds no AMD GPU: %s", hipGetErrorName(result));
}

// No attribute tells this in every release.
bool ExportsMemory(Device& device) {
  ExpertdAllocation trial = {};
  ExpertdError ignored;
  if (gpu::ThisModule().allocate(&device, 1, 1, &trial, &ignored) != EXPERTD_OK) return false;
  gpu::ThisModule().release(&device, &trial);
  return trial.fd >= 0;
}

ExpertdCode OpenDevice(int32_t index, const ExpertdDeviceOptions* /*options*/,
                       ExpertdDevice** opened, ExpertdError* error) {
  auto device = std::make_unique<Device>();
  device->index = index;
  EXPERTD_CUDA_TRY(hipSetDevice(index));
  EXPERTD_CUDA_TRY(hipGetDeviceProperties(&device->properties, index));
  // Features follow the name: "gfx942:sramecc+:xnack-".
  const char* const name = device->properties.gcnArchName;
  device->target.assign(name, std::strcspn(name, ":"));
  // Asked for code that it lacks, HIP may abort.
  if (std::strstr(" " EXPERTD_HIP_TARGETS " ", (" " + device->target + " ").c_str()) == nullptr) {
    return Fail(error, EXPERTD_UNAVAILABLE,
                "this build has no code for %s; add it to EXPERTD_HIP_ARCHITECTURES",
                device->target.c_str());
  }
  device->traits = {device->properties.warpSize, MatrixUnitOf(device->target)};
  // HIP otherwise loads each function at its first launch.
  for (const void* function : Functions()) {
    hipFuncAttributes attributes;
    EXPERTD_CUDA_TRY(hipFuncGetAttributes(&attributes, function));
  }
  device->can_export = ExportsMemory(*device);
  const ExpertdCode code = gpu::CheckMatrixKernels(device.get(), device->traits, error);
  if (code == EXPERTD_OK) *opened = device.release();
  return code;
}

ExpertdCode DescribeDevice(ExpertdDevice* device, ExpertdDeviceInfo* info, ExpertdError* error) {
  hipDevice_t handle;
  hipUUID uuid;
  EXPERTD_CUDA_TRY(hipSetDevice(device->index));
  EXPERTD_CUDA_TRY(hipMemGetInfo(&info->free_bytes, &info->total_bytes));
  EXPERTD_CUDA_TRY(hipDeviceGet(&handle, device->index));
  EXPERTD_CUDA_TRY(hipDeviceGetUuid(&uuid, handle));
  std::memcpy(info->uuid, uuid.bytes, sizeof info->uuid);
  std::snprintf(info->description, sizeof info->description, "%.127s", device->properties.name);
  std::snprintf(info->isa, sizeof info->isa, "%s", static_cast<Device*>(device)->target.c_str());
  info->compute_units = device->properties.multiProcessorCount;
  info->host_memory = false;
  info->can_export = device->can_export;
  return EXPERTD_OK;
}

}  // namespace
}  // namespace expertd::hip

namespace expertd::cuda {

ExpertdCode Translate(hipError_t result, const char* what, ExpertdError* error) {
  if (result == hipSuccess) return EXPERTD_OK;
  return Fail(error, result == hipErrorOutOfMemory ? EXPERTD_RESOURCE_EXHAUSTED : EXPERTD_INTERNAL,
              "%s: %s (HIP error %d)", what, hipGetErrorString(result), static_cast<int>(result));
}

bool PreloadAtOpen(const void* function) {
  hip::Functions().push_back(function);
  return true;
}

void AddDeviceFunctions(ExpertdModule& module) {
  module.count_devices = hip::CountDevices;
  module.open_device = hip::OpenDevice;
  module.close_device = [](ExpertdDevice* device) { delete static_cast<hip::Device*>(device); };
  module.describe_device = hip::DescribeDevice;
}

}  // namespace expertd::cuda

const expertd::gpu::Traits& expertd::gpu::TraitsOf(const ExpertdDevice& device) {
  return static_cast<const hip::Device&>(device).traits;
}
