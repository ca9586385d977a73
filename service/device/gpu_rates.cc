#include "service/device/gpu_rates.h"

#include <algorithm>
#include <chrono>

#include "service/base/host_memory.h"
#include "service/base/status.h"

namespace expertd::service {
namespace {

constexpr uint64_t kMostBytes = 256 << 20;  // Of one copy within the GPU: past any L2.
constexpr uint64_t kMostLinkBytes = 16 << 20;
constexpr uint64_t kPage = 64 << 10;

absl::StatusOr<double> BytesPerSecond(Stream& stream, void* to, const void* from, uint64_t bytes) {
  constexpr int kTries = 4;
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int i = 0; i < kTries; ++i) {
    const auto began = std::chrono::steady_clock::now();
    EXPERTD_RETURN_IF_ERROR(stream.Copy(to, from, bytes));
    EXPERTD_RETURN_IF_ERROR(stream.Synchronize());
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - began);
  }
  return bytes / best.count();
}

}  // namespace

absl::StatusOr<GpuRates> MeasureGpuRates(Device& gpu, uint64_t room) {
  const uint64_t bytes = std::clamp(room / 2 / kPage * kPage, kPage, kMostBytes);
  const uint64_t link_bytes = std::min(bytes, kMostLinkBytes);
  EXPERTD_ASSIGN_OR_RETURN(const Buffer memory, gpu.Allocate(2 * bytes));
  EXPERTD_ASSIGN_OR_RETURN(const HostPages pages, AllocateHostPages("timing a GPU", link_bytes));
  EXPERTD_ASSIGN_OR_RETURN(const Pinning pinning, gpu.Pin(pages.get(), link_bytes));
  EXPERTD_ASSIGN_OR_RETURN(Stream stream, gpu.CreateStream());
  EXPERTD_ASSIGN_OR_RETURN(const double within,
                           BytesPerSecond(stream, memory.data() + bytes, memory.data(), bytes));
  EXPERTD_ASSIGN_OR_RETURN(const double link,
                           BytesPerSecond(stream, memory.data(), pages.get(), link_bytes));
  return GpuRates{2 * within, link};  // A copy reads each byte and writes it.
}

}  // namespace expertd::service
