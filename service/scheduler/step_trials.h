// Finds out by trying which frontends are faster in step.

#ifndef EXPERTD_SERVICE_SCHEDULER_STEP_TRIALS_H_
#define EXPERTD_SERVICE_SCHEDULER_STEP_TRIALS_H_

#include <cstdint>
#include <map>

#include "service/scheduler/call_predictor.h"
#include "service/scheduler/job.h"
#include "service/scheduler/typical.h"

namespace expertd::service {

// In step, frontends share each read of the experts, but the device idles while they think. Which
// weighs more cannot be predicted from their times apart: an engine's attention runs on the same
// GPU, and takes far longer beside another engine's experts than it would in step.
//
// So the frontends are timed apart, and those of about the same pace are then put in step. They
// stay so while each is faster than it was apart. If one is not, the slowest are left out, which
// ends the trial if all are alike. Trials are far apart, so a lost one costs little.
class StepTrials {
 public:
  // `client` has finished `pass` at `now`, with calls that can be merged.
  void AddPass(uint64_t client, const Pass& pass, Clock::time_point now);
  void Forget(uint64_t client) { frontends_.erase(client); }

  bool InStep(uint64_t client) const;

 private:
  enum class Role { kApart, kInStep, kLeftOut };

  struct Frontend {
    void Become(Role next);
    // False if it would have ended two passes at `pace` since its latest: it is idle, or far
    // slower.
    bool IsActive(Clock::duration pace, Clock::time_point now) const;

    Role role = Role::kApart;
    Typical<Clock::duration> pace_apart;  // Its time for a call and the thinking before it.
    // In step: a count that each pass raises if it beats that pace, and lowers if not.
    int lead = 0;
    bool mixed_pass = false;  // Its current pass is partly apart and partly in step.
    Typical<int64_t> tokens;
    int64_t tokens_at_trial = 0;  // When the latest trial began, if it was timed then.
    Pass latest;
    Clock::time_point seen;  // When its latest pass ended.
  };
  using Frontends = std::map<uint64_t, Frontend>;  // By client.

  int64_t CountInStep(Clock::time_point now) const;  // Without those that have fallen idle.
  // Whether a frontend's calls have changed so much that the latest trial may now go the other way.
  bool HasOutgrownTrial(const Frontend& frontend) const;
  // Does nothing until two frontends of about the same pace have been timed.
  void Begin(Clock::duration latest_pace, Clock::time_point now);
  void LeaveOutSlowest(Clock::time_point now);
  void End();

  Frontends frontends_;
  bool running_ = false;
  Clock::duration slowest_pace_{};  // Apart, of a frontend that may join the running trial.
  Clock::time_point next_trial_;    // The running one ends then.
  bool load_changed_ = false;       // If so, the next trial need not wait for that time.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_SCHEDULER_STEP_TRIALS_H_
