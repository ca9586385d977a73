// If icpx builds this, it takes the module's options and this machine's standard library.

#include <span>
#include <sycl/sycl.hpp>

void Launch(sycl::queue& queue, std::span<float> out) {
  queue.single_task([data = out.data()] { data[0] /= data[1]; });
}
