#include "service/base/host_bandwidth.h"

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <vector>

#include "service/base/host_memory.h"
#include "service/base/status.h"
#include "service/base/threads.h"

namespace expertd::service {

absl::StatusOr<double> MeasureHostBandwidth(int threads) {
  // More than a processor's caches hold. Several passes hide the time that threads take to start.
  constexpr uint64_t kBytes = 512 << 20, kChunk = 2 << 20, kReadBytes = 4 * kBytes;
  EXPERTD_ASSIGN_OR_RETURN(const HostPages zeros,
                           AllocateHostPages("the measurement of bandwidth", kBytes));
  std::atomic<uint64_t> next = 0;
  const auto read = [&] {
    for (uint64_t at = 0; (at = next.fetch_add(kChunk)) < kReadBytes;) {
      // A search that finds nothing is the C library's fastest way to read.
      [[maybe_unused]] const void* volatile found =
          std::memchr(zeros.get() + at % kBytes, 1, kChunk);
    }
  };
  const auto start = std::chrono::steady_clock::now();
  {
    std::vector<std::jthread> readers;
    for (int i = 1; i < threads; ++i) {
      EXPERTD_ASSIGN_OR_RETURN(readers.emplace_back(), StartThread("measuring bandwidth", read));
    }
    read();
  }
  return kReadBytes /
         std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace expertd::service
