// A batch that may take long, and so runs in pieces.

#ifndef EXPERTD_SERVICE_ENGINE_LONG_RUN_H_
#define EXPERTD_SERVICE_ENGINE_LONG_RUN_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/statusor.h"
#include "service/device/device.h"
#include "service/engine/batch.h"
#include "service/engine/workspace.h"
#include "service/scheduler/job.h"

namespace expertd::service {

// The batch is launched whole, with the kernels and arguments that it would have anyway, so its
// bits cannot change. But it is launched from a thread of its own, on streams with an ExpertdPacer,
// and that thread stops at a module's pause point once a piece's time is up. It runs only while the
// queue's thread waits in RunPiece, so the two never use the device or the jobs at once.
//
// Between pieces, the run itself is the job that waits in the scheduler. An object is reused.
class LongRun final : public Job {
 public:
  static constexpr std::chrono::milliseconds kPiece{50};

  // `progress` is set to the time whenever the device is known to have got further.
  static absl::StatusOr<std::shared_ptr<LongRun>> Create(Device& device,
                                                         std::atomic<Clock::time_point>& progress);
  // It must not be in the middle of a batch.
  ~LongRun() override;

  Batch& batch() { return batch_; }

  // For a batch that has been laid out. `sample_weight` is as for Batch::Launch.
  void Begin(double sample_weight);
  // Returns when the device has run another piece, and says whether that was the last. If no job is
  // wanted any more, or if `cause` is not OK, it runs no further. `meanwhile` is optional, and is
  // called every so often during the wait. It may touch neither the device nor the batch.
  bool RunPiece(const absl::Status& cause, const std::function<void()>& meanwhile);
  // After the last piece: whether the device has failed, and then the jobs' outcomes.
  const absl::Status& device_status() const { return device_status_; }
  void CompleteJobs(const absl::Status& lost);

  // The memory that the batch was laid out in, while it is paused.
  Workspaces::Loan workspace;

  const JobCost& cost() const override { return cost_; }
  absl::Span<const Part* const> parts() const override { return {}; }
  absl::Status CheckWanted() const override;
  void Complete(const Outcome& /*outcome*/) override {}

 private:
  enum class Turn { kQueue, kRun, kEnd };

  LongRun(Device& device, Stream kernels, std::atomic<Clock::time_point>& progress);

  void Serve();
  absl::Status Pause();
  absl::Status KeepUpWithDevice(size_t tokens);
  void PassTurn(Turn to, const std::function<void()>& meanwhile = nullptr);

  std::atomic<Clock::time_point>& progress_;
  Batch batch_;
  Stream kernels_;
  JobCost cost_;
  double sample_weight_ = 0;
  std::deque<uint64_t> tokens_;  // Of the work that the device may not have finished.
  Clock::time_point began_;
  Clock::time_point piece_end_;
  Clock::duration on_device_{};
  absl::Status stop_;  // Why the rest is skipped.
  absl::Status device_status_;
  bool finished_ = true;

  std::mutex mutex_;
  std::condition_variable turn_changed_;
  Turn turn_ = Turn::kQueue;
  std::jthread thread_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_ENGINE_LONG_RUN_H_
