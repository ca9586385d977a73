// Device memory, whether private, exported or imported, and pinned host memory. The HIP module
// compiles this too.

#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/runtime/runtime.h"

namespace expertd::cuda {
namespace {

#ifndef __HIP_PLATFORM_AMD__
// Only the driver API can export memory. It is looked up, not linked, so that the
// module loads where there is no driver. Every driver that runs CUDA 12 has these.
struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  // NOLINTBEGIN(bugprone-macro-parentheses)
#define EXPERTD_DRIVER_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(dlsym(library, #name))
  // NOLINTEND(bugprone-macro-parentheses)
  EXPERTD_DRIVER_FUNCTION(cuDeviceGetAttribute);
  EXPERTD_DRIVER_FUNCTION(cuGetErrorString);
  EXPERTD_DRIVER_FUNCTION(cuMemAddressFree);
  EXPERTD_DRIVER_FUNCTION(cuMemAddressReserve);
  EXPERTD_DRIVER_FUNCTION(cuMemCreate);
  EXPERTD_DRIVER_FUNCTION(cuMemExportToShareableHandle);
  EXPERTD_DRIVER_FUNCTION(cuMemGetAllocationGranularity);
  EXPERTD_DRIVER_FUNCTION(cuMemImportFromShareableHandle);
  EXPERTD_DRIVER_FUNCTION(cuMemMap);
  EXPERTD_DRIVER_FUNCTION(cuMemRelease);
  EXPERTD_DRIVER_FUNCTION(cuMemSetAccess);
  EXPERTD_DRIVER_FUNCTION(cuMemUnmap);
#undef EXPERTD_DRIVER_FUNCTION
};
#endif

const Driver& TheDriver() {
  static const Driver driver;
  return driver;
}

void Unmap(void* data, uint64_t bytes) {
  TheDriver().cuMemUnmap(reinterpret_cast<CUdeviceptr>(data), bytes);
  TheDriver().cuMemAddressFree(reinterpret_cast<CUdeviceptr>(data), bytes);
}

// Maps all of `handle`, or leaves nothing behind.
CUresult Map(CUmemGenericAllocationHandle handle, uint64_t bytes, const CUmemAccessDesc& access,
             void*& data) {
  const Driver& driver = TheDriver();
  CUdeviceptr address = {};
  CUresult result = driver.cuMemAddressReserve(&address, bytes, 0, {}, 0);
  if (result != CUDA_SUCCESS) return result;
  data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  result = driver.cuMemMap(address, bytes, 0, handle, 0);
  if (result != CUDA_SUCCESS) {
    driver.cuMemAddressFree(address, bytes);
    return result;
  }
  result = driver.cuMemSetAccess(address, bytes, &access, 1);
  if (result != CUDA_SUCCESS) Unmap(data, bytes);
  return result;
}

CUresult MapAndExport(CUmemGenericAllocationHandle handle, const CUmemLocation& location,
                      ExpertdAllocation& allocation) {
  CUresult result = Map(handle, allocation.bytes, {location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE},
                        allocation.data);
  if (result != CUDA_SUCCESS) return result;
  result = TheDriver().cuMemExportToShareableHandle(&allocation.fd, handle,
                                                    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  if (result == CUDA_SUCCESS) {
    fcntl(allocation.fd, F_SETFD, FD_CLOEXEC);
  } else {
    Unmap(allocation.data, allocation.bytes);
  }
  return result;
}

// `doing` is such as "exporting".
ExpertdCode TranslateDriver(CUresult result, const char* doing, uint64_t bytes,
                            ExpertdError* error) {
  if (result == CUDA_SUCCESS) return EXPERTD_OK;
  const char* text = nullptr;
  TheDriver().cuGetErrorString(result, &text);
  return Fail(
      error, result == CUDA_ERROR_OUT_OF_MEMORY ? EXPERTD_RESOURCE_EXHAUSTED : EXPERTD_INTERNAL,
      "%s %.1f MiB of device memory: %s", doing, bytes / 0x1p20, text ? text : "unknown error");
}

CUresult AllocateExported(int device_index, ExpertdAllocation& allocation) {
  const Driver& driver = TheDriver();
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device_index;
  size_t granularity = 0;
  CUresult result = driver.cuMemGetAllocationGranularity(&granularity, &properties,
                                                         CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  if (result != CUDA_SUCCESS) return result;
  allocation.bytes = RoundUp(allocation.bytes, granularity);

  CUmemGenericAllocationHandle handle;
  result = driver.cuMemCreate(&handle, allocation.bytes, &properties, 0);
  if (result != CUDA_SUCCESS) return result;
  result = MapAndExport(handle, properties.location, allocation);
  driver.cuMemRelease(handle);  // The mapping and the descriptor keep the memory.
  return result;
}

ExpertdCode Allocate(ExpertdDevice* device, uint64_t bytes, int32_t exported,
                     ExpertdAllocation* allocation, ExpertdError* error) {
  if (bytes > device->properties.totalGlobalMem) {
    return Fail(error, EXPERTD_RESOURCE_EXHAUSTED, "%.1f MiB is more than the device's %.1f MiB",
                bytes / 0x1p20, device->properties.totalGlobalMem / 0x1p20);
  }
  EXPERTD_CUDA_TRY(cudaSetDevice(device->index));
  allocation->bytes = std::max<uint64_t>(bytes, 1);
  allocation->fd = -1;
  if (!exported) {
    EXPERTD_CUDA_TRY(cudaMalloc(&allocation->data, allocation->bytes));
    return EXPERTD_OK;
  }
  return TranslateDriver(AllocateExported(device->index, *allocation), "exporting", bytes, error);
}

void Release(ExpertdDevice* device, const ExpertdAllocation* allocation) {
  cudaSetDevice(device->index);
  if (allocation->fd < 0) {
    cudaFree(allocation->data);
    return;
  }
  Unmap(allocation->data, allocation->bytes);
  close(allocation->fd);
}

#ifndef __HIP_PLATFORM_AMD__
ExpertdCode MapMemory(ExpertdDevice* device, int32_t fd, uint64_t bytes, void** data,
                      ExpertdError* error) {
  EXPERTD_CUDA_TRY(cudaSetDevice(device->index));
  CUmemGenericAllocationHandle handle;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the descriptor itself is the pointer.
  void* const descriptor = reinterpret_cast<void*>(intptr_t{fd});
  CUresult result = TheDriver().cuMemImportFromShareableHandle(
      &handle, descriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  if (result != CUDA_SUCCESS) return TranslateDriver(result, "importing", bytes, error);
  const CUmemLocation location{CU_MEM_LOCATION_TYPE_DEVICE, device->index};
  result = Map(handle, bytes, {location, CU_MEM_ACCESS_FLAGS_PROT_READ}, *data);
  TheDriver().cuMemRelease(handle);  // The mapping keeps the memory.
  return TranslateDriver(result, "mapping", bytes, error);
}
#endif

// CUDA registers a range once for all GPUs, so their pins are counted. The map is never destroyed,
// since a frontend's static client may unpin after this module's statics have gone.
std::mutex pins_mutex;
std::map<void*, int>& pins = *new std::map<void*, int>;

ExpertdCode Pin(ExpertdDevice* device, void* data, uint64_t bytes, ExpertdError* error) {
  const std::lock_guard lock(pins_mutex);
  if (!pins.contains(data)) {
    EXPERTD_CUDA_TRY(cudaSetDevice(device->index));
    EXPERTD_CUDA_TRY(
        cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped));
  }
  ++pins[data];
  return EXPERTD_OK;
}

void Unpin(ExpertdDevice* device, void* data) {
  const std::lock_guard lock(pins_mutex);
  if (--pins[data] > 0) return;
  pins.erase(data);
  cudaSetDevice(device->index);
  cudaHostUnregister(data);
}

}  // namespace

#ifndef __HIP_PLATFORM_AMD__
bool CanExport(int device_index) {
  int supported = 0;
  TheDriver().cuDeviceGetAttribute(
      &supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device_index);
  return supported != 0;
}

void AddMemoryFunctions(ExpertdSharing& sharing) {
  sharing.map_memory = MapMemory;
  sharing.unmap_memory = [](ExpertdDevice* device, void* data, uint64_t bytes) {
    cudaSetDevice(device->index);
    Unmap(data, bytes);
  };
}
#endif

void AddMemoryFunctions(ExpertdModule& module) {
  module.allocate = Allocate;
  module.release = Release;
  module.pin = Pin;
  module.unpin = Unpin;
}

}  // namespace expertd::cuda
