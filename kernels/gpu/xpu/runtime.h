// Devices and streams: what the module's opaque handles hold.

#ifndef EXPERTD_KERNELS_GPU_XPU_RUNTIME_H_
#define EXPERTD_KERNELS_GPU_XPU_RUNTIME_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <sycl/sycl.hpp>

#include "kernels/abi/base/support.h"
#include "kernels/gpu/common/device.h"

struct ExpertdDevice {
  sycl::device handle;
  sycl::context context;
  expertd::gpu::Traits traits;
  int compute_units;
  std::atomic<uint64_t> allocated = 0;
};

struct ExpertdStream {
  ExpertdDevice* device;
  std::shared_ptr<std::exception_ptr> fault;  // The first that the queue has reported.
  sycl::queue queue;
  uint64_t finished = 0;            // The newest token known to be done.
  std::deque<sycl::event> pending;  // Of the tokens after it, in order.
  ExpertdPacer pacer = {};
};

namespace expertd::xpu {

// Turns what `work` throws into a code and a message.
template <typename Work>
ExpertdCode Guarded(const char* what, ExpertdError* error, const Work& work) {
  try {
    return work();
  } catch (const sycl::exception& exception) {
    const bool full = exception.code() == sycl::errc::memory_allocation;
    return Fail(error, full ? EXPERTD_RESOURCE_EXHAUSTED : EXPERTD_INTERNAL, "%s: %s", what,
                exception.what());
  } catch (const std::exception& exception) {
    return Fail(error, EXPERTD_INTERNAL, "%s: %s", what, exception.what());
  }
}

// How many devices SYCL offers this module, or EXPERTD_UNAVAILABLE and why there are none.
ExpertdCode CountDevices(int32_t* count, ExpertdError* error);

// Opens one of them for kernels of this width. It uses the matrix unit of `traits`, if any.
ExpertdCode OpenDevice(int32_t index, const gpu::Traits& traits, ExpertdDevice** opened,
                       ExpertdError* error);

// Whether it has the matrix shape of joint_matrix.h.
bool HasJointMatrix(int32_t index);

// A table with all but count_devices, open_device and kernels.
ExpertdModule MakeModule(const char* name);

}  // namespace expertd::xpu

#endif  // EXPERTD_KERNELS_GPU_XPU_RUNTIME_H_
