// HIP's virtual memory under the names of CUDA's driver, for kernels/gpu/runtime/memory.cc.

#ifndef EXPERTD_KERNELS_GPU_HIP_AS_CUDA_CUDA_H_
#define EXPERTD_KERNELS_GPU_HIP_AS_CUDA_CUDA_H_

#include <hip/hip_runtime_api.h>

#define CU_MEM_ACCESS_FLAGS_PROT_READWRITE hipMemAccessFlagsProtReadWrite
#define CU_MEM_ALLOC_GRANULARITY_MINIMUM hipMemAllocationGranularityMinimum
#define CU_MEM_ALLOCATION_TYPE_PINNED hipMemAllocationTypePinned
#define CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR hipMemHandleTypePosixFileDescriptor
#define CU_MEM_LOCATION_TYPE_DEVICE hipMemLocationTypeDevice
#define CUDA_ERROR_OUT_OF_MEMORY hipErrorOutOfMemory
#define CUDA_SUCCESS hipSuccess
#define CUdeviceptr hipDeviceptr_t
#define CUmemAccessDesc hipMemAccessDesc
#define CUmemAllocationProp hipMemAllocationProp
#define CUmemGenericAllocationHandle hipMemGenericAllocationHandle_t
#define CUmemLocation hipMemLocation
#define CUresult hipError_t
#define requestedHandleTypes requestedHandleType

namespace expertd::cuda {

// These are part of HIP's runtime, so nothing is looked up.
struct Driver {
  static constexpr auto cuMemAddressFree = hipMemAddressFree;
  static constexpr auto cuMemAddressReserve = hipMemAddressReserve;
  static constexpr auto cuMemCreate = hipMemCreate;
  static constexpr auto cuMemExportToShareableHandle = hipMemExportToShareableHandle;
  static constexpr auto cuMemGetAllocationGranularity = hipMemGetAllocationGranularity;
  static constexpr auto cuMemMap = hipMemMap;
  static constexpr auto cuMemRelease = hipMemRelease;
  static constexpr auto cuMemSetAccess = hipMemSetAccess;
  static constexpr auto cuMemUnmap = hipMemUnmap;

  static void cuGetErrorString(hipError_t result, const char** text) {
    *text = hipGetErrorString(result);
  }
};

}  // namespace expertd::cuda

#endif  // EXPERTD_KERNELS_GPU_HIP_AS_CUDA_CUDA_H_
