// What comes between loading and serving.

#ifndef EXPERTD_SERVICE_HANDLERS_READINESS_H_
#define EXPERTD_SERVICE_HANDLERS_READINESS_H_

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "service/handlers/daemon.h"

namespace expertd::service {

// Runs a kernel on each device, by the path of a client's call, and checks its result.
absl::Status ProbeDevices(Daemon& daemon);

// Times a streamed layer of a model that is not served yet both ways, for up to `most` tokens, and
// returns from how many it is faster streamed; none if it never is.
absl::StatusOr<std::optional<int64_t>> MeasureStreaming(Daemon& daemon, const Model& model,
                                                        int64_t most,
                                                        const std::function<bool()>& cancelled);

// Adds the gauges to the daemon's metrics.
void WatchDaemon(Daemon& daemon);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_READINESS_H_
