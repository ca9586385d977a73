// The check of Route's arguments.

#ifndef EXPERTD_KERNELS_OPS_ROUTING_ROUTE_H_
#define EXPERTD_KERNELS_OPS_ROUTING_ROUTE_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/route.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdRouteArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_ROUTING_ROUTE_H_
