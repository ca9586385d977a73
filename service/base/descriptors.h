// Keeping some of the process's file descriptors free, whatever clients ask for.
//
// The kernel always gives out the lowest free number. So a descriptor's number tells how full the
// table is, counting those of gRPC and the drivers too, and the highest numbers are the reserve.

#ifndef EXPERTD_SERVICE_BASE_DESCRIPTORS_H_
#define EXPERTD_SERVICE_BASE_DESCRIPTORS_H_

#include <cstdint>

#include "absl/status/status.h"

namespace expertd::service {

// Raises RLIMIT_NOFILE to its hard limit.
void RaiseDescriptorLimit();
uint64_t DescriptorLimit();

// How many are kept for health checks, metrics, ticket connections and files that are read briefly.
uint64_t DescriptorReserve();

// For a new descriptor that a client would keep open: RESOURCE_EXHAUSTED if it is in the reserve.
absl::Status CheckOutsideReserve(int fd);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_DESCRIPTORS_H_
