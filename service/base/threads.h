// Starting threads, which can fail, as under a cgroup's pids.max.

#ifndef EXPERTD_SERVICE_BASE_THREADS_H_
#define EXPERTD_SERVICE_BASE_THREADS_H_

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "common/start_thread.h"

namespace expertd::service {

// Whether `count` more threads can run at once. Call it before a library that aborts, hangs or
// gives no reason when it cannot start its own.
absl::Status CheckThreadsCanStart(absl::string_view purpose, int count);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_THREADS_H_
