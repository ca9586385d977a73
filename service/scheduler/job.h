// What a device's queue runs.

#ifndef EXPERTD_SERVICE_SCHEDULER_JOB_H_
#define EXPERTD_SERVICE_SCHEDULER_JOB_H_

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/abi/base/support.h"
#include "kernels/abi/module.h"
#include "kernels/abi/ops/fused_moe.h"

namespace expertd::service {

using Clock = std::chrono::steady_clock;

class Part;  // See service/engine/stage.h.

// The routed experts that a job runs.
struct ExpertsUse {
  const ExpertdExperts* handle = nullptr;  // Null if it runs none, or several sets.
  uint64_t bytes = 0;
  uint8_t merge_class = 0;  // The class of the kernel that runs them if the job is alone.
};

// How long work may take on the slowest kernels: see service/engine/cost.h.
struct SlowestTime {
  std::chrono::duration<double> own{};      // Of arithmetic, and of moving its tensors.
  std::chrono::duration<double> experts{};  // Of reading experts, which merged jobs share.

  void operator+=(const SlowestTime& other) {
    own += other.own;
    experts += other.experts;
  }
};

// All that the order of jobs depends on.
struct JobCost {
  uint64_t client = 0;  // Its lease's number, or 0 if it has none.
  uint64_t connection = 0;
  int64_t tokens = 0;
  ExpertsUse experts;
  bool mergeable = false;
  // The job is over in microseconds, and nothing in its launch can block.
  bool tiny = false;
  bool waits = false;  // Its launch waits for the device and for others. It is not mergeable.
  SlowestTime slowest;
};

// Some of the ids that a job gave its routed experts. They are unchecked.
struct ExpertSample {
  absl::Span<const int64_t> ids;
  double weight = 0;  // How many ids each stands for.
};

struct Outcome {
  absl::Status status;
  absl::Span<const char* const> kernels;  // Their names, in launch order.
  int64_t batch_jobs = 0;                 // 0 if it was never launched.
  Clock::duration queued{};
  Clock::duration on_device{};
  ExpertSample experts;
};

// A word of pinned memory that a client's GPU waits on. The device can set it, and so spare the
// client the way through the daemon's host thread. The call's status then follows later.
struct CompletionFlag {
  static constexpr uint32_t kDone = 1U << 31, kEarly = 1U << 30;

  uint32_t* word = nullptr;
  // Pinned too. If the job fails, this is set before `word` is.
  uint32_t* failure_flag = nullptr;
  // The queue sets it: the device will set `word`, unless the device fails.
  bool handed_over = false;
};

// A checked call, whichever door it came by. It keeps alive all that its tensors point to.
class Job {
 public:
  virtual ~Job() = default;

  virtual const JobCost& cost() const = 0;
  virtual absl::Span<const Part* const> parts() const = 0;
  // OK, or the reason why the job should not be launched or go on.
  virtual absl::Status CheckWanted() const = 0;
  // Called once for each submission, when the device has finished with the job's memory. From
  // within it, the job may be submitted again.
  virtual void Complete(const Outcome& outcome) = 0;
  // Null if there is none. Every submission of the job has the same flag.
  virtual CompletionFlag* completion_flag() { return nullptr; }

  uint32_t plain_launches = 0;  // Launches without a graph so far, as Replays counts them.
};

struct QueuedJob {
  std::shared_ptr<Job> job;
  Clock::time_point arrived;
};

using Jobs = absl::InlinedVector<QueuedJob, EXPERTD_MAX_SEGMENTS>;

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_SCHEDULER_JOB_H_
