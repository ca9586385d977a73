// The host memory that inline tensors take.

#ifndef EXPERTD_SERVICE_HANDLERS_INLINE_MEMORY_H_
#define EXPERTD_SERVICE_HANDLERS_INLINE_MEMORY_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "service/handlers/daemon.h"

namespace expertd::service {

// Counts a request or a reply against the limits, and refuses it if the host has no room for it.
absl::StatusOr<Charge> AdmitInline(const Daemon& daemon, Lease& lease, absl::string_view what,
                                   uint64_t bytes);

// All that has been admitted since the start.
uint64_t InlineBytesAdmitted();

// `bytes` resident bytes for a tensor's data. They are zeros, except that they may be left from an
// earlier call of the lease numbered `heir`, if that is not 0.
absl::StatusOr<std::unique_ptr<std::string>> NewInlineBuffer(absl::string_view what, uint64_t bytes,
                                                             uint64_t heir);

// A large one that may hold anyone's data, so all of it must be written before it is recycled.
absl::StatusOr<std::unique_ptr<std::string>> NewUnsetInlineBuffer(absl::string_view what,
                                                                  uint64_t bytes, uint64_t owner);

// For one that holds data of the lease numbered `owner`.
void RecycleInlineBuffer(std::unique_ptr<std::string> buffer, uint64_t owner);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_INLINE_MEMORY_H_
