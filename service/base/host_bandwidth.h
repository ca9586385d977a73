// How fast this machine reads its memory.

#ifndef EXPERTD_SERVICE_BASE_HOST_BANDWIDTH_H_
#define EXPERTD_SERVICE_BASE_HOST_BANDWIDTH_H_

#include "absl/status/statusor.h"

namespace expertd::service {

// In bytes a second, with so many threads. It takes 512 MiB for a fraction of a second.
absl::StatusOr<double> MeasureHostBandwidth(int threads);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_HOST_BANDWIDTH_H_
