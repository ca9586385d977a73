// The few entry points of CUDA's driver that the client uses. They are found at run time,
// so the client builds without a toolkit and runs without a driver.

#ifndef EXPERTD_CLIENT_CPP_CUDA_CUDA_DRIVER_H_
#define EXPERTD_CLIENT_CPP_CUDA_CUDA_DRIVER_H_

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace expertd {
inline namespace api {

// Each function returns a CUresult. Devices are ints, contexts and streams are pointers,
// and device addresses and allocation handles have 64 bits.
struct CudaDriver {
  struct Uuid {
    char bytes[16];
  };
  // CUmemAccessDesc, for reading and writing by one device.
  struct Access {
    int location_type = 1;  // CU_MEM_LOCATION_TYPE_DEVICE
    int ordinal = 0;
    int flags = 3;  // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
  };
  // CUlaunchAttribute
  struct LaunchAttribute {
    int id;
    alignas(8) unsigned value[16];
  };
  // CUlaunchConfig
  struct LaunchConfig {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    LaunchAttribute* attributes;
    unsigned attribute_count;
  };
  static constexpr int kCluster = 4;              // CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
  static constexpr int kOverlapsPredecessor = 6;  // ..._PROGRAMMATIC_STREAM_SERIALIZATION

  static constexpr int kGeneration = 75;          // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
  static constexpr int kPosixDescriptor = 1;      // CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
  static constexpr int kMpsEnabled = 133;         // CU_DEVICE_ATTRIBUTE_MPS_ENABLED
  static constexpr int kRelaxedCapture = 2;       // CU_STREAM_CAPTURE_MODE_RELAXED
  static constexpr int kCaptureActive = 1;        // CU_STREAM_CAPTURE_STATUS_ACTIVE
  static constexpr int kAlreadyRegistered = 712;  // CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
  static constexpr unsigned kPortable = 1;        // CU_MEMHOSTREGISTER_PORTABLE
  static constexpr unsigned kDeviceMap = 2;       // CU_MEMHOSTREGISTER_DEVICEMAP
  static constexpr unsigned kWaitForAny = 2;      // CU_STREAM_WAIT_VALUE_AND
  static constexpr unsigned kNoTiming = 2;        // CU_EVENT_DISABLE_TIMING
  static constexpr unsigned kNoSync = 1;          // CU_USER_OBJECT_NO_DESTRUCTOR_SYNC

  // Loaded and initialised once.
  static absl::StatusOr<const CudaDriver*> Get();

  // OK for CUDA_SUCCESS, else an error that names `call`.
  absl::Status Check(int result, const char* call) const;

  int (*init)(unsigned flags);
  int (*get_error_string)(int result, const char** text);
  int (*device_get_count)(int* count);
  int (*device_get)(int* device, int ordinal);
  int (*device_get_uuid)(Uuid* uuid, int device);
  int (*primary_context_retain)(void** context, int device);
  int (*primary_context_release)(int device);
  int (*context_push)(void* context);
  int (*context_pop)(void** context);
  int (*context_synchronize)();
  int (*stream_synchronize)(void* stream);
  int (*import_handle)(uint64_t* handle, void* descriptor, int type);
  int (*release_handle)(uint64_t handle);
  int (*address_reserve)(uint64_t* address, size_t bytes, size_t alignment, uint64_t hint,
                         uint64_t flags);
  int (*address_free)(uint64_t address, size_t bytes);
  int (*map)(uint64_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags);
  int (*unmap)(uint64_t address, size_t bytes);
  int (*set_access)(uint64_t address, size_t bytes, const Access* access, size_t count);

  int (*device_get_attribute)(int* value, int attribute, int device);
  int (*host_register)(void* data, size_t bytes, unsigned flags);
  int (*host_unregister)(void* data);
  int (*host_device_pointer)(uint64_t* address, void* data, unsigned flags);
  int (*module_load)(void** module, const void* image);
  int (*module_unload)(void* module);
  int (*module_get_function)(void** function, void* module, const char* name);
  int (*launch)(const LaunchConfig* config, void* function, void** parameters, void** extra);
  int (*largest_cluster)(int* blocks, void* function, const LaunchConfig* config);
  int (*copy)(uint64_t to, uint64_t from, size_t bytes, void* stream);
  int (*allocate_async)(void** data, size_t bytes, void* stream);
  int (*free_async)(void* data, void* stream);
  int (*stream_wait)(void* stream, uint64_t address, uint64_t value, unsigned flags);
  int (*stream_get_id)(void* stream, uint64_t* id);
  int (*stream_is_capturing)(void* stream, int* status);
  int (*capture_info)(void* stream, int* status, uint64_t* id, void** graph, void* dependencies,
                      size_t* count);
  int (*event_create)(void** event, unsigned flags);
  int (*event_destroy)(void* event);
  int (*event_record)(void* event, void* stream);
  int (*event_query)(void* event);
  int (*exchange_capture_mode)(int* mode);
  int (*user_object_create)(void** object, void* data, void (*destroy)(void*), unsigned references,
                            unsigned flags);
  int (*user_object_release)(void* object, unsigned references);
  int (*graph_retain)(void* graph, void* object, unsigned references, unsigned flags);
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_CUDA_CUDA_DRIVER_H_
