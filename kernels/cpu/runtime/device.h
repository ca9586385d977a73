// What the interface's device and stream handles point to.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_DEVICE_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_DEVICE_H_

#include <chrono>
#include <exception>
#include <utility>
#include <vector>

#include "kernels/abi/base/support.h"
#include "kernels/abi/module.h"
#include "kernels/cpu/runtime/isa.h"
#include "kernels/cpu/runtime/isa_choice.h"
#include "kernels/cpu/runtime/stream.h"
#include "kernels/cpu/runtime/thread_pool.h"

namespace expertd::cpu {

struct Device {
  Device(const char* max_isa, std::vector<Node> nodes, std::chrono::microseconds spin = {})
      : choice(max_isa), isa(choice.ForOtherOps()), pool(std::move(nodes), spin) {}

  const IsaChoice choice;
  const Isa& isa;  // Of everything but the experts' products.
  ThreadPool pool;
};

struct DeviceStream {
  Device& device;
  Stream jobs;
  ExpertdPacer pacer = {};
};

// The handles stay incomplete types, since every module means its own by them.
inline Device& Unwrap(ExpertdDevice* device) { return *reinterpret_cast<Device*>(device); }
inline const Device& Unwrap(const ExpertdDevice* device) {
  return *reinterpret_cast<const Device*>(device);
}
inline DeviceStream& Unwrap(ExpertdStream* stream) {
  return *reinterpret_cast<DeviceStream*>(stream);
}

// Returns body(). The standard library throws when the host runs out of memory or
// threads, and that must not cross the interface.
template <typename Body>
ExpertdCode Guarded(ExpertdError* error, const Body& body) {
  try {
    return body();
  } catch (const std::exception& exception) {
    return Fail(error, EXPERTD_RESOURCE_EXHAUSTED, "the host is out of memory or threads: %s",
                exception.what());
  }
}

// A stream with a pacer runs the job at once, since only the launching thread may pause.
template <typename Job>
ExpertdCode Enqueue(ExpertdStream* handle, const Job& job, ExpertdError* error) {
  return Guarded(error, [&] {
    if (DeviceStream& stream = Unwrap(handle); stream.pacer.pause == nullptr) {
      stream.jobs.Enqueue(job);
    } else {
      const ThreadPool::Pacing pacing(stream.pacer);
      job();
    }
    return EXPERTD_OK;
  });
}

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_DEVICE_H_
