// Timing a GPU's memory and its link to the host.

#ifndef EXPERTD_SERVICE_DEVICE_GPU_RATES_H_
#define EXPERTD_SERVICE_DEVICE_GPU_RATES_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "service/device/device.h"

namespace expertd::service {

struct GpuRates {
  double memory_bytes_per_s = 0;
  double link_bytes_per_s = 0;  // From pinned host memory.
};

// The best of a few copies, in up to `room` bytes of the GPU's memory. Rates compare only if they
// were measured in the same room.
absl::StatusOr<GpuRates> MeasureGpuRates(Device& gpu, uint64_t room);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_DEVICE_GPU_RATES_H_
