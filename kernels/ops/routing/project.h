// The check of Project's arguments.

#ifndef EXPERTD_KERNELS_OPS_ROUTING_PROJECT_H_
#define EXPERTD_KERNELS_OPS_ROUTING_PROJECT_H_

#include "absl/status/status.h"
#include "kernels/abi/ops/project.h"

namespace expertd::ops {

// Reads no data pointer.
absl::Status Check(const ExpertdProjectArgs& args);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_OPS_ROUTING_PROJECT_H_
