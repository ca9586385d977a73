#include "client/cpp/base/interrupt.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

namespace expertd {
inline namespace api {
namespace {

thread_local InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<bool()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost, this)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

bool Interrupted() {
  InterruptScope* const scope = innermost;
  if (scope == nullptr) return false;
  if (scope->interrupted_) return true;
  const auto now = std::chrono::steady_clock::now();
  if (now < scope->next_check_) return false;
  // A little early, so that a wait of one slice is sure to pass it.
  const auto due = std::exchange(scope->next_check_, now + kWaitSlice * 9 / 10);
  if (due != std::chrono::steady_clock::time_point()) scope->interrupted_ = scope->check_();
  return scope->interrupted_;
}

absl::Status CheckInterrupt() {
  return Interrupted() ? absl::CancelledError("the call was interrupted") : absl::OkStatus();
}

absl::Status WaitLimit::Check() const {
  if (closed) return ClosedError();
  if (absl::Now() >= deadline) return absl::DeadlineExceededError("the deadline passed");
  return CheckInterrupt();
}

absl::Time WaitLimit::SliceEnd() const {
  return std::min(deadline, absl::Now() + absl::FromChrono(kWaitSlice));
}

absl::Status ClosedError() { return absl::FailedPreconditionError("the client is closed"); }

}  // namespace api
}  // namespace expertd
