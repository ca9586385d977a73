#include "service/scheduler/call_predictor.h"

#include <algorithm>
#include <utility>

namespace expertd::service {
namespace {

constexpr size_t kMaxPlaces = 1024;
// The time of a shorter one would be mostly chance.
constexpr std::chrono::milliseconds kShortestPass{2};

}  // namespace

void CallPredictor::Arrive(const JobCost& cost, Clock::time_point earliest,
                           Clock::time_point latest) {
  if (hops_.size() > kMaxPlaces) hops_.clear();
  const Place place = cost.experts.handle;
  foreseen_ = calls_ == 0 && hop_.next == place ? foreseen_ + 1 : 0;
  if (calls_ == 0 && cost_.experts.handle != nullptr) {
    Hop& hop = hops_[cost_.experts.handle];
    hop.next = place;
    // Keep the estimate of the think time if it lies within the measured interval. If it was too
    // short, at least double it.
    const Clock::duration least = earliest - finished_, most = latest - finished_;
    const Clock::duration known = hop.think_time.value();
    hop.think_time.Add(std::max({}, std::min(most, known >= least ? known : 2 * least)));
  }
  const auto onward = hops_.find(place);
  hop_ = onward == hops_.end() ? Hop() : onward->second;
  cost_ = cost;
  ++calls_;
  launched_ = false;
}

std::optional<Pass> CallPredictor::Finish(Clock::time_point now, Clock::duration took) {
  --calls_;
  finished_ = now;
  took_ = took;
  if (!pass_began_) {
    pass_began_ = now;
    return std::nullopt;
  }
  const Clock::duration elapsed = now - *pass_began_;
  if (++pass_calls_ < std::ssize(hops_) || elapsed < kShortestPass || !regular()) {
    return std::nullopt;
  }
  pass_began_ = now;
  const int64_t calls = std::exchange(pass_calls_, 0);
  return Pass{.calls = calls, .pace = elapsed / calls, .tokens = cost_.tokens};
}

std::optional<Clock::time_point> CallPredictor::AwaitedUntil(Clock::time_point now,
                                                             Clock::time_point limit) const {
  const Clock::duration think_time = hop_.think_time.value();
  if (hop_.next == nullptr || (calls_ > 0 ? now : finished_) + think_time >= limit)
    return std::nullopt;
  if (calls_ > 0) return Clock::time_point::max();
  // Wait for a late call for only a part of the time that merging it would save.
  const Clock::time_point until = finished_ + 2 * think_time + took_ / 2;
  return now < until ? std::optional(until) : std::nullopt;
}

std::optional<int64_t> CallPredictor::DistanceTo(absl::Span<const Place> places) const {
  Place at = place();
  for (int64_t distance = 1; distance <= std::ssize(hops_); ++distance) {
    const auto hop = hops_.find(at);
    if (hop == hops_.end() || hop->second.next == place()) break;
    at = hop->second.next;
    if (std::ranges::count(places, at) > 0) return distance;
  }
  return std::nullopt;
}

}  // namespace expertd::service
