// The Launcher of kernels/gpu/portable/base/wave.h, and the target of
// kernels/gpu/common/kernel_table.h.

#ifndef EXPERTD_KERNELS_GPU_XPU_LAUNCHER_H_
#define EXPERTD_KERNELS_GPU_XPU_LAUNCHER_H_

#include <cstdint>
#include <stdexcept>
#include <sycl/sycl.hpp>

#include "kernels/gpu/xpu/runtime.h"
#include "kernels/gpu/xpu/wave.h"

namespace expertd::xpu {

// Run throws what the runtime does.
template <int kLanes>
class Launcher {
 public:
  static constexpr int kWidth = kLanes;

  explicit Launcher(ExpertdStream& stream) : stream_(stream) {}

  int compute_units() const { return stream_.device->compute_units; }

  template <typename Body>
  void Run(int64_t blocks, const Body& body) {
    static_assert(sizeof(Body) <= 2000, "Intel's GPUs take 2 KiB of arguments");
    if (blocks == 0) return;
    if (const ExpertdPacer& pacer = stream_.pacer;
        pacer.pause != nullptr && pacer.pause(pacer.context) != 0)
      throw std::runtime_error("it was stopped");
    stream_.queue.submit([&](sycl::handler& handler) {
      const sycl::local_accessor<typename Body::Local> local(1, handler);
      handler.parallel_for(sycl::nd_range<1>(blocks * Body::kThreads, Body::kThreads),
                           [=](sycl::nd_item<1> item) [[sycl::reqd_sub_group_size(kLanes)]] {
                             body(Wave<kLanes>(item), local[0]);
                           });
    });
  }

 private:
  ExpertdStream& stream_;
};

// For devices that are opened at one of these widths.
template <int... kWidths>
struct Target {
  template <typename Work>
  static ExpertdCode Dispatch(ExpertdStream& stream, const char* name, ExpertdError* error,
                              const Work& work) {
    return Guarded(name, error, [&] {
      const auto run = [&](auto launcher) {
        if (stream.device->traits.width == launcher.kWidth) work(launcher);
      };
      (run(Launcher<kWidths>(stream)), ...);
      return EXPERTD_OK;
    });
  }
};

}  // namespace expertd::xpu

#endif  // EXPERTD_KERNELS_GPU_XPU_LAUNCHER_H_
