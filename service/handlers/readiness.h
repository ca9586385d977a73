// What comes between loading and serving.

#ifndef EXPERTD_SERVICE_HANDLERS_READINESS_H_
#define EXPERTD_SERVICE_HANDLERS_READINESS_H_

#include "absl/status/status.h"
#include "service/handlers/daemon.h"

namespace expertd::service {

// Runs a kernel on each device, by the path of a client's call, and checks its result.
absl::Status ProbeDevices(Daemon& daemon);

// Adds the gauges to the daemon's metrics.
void WatchDaemon(Daemon& daemon);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_READINESS_H_
