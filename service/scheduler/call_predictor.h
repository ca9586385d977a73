// Predicts which layer a frontend calls next and when, from its calls so far.

#ifndef EXPERTD_SERVICE_SCHEDULER_CALL_PREDICTOR_H_
#define EXPERTD_SERVICE_SCHEDULER_CALL_PREDICTOR_H_

#include <cstdint>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "service/scheduler/job.h"
#include "service/scheduler/typical.h"

namespace expertd::service {

// A layer, known by its experts. It is compared and never followed, so it may have been freed.
using Place = const ExpertdExperts*;

// A frontend's way through all its layers, or several if they are very short.
struct Pass {
  int64_t calls = 0;
  Clock::duration pace{};  // The mean time from the end of one call to the end of the next.
  int64_t tokens = 0;      // Of its last call.
};

// A frontend calls the same layers in the same order again and again, with work of its own, the
// *think time*, between one call's end and the next one's arrival.
class CallPredictor {
 public:
  // The call arrived at some time from `earliest` to `latest`: a busy device does not look.
  void Arrive(const JobCost& cost, Clock::time_point earliest, Clock::time_point latest);
  void Launch() { launched_ = true; }
  // `took` is the device's time for the call's batch. Returns the pass that this call ends, if any.
  std::optional<Pass> Finish(Clock::time_point now, Clock::duration took);

  // Whether its latest calls came one at a time, and to the layers that were foreseen.
  bool regular() const { return foreseen_ >= 2; }
  const JobCost& cost() const { return cost_; }  // The cost of its latest call.
  bool waiting() const { return calls_ > 0 && !launched_; }
  bool IdleSince(Clock::time_point then) const { return calls_ == 0 && finished_ < then; }

  // For a regular frontend: the layer that its call waits for, or else that it will call next.
  Place place() const { return waiting() ? cost_.experts.handle : hop_.next; }

  // For a frontend with no call waiting: the time until which its next call may be awaited, which
  // is the end of time while one runs. None if that has passed, or if the call is not due by
  // `limit`.
  std::optional<Clock::time_point> AwaitedUntil(Clock::time_point now,
                                                Clock::time_point limit) const;

  // The number of layers from its place to the first of the other `places` on its way.
  std::optional<int64_t> DistanceTo(absl::Span<const Place> places) const;

 private:
  struct Hop {
    Place next = nullptr;
    Typical<Clock::duration> think_time;
  };

  absl::flat_hash_map<Place, Hop> hops_;
  Hop hop_;  // The step from its latest call's layer to the next.
  JobCost cost_;
  int64_t calls_ = 0;  // Its calls that wait or run.
  bool launched_ = false;
  int64_t foreseen_ = 0;
  Clock::time_point finished_;
  Clock::duration took_{};
  std::optional<Clock::time_point> pass_began_;
  int64_t pass_calls_ = 0;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_SCHEDULER_CALL_PREDICTOR_H_
