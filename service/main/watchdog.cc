#include "service/main/watchdog.h"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "service/base/spare_buffers.h"
#include "service/base/threads.h"
#include "service/main/heap.h"

namespace expertd::service {
namespace {

// Runs `check` until it fails.
absl::StatusOr<std::jthread> Every(std::chrono::milliseconds period,
                                   std::function<absl::Status()> check, OnFailure on_failure) {
  return StartThread(
      "a watchdog", [period, check = std::move(check),
                     on_failure = std::move(on_failure)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any stopped;
        while (!stopped.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
          if (const absl::Status status = check(); !status.ok()) return on_failure(status);
        }
      });
}

}  // namespace

absl::StatusOr<std::jthread> StartWatchdog(Daemon& daemon, std::chrono::seconds limit,
                                           OnFailure on_stuck) {
  const auto check = [&daemon, limit, heap = HeapTrimmer()]() mutable {
    daemon.leases.EndExpired();
    daemon.tickets.EndExpired();
    daemon.lingering_pages.Sweep();
    FreeSpareBuffers(std::chrono::seconds(2));
    heap.Tick();
    for (const std::unique_ptr<DeviceQueue>& queue : daemon.queues) {
      if (limit.count() == 0 || queue->busy_since() > Clock::now() - limit) continue;
      return absl::UnavailableError(absl::StrCat(queue->device().name(),
                                                 " has made no progress in ", limit.count(),
                                                 " s (--stuck_seconds)"));
    }
    return absl::OkStatus();
  };
  return Every(std::chrono::milliseconds(500), check, std::move(on_stuck));
}

absl::StatusOr<std::jthread> WatchIdleDevices(Daemon& daemon, OnFailure on_lost) {
  const auto check = [&daemon] {
    for (const std::unique_ptr<DeviceQueue>& queue : daemon.queues) {
      const Device& device = queue->device();
      if (device.is_host() || queue->busy_since() != Clock::time_point::max()) continue;
      const absl::Status status = device.FreeBytes().status();
      if (status.ok()) continue;
      return absl::UnavailableError(absl::StrCat(device.name(), " has failed: ", status.message()));
    }
    return absl::OkStatus();
  };
  return Every(std::chrono::seconds(2), check, std::move(on_lost));
}

}  // namespace expertd::service
