#include "client/cpp/cuda/cuda_driver.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace expertd {
inline namespace api {
namespace {

absl::StatusOr<const CudaDriver*> Load() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat("no CUDA driver: ", dlerror()));
  }
  static CudaDriver driver;
  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) missing = name;
  };
  find(driver.init, "cuInit");
  find(driver.get_error_string, "cuGetErrorString");
  find(driver.device_get_count, "cuDeviceGetCount");
  find(driver.device_get, "cuDeviceGet");
  find(driver.device_get_uuid, "cuDeviceGetUuid_v2");
  find(driver.primary_context_retain, "cuDevicePrimaryCtxRetain");
  find(driver.primary_context_release, "cuDevicePrimaryCtxRelease_v2");
  find(driver.context_push, "cuCtxPushCurrent_v2");
  find(driver.context_pop, "cuCtxPopCurrent_v2");
  find(driver.context_synchronize, "cuCtxSynchronize");
  find(driver.stream_synchronize, "cuStreamSynchronize");
  find(driver.import_handle, "cuMemImportFromShareableHandle");
  find(driver.release_handle, "cuMemRelease");
  find(driver.address_reserve, "cuMemAddressReserve");
  find(driver.address_free, "cuMemAddressFree");
  find(driver.map, "cuMemMap");
  find(driver.unmap, "cuMemUnmap");
  find(driver.set_access, "cuMemSetAccess");
  find(driver.device_get_attribute, "cuDeviceGetAttribute");
  find(driver.host_register, "cuMemHostRegister_v2");
  find(driver.host_unregister, "cuMemHostUnregister");
  find(driver.host_device_pointer, "cuMemHostGetDevicePointer_v2");
  find(driver.module_load, "cuModuleLoadData");
  find(driver.module_unload, "cuModuleUnload");
  find(driver.module_get_function, "cuModuleGetFunction");
  find(driver.launch, "cuLaunchKernelEx");
  find(driver.largest_cluster, "cuOccupancyMaxPotentialClusterSize");
  find(driver.copy, "cuMemcpyAsync");
  find(driver.allocate_async, "cuMemAllocAsync");
  find(driver.free_async, "cuMemFreeAsync");
  find(driver.stream_wait, "cuStreamWaitValue64_v2");
  find(driver.stream_get_id, "cuStreamGetId");
  find(driver.stream_is_capturing, "cuStreamIsCapturing");
  find(driver.capture_info, "cuStreamGetCaptureInfo_v2");
  find(driver.event_create, "cuEventCreate");
  find(driver.event_destroy, "cuEventDestroy_v2");
  find(driver.event_record, "cuEventRecord");
  find(driver.event_query, "cuEventQuery");
  find(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  find(driver.user_object_create, "cuUserObjectCreate");
  find(driver.user_object_release, "cuUserObjectRelease");
  find(driver.graph_retain, "cuGraphRetainUserObject");
  if (missing != nullptr) {
    return absl::FailedPreconditionError(absl::StrCat("the CUDA driver lacks ", missing));
  }
  if (absl::Status status = driver.Check(driver.init(0), "cuInit"); !status.ok()) return status;
  return &driver;
}

}  // namespace

absl::StatusOr<const CudaDriver*> CudaDriver::Get() {
  static const auto* const driver = new absl::StatusOr<const CudaDriver*>(Load());
  return *driver;
}

absl::Status CudaDriver::Check(int result, const char* call) const {
  if (result == 0) return absl::OkStatus();
  const char* text = nullptr;
  get_error_string(result, &text);
  constexpr int kOutOfMemory = 2;
  return {result == kOutOfMemory ? absl::StatusCode::kResourceExhausted
                                 : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(call, " failed in the client: ", text == nullptr ? "unknown error" : text,
                       " (", result, ")")};
}

}  // namespace api
}  // namespace expertd
