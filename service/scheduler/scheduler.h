// Which jobs a device runs next, and which of them together.

#ifndef EXPERTD_SERVICE_SCHEDULER_SCHEDULER_H_
#define EXPERTD_SERVICE_SCHEDULER_SCHEDULER_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "service/scheduler/call_predictor.h"
#include "service/scheduler/job.h"
#include "service/scheduler/step_trials.h"

namespace expertd::service {

struct MergeOptions {
  bool enabled = true;
  // How long a short call may be held back for other clients' calls, and how soon one must be due
  // for a long call to await it.
  Clock::duration max_wait = std::chrono::milliseconds(5);
  // A call with more tokens is *long*: it runs alone, and takes turns with the short ones.
  int64_t max_tokens = 256;
};

// Jobs run in order of arrival, each with all that wait for the same experts, unless one of these
// holds them back:
//
// - Gathering. Clients that are in step reach a layer at slightly different times, so the first
//   waits for the rest.
// - Chasing. Of clients that are out of step, the one that is closest behind another runs alone
//   until it has caught up.
// - Sharing. After a long job, short ones have the device for as long, if they keep coming.
//
// The first two take in only clients whose calls are regular, and whom StepTrials wants in step.
// It has no thread and reads no clock.
class Scheduler {
 public:
  explicit Scheduler(const MergeOptions& options) : options_(options) {}

  // The job may have arrived, unnoticed, as early as `earliest`.
  void Add(QueuedJob queued, Clock::time_point earliest);

  // The next batch, or none. `idle` says that the device has nothing else to do.
  Jobs Next(Clock::time_point now, bool idle);
  // After Next has returned none, its answer stands until this time, an Add or a Finish.
  Clock::time_point stands_until() const { return stands_until_; }

  // Once for each job that Next returned. `took` is none if they were not launched.
  void Finish(const Jobs& batch, std::optional<Clock::duration> took, Clock::time_point now);

  bool empty() const { return waiting_.empty(); }

 private:
  struct Waiting {
    QueuedJob queued;
    CallPredictor* predictor;  // Null unless it is a short call on experts, from a known client.
    // When the job must run at the latest. It is set when the job is first held back or overtaken.
    Clock::time_point deadline = Clock::time_point::max();

    const JobCost& cost() const { return queued.job->cost(); }
  };

  bool IsLong(const JobCost& cost) const { return cost.tokens > options_.max_tokens; }
  bool IsPredicted(const JobCost& cost) const;
  bool Merges(const JobCost& cost) const;

  void ForgetIdleClients(Clock::time_point now);
  void FindCompany(Clock::time_point now);
  void FindRear();
  bool IsHeld(const Waiting& waiting, Clock::time_point now) const;
  Jobs Take(std::vector<Waiting>::iterator first);

  const MergeOptions options_;
  std::vector<Waiting> waiting_;  // In order of arrival.
  std::map<uint64_t, CallPredictor> predictors_;
  StepTrials trials_;
  int64_t long_running_ = 0;
  Clock::time_point long_resumes_;
  Clock::time_point stands_until_;

  // What FindCompany found.
  std::vector<const CallPredictor*> awaited_;  // Regular clients whose next call is due.
  std::vector<const CallPredictor*> company_;  // Clients that are to be brought into step.
  Place rear_ = nullptr;  // The layer of the client that is catching up, if any.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_SCHEDULER_SCHEDULER_H_
