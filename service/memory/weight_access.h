// Who is handed the daemon's weights. A process that has their descriptor can map them writable.

#ifndef EXPERTD_SERVICE_MEMORY_WEIGHT_ACCESS_H_
#define EXPERTD_SERVICE_MEMORY_WEIGHT_ACCESS_H_

#include <sys/types.h>

#include "absl/status/status.h"

namespace expertd::service {

struct WeightAccess {
  enum class Scope { kOff, kUser, kGroup };

  // For the process at the other end of a Unix socket. `socket` is -1 for any other connection.
  absl::Status Check(int socket) const;

  Scope scope = Scope::kOff;
  gid_t group = -1;  // Of the daemon's sockets.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MEMORY_WEIGHT_ACCESS_H_
