// When the daemon should stop, and what it tells the process that started it.

#ifndef EXPERTD_SERVICE_MAIN_LIFETIME_H_
#define EXPERTD_SERVICE_MAIN_LIFETIME_H_

#include <poll.h>

#include <array>
#include <chrono>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "service/base/file_descriptor.h"

namespace expertd::service {

// Safe to use from several threads.
class Lifetime {
 public:
  // Before any thread starts, since it blocks SIGTERM and SIGINT. `parent_fd` may be -1.
  explicit Lifetime(int parent_fd);

  // After a signal, the end of file on the parent's socket, or Fail.
  bool StopRequested() const;
  void WaitForStop() const;
  // Ends the process in failure if it is still there this long after a stop was requested: a kernel
  // or a read that never ends must not keep it alive.
  absl::Status LimitStopTo(std::chrono::seconds limit) const;

  // Asks for a stop that ends in failure.
  void Fail(const absl::Status& cause);
  absl::Status failure() const;

  // Sends `line` and a newline to the parent, if there is one.
  void TellParent(const std::string& line) const;

 private:
  // Neither is ever read, so once one is ready it stays so.
  std::array<pollfd, 2> StopCauses() const;

  FileDescriptor parent_;
  FileDescriptor signals_;
  mutable std::mutex mutex_;
  absl::Status failure_;  // Guarded by mutex_.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_LIFETIME_H_
