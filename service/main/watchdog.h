// The threads that notice what does not happen.

#ifndef EXPERTD_SERVICE_MAIN_WATCHDOG_H_
#define EXPERTD_SERVICE_MAIN_WATCHDOG_H_

#include <chrono>
#include <functional>
#include <stop_token>
#include <thread>

#include "absl/status/statusor.h"
#include "service/handlers/daemon.h"

namespace expertd::service {

using OnFailure = std::function<void(const absl::Status&)>;

// For both, the daemon's queues have been started, and outlive the result.

// Ends the leases and tickets whose time has passed, returns idle memory, and calls `on_stuck` if a
// device has been at one batch for `limit`, unless that is 0.
absl::StatusOr<std::jthread> StartWatchdog(Daemon& daemon, std::chrono::seconds limit,
                                           OnFailure on_stuck);

// Notices a GPU that fails between calls. It has a thread of its own, as a driver may block it.
absl::StatusOr<std::jthread> WatchIdleDevices(Daemon& daemon, OnFailure on_lost);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_WATCHDOG_H_
