// How long a device takes for a batch of tokens on a set of experts.

#ifndef EXPERTD_SERVICE_SCHEDULER_BATCH_TIMES_H_
#define EXPERTD_SERVICE_SCHEDULER_BATCH_TIMES_H_

#include <cstdint>
#include <map>
#include <tuple>

#include "service/scheduler/job.h"
#include "service/scheduler/typical.h"

namespace expertd::service {

// Learnt from the batches that run. Between sizes that have been measured, time is taken to follow
// the number of distinct experts that random routing touches. That flatters a larger batch, so it
// gets tried, and its measurement then corrects the guess.
class BatchTimes {
 public:
  void Observe(const ExpertsUse& experts, int64_t tokens, Clock::duration took);

  // The time, scaled from the nearest batch size that was measured; zero if none was.
  Clock::duration Estimate(const ExpertsUse& experts, int64_t tokens) const;
  // As Estimate, but it passes over a size that has few or old measurements, if a smaller one has
  // any. Else one slow spell would rule that size out for ever.
  Clock::duration OptimisticEstimate(const ExpertsUse& experts, int64_t tokens) const;

 private:
  struct Rate {
    Typical<double> per_expert;  // In ticks of the clock.
    uint64_t seen = 0;           // The value of observations_ at its last measurement.
  };
  using Shape = std::tuple<uint64_t, int64_t, int64_t>;
  using Rates = std::map<int, Rate>;  // By quarter octave of the token count.

  const Rates* Find(const ExpertsUse& experts) const;

  std::map<Shape, Rates> shapes_;
  uint64_t observations_ = 0;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_SCHEDULER_BATCH_TIMES_H_
