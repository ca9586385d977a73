// Copying strided tensors between the host and a device.

#ifndef EXPERTD_SERVICE_DEVICE_STAGING_H_
#define EXPERTD_SERVICE_DEVICE_STAGING_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/abi/base/types.h"
#include "service/device/device.h"

namespace expertd::service {

struct StagedLayout {
  ExpertdTensor view;  // Without data.
  uint64_t bytes;
};

// For a copy of a valid tensor, in the fewest bytes: row-major if the tensor has gaps, and else
// with its own strides, so that a broadcast is not spelled out.
StagedLayout LayOutCopy(const ExpertdTensor& tensor);

// Enqueues a copy, in either direction, between a tensor and its LayOutCopy. Gaps in `to` are
// not written.
absl::Status CopyTensor(Stream& stream, const ExpertdTensor& to, const ExpertdTensor& from);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_DEVICE_STAGING_H_
