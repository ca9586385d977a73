// Starting threads, which can fail, as under a cgroup's pids.max.

#ifndef EXPERTD_SERVICE_BASE_THREADS_H_
#define EXPERTD_SERVICE_BASE_THREADS_H_

#include <system_error>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace expertd::service {

absl::Status NoThread(absl::string_view purpose, const std::system_error& error);

// `purpose` completes "a thread for". The other arguments are std::jthread's.
template <typename... Arguments>
absl::StatusOr<std::jthread> StartThread(absl::string_view purpose, Arguments&&... arguments) {
  try {
    return std::jthread(std::forward<Arguments>(arguments)...);
  } catch (const std::system_error& error) {
    return NoThread(purpose, error);
  }
}

// Whether `count` more threads can run at once. Call it before a library that aborts, hangs or
// gives no reason when it cannot start its own.
absl::Status CheckThreadsCanStart(absl::string_view purpose, int count);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_THREADS_H_
