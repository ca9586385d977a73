// The busy wait that comes before a sleep, on both sides of a ring.

#ifndef EXPERTD_COMMON_SPINNER_H_
#define EXPERTD_COMMON_SPINNER_H_

#include <algorithm>
#include <chrono>
#include <thread>

namespace expertd {

// It yields every few microseconds, since the thread that it waits for may need this core. But a
// yield to a busy thread loses a whole time slice, where a sleeper would be woken ahead of that
// thread. So after a slow yield it does not spin at all for a while.
class Spinner {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Spinner(std::chrono::nanoseconds limit) : limit_(limit) {}

  // Begins a new wait.
  void Reset() { began_ = {}; }
  void Reset(std::chrono::nanoseconds limit) {
    limit_ = limit;
    Reset();
  }

  // Waits for a moment, or returns false if it is time to sleep.
  bool Spin() {
    const Clock::time_point now = Clock::now();
    if (began_ == Clock::time_point()) began_ = yielded_ = now;
    if (now < shy_until_ || now - began_ >= limit_) return false;
    if (now - yielded_ < kBetweenYields) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
      return true;
    }
    std::this_thread::yield();
    yielded_ = Clock::now();
    const Clock::duration lost = yielded_ - now;
    if (lost > kSlowYield) {
      // Stop spinning only after a second slow yield: one may be an interrupt or a passing task.
      if (now < wary_until_) shy_until_ = yielded_ + std::min(32 * lost, kLongestShy);
      wary_until_ = std::max(shy_until_, yielded_) + 2 * lost;
    }
    return true;
  }

 private:
  static constexpr Clock::duration kBetweenYields = std::chrono::microseconds(3);
  static constexpr Clock::duration kSlowYield = std::chrono::microseconds(500);
  static constexpr Clock::duration kLongestShy = std::chrono::milliseconds(200);

  Clock::duration limit_;
  Clock::time_point began_;
  Clock::time_point yielded_;
  Clock::time_point wary_until_;
  Clock::time_point shy_until_;
};

}  // namespace expertd

#endif  // EXPERTD_COMMON_SPINNER_H_
