// A stand-in for a GPU that this machine lacks, so that --describe can run the real planner for it.

#ifndef EXPERTD_SERVICE_MAIN_STATED_GPU_H_
#define EXPERTD_SERVICE_MAIN_STATED_GPU_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "service/device/device.h"

namespace expertd::service {

// `name` is such as cuda:0. The device has no memory and runs nothing: it only says what layers
// would take, for which it estimates the kernels' scratch.
absl::StatusOr<std::unique_ptr<Device>> OpenStatedGpu(absl::string_view name);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_STATED_GPU_H_
