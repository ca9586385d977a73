// What comes between loading and serving.

#ifndef EXPERTD_SERVICE_HANDLERS_READINESS_H_
#define EXPERTD_SERVICE_HANDLERS_READINESS_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "service/handlers/daemon.h"

namespace expertd::service {

// Runs a kernel on each device, by the path of a client's call, and checks its result.
absl::Status ProbeDevices(Daemon& daemon);

// Times a layer in host memory both ways, for up to `most` tokens, and returns from how many it is
// faster streamed; none if it never is.
absl::StatusOr<std::optional<int64_t>> MeasureStreaming(Daemon& daemon, int64_t number,
                                                        int64_t most);

// Adds the gauges, and the model's experts, to the daemon's metrics.
void WatchDaemon(Daemon& daemon);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_READINESS_H_
