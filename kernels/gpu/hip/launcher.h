// The Launcher of kernels/gpu/portable/base/wave.h, and the target of
// kernels/gpu/common/kernel_table.h.

#ifndef EXPERTD_KERNELS_GPU_HIP_LAUNCHER_H_
#define EXPERTD_KERNELS_GPU_HIP_LAUNCHER_H_

#include <algorithm>
#include <cstdint>

#include "kernels/gpu/common/device.h"
#include "kernels/gpu/hip/wave.h"
#include "kernels/gpu/runtime/runtime.h"

namespace expertd::hip {

// The host learns a device's width only when it opens, so each body has a function for either.
// The one that does not fit a target is empty there.
template <int kWidth, typename Body>
__global__ __launch_bounds__(Body::kThreads) void RunBody([[maybe_unused]] const Body body,
                                                          [[maybe_unused]] const GridPart part) {
#ifdef __HIP_DEVICE_COMPILE__
  if constexpr (kWidth == EXPERTD_HIP_WIDTH) {
    __shared__ typename Body::Local local;
    body(Wave<kWidth>{.part = part}, local);
  }
#endif
}

template <int kLanes>
class Launcher {
 public:
  static constexpr int kWidth = kLanes;

  explicit Launcher(ExpertdStream& stream)
      : stream_(stream), result_(hipSetDevice(stream.device->index)) {}

  int compute_units() const { return stream_.device->properties.multiProcessorCount; }
  hipError_t result() const { return result_; }

  template <typename Body>
  void Run(int64_t blocks, Body body) {
    static_cast<void>(kPreloaded<Body>);
    if (blocks > INT32_MAX) result_ = hipErrorInvalidConfiguration;
    if (result_ == hipSuccess && !cuda::PassPausePoint(stream_)) result_ = hipErrorNotReady;
    // A launch has fewer than 2^32 threads.
    constexpr int64_t kMostBlocks = UINT32_MAX / Body::kThreads;
    for (int64_t first = 0; first < blocks && result_ == hipSuccess; first += kMostBlocks) {
      GridPart part{static_cast<int32_t>(first), static_cast<int32_t>(blocks)};
      void* arguments[] = {&body, &part};
      result_ = hipLaunchKernel(Function<Body>(), dim3(std::min(kMostBlocks, blocks - first)),
                                dim3(Body::kThreads), arguments, 0, stream_.handle);
    }
  }

 private:
  template <typename Body>
  static const void* Function() {
    return reinterpret_cast<const void*>(&RunBody<kWidth, Body>);
  }

  // Initialised when the module loads, for every function that can be launched.
  template <typename Body>
  static inline const bool kPreloaded = cuda::PreloadAtOpen(Function<Body>());

  ExpertdStream& stream_;
  hipError_t result_;
};

struct Target {
  template <typename Work>
  static ExpertdCode Dispatch(ExpertdStream& stream, const char* name, ExpertdError* error,
                              const Work& work) {
    const auto run = [&](auto launcher) {
      work(launcher);
      return cuda::Translate(launcher.result(), name, error);
    };
    return gpu::TraitsOf(*stream.device).width == 64 ? run(Launcher<64>(stream))
                                                     : run(Launcher<32>(stream));
  }
};

}  // namespace expertd::hip

#endif  // EXPERTD_KERNELS_GPU_HIP_LAUNCHER_H_
