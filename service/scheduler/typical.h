// An estimate that one stray measurement does not move.

#ifndef EXPERTD_SERVICE_SCHEDULER_TYPICAL_H_
#define EXPERTD_SERVICE_SCHEDULER_TYPICAL_H_

#include <algorithm>
#include <array>
#include <cstdint>

namespace expertd::service {

// The median of the last three samples. Until there are three it is the least, as a first sample
// includes warming up.
template <typename T>
class Typical {
 public:
  void Add(T sample) {
    samples_[count_++ % 3] = sample;
    const auto [a, b, c] = samples_;
    if (count_ == 1) value_ = a;
    if (count_ == 2) value_ = std::min(a, b);
    if (settled()) value_ = std::clamp(c, std::min(a, b), std::max(a, b));
  }

  bool empty() const { return count_ == 0; }
  bool settled() const { return count_ >= 3; }
  T value() const { return value_; }  // Zero without samples.

 private:
  std::array<T, 3> samples_{};
  uint64_t count_ = 0;
  T value_{};
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_SCHEDULER_TYPICAL_H_
