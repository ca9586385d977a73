// Starting a thread, which can fail, as under a cgroup's pids.max.

#ifndef EXPERTD_COMMON_START_THREAD_H_
#define EXPERTD_COMMON_START_THREAD_H_

#include <system_error>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace expertd {

// `purpose` completes "a thread for". The other arguments are std::jthread's.
template <typename... Arguments>
absl::StatusOr<std::jthread> StartThread(absl::string_view purpose, Arguments&&... arguments) {
  try {
    return std::jthread(std::forward<Arguments>(arguments)...);
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot start a thread for ", purpose, ": ", error.code().message(),
                     " (see the cgroup's pids.max, and ulimit -u)"));
  }
}

}  // namespace expertd

#endif  // EXPERTD_COMMON_START_THREAD_H_
