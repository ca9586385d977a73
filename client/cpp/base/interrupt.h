// Ending a thread's waits early, as on Ctrl-C. Every long wait in the client is made in slices, and
// asks Interrupted between them. A call that is answered within one slice never runs the check.

#ifndef EXPERTD_CLIENT_CPP_BASE_INTERRUPT_H_
#define EXPERTD_CLIENT_CPP_BASE_INTERRUPT_H_

#include <atomic>
#include <chrono>
#include <functional>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace expertd {
inline namespace api {

inline constexpr std::chrono::milliseconds kWaitSlice{50};

// While it lives, `check` says whether this thread's waits should end. It runs on this thread, at
// most once a slice, and not again once it has said so. It may call the client.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> check);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  bool interrupted() const { return interrupted_; }

 private:
  friend bool Interrupted();

  const std::function<bool()> check_;
  InterruptScope* const outer_;
  std::chrono::steady_clock::time_point next_check_;  // Zero until the first wait.
  bool interrupted_ = false;
};

// False on a thread that has no scope.
bool Interrupted();
// CANCELLED if this thread is interrupted.
absl::Status CheckInterrupt();

// What ends a wait for a daemon: the deadline, the closing of the client, or an interrupt.
struct WaitLimit {
  absl::Time deadline;
  const std::atomic<bool>& closed;

  // OK while the wait goes on.
  absl::Status Check() const;
  // When to check again.
  absl::Time SliceEnd() const;
};

absl::Status ClosedError();

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_BASE_INTERRUPT_H_
