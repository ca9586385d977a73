#include "service/base/threads.h"

#include <unistd.h>

#include <csignal>
#include <latch>
#include <vector>

namespace expertd::service {

absl::Status CheckThreadsCanStart(absl::string_view purpose, int count) {
  absl::Status status;
  std::vector<pid_t> ids(count);
  std::latch all_started(1);
  std::vector<std::jthread> threads;
  for (pid_t& id : ids) {
    absl::StatusOr<std::jthread> thread = StartThread(purpose, [&id, &all_started] {
      id = gettid();
      all_started.wait();
    });
    status = thread.status();
    if (!status.ok()) break;
    threads.push_back(*std::move(thread));
  }
  all_started.count_down();
  threads.clear();
  // A thread counts against the limits for a moment after it has been joined.
  for (const pid_t id : ids) {
    for (int waits = 0; id != 0 && tgkill(getpid(), id, 0) == 0 && waits < 1000; ++waits)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return status;
}

}  // namespace expertd::service
