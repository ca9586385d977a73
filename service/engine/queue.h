// The thread that feeds one device.

#ifndef EXPERTD_SERVICE_ENGINE_QUEUE_H_
#define EXPERTD_SERVICE_ENGINE_QUEUE_H_

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "service/base/file_descriptor.h"
#include "service/device/device.h"
#include "service/engine/batch.h"
#include "service/engine/cost.h"
#include "service/engine/long_run.h"
#include "service/engine/replays.h"
#include "service/engine/workspace.h"
#include "service/scheduler/job.h"
#include "service/scheduler/scheduler.h"

namespace expertd::service {

// Where jobs come from with no thread of their own to bring them. One queue's thread calls it.
class PollSource {
 public:
  virtual ~PollSource() = default;

  // Submits what has arrived, and says whether anything had.
  virtual bool Poll() = 0;
  // From here until Disarm, an arrival that Poll has not seen makes `fd` readable.
  virtual void Arm() = 0;
  virtual void Disarm() = 0;
  virtual int fd() const = 0;
  // If some arrivals cannot do that: how long the thread may sleep before it polls again.
  virtual std::optional<Clock::duration> Nap() const = 0;
  virtual bool silent() const = 0;  // Whether there is such a limit.
};

struct QueueOptions {
  MergeOptions merge;
  Clock::duration spin{};     // How long the thread looks for more work before it sleeps.
  uint32_t sample_every = 0;  // One batch in so many, at random, gives ExpertSamples. 0 for none.
  PollSource* source = nullptr;  // Optional. It outlives the queue.
  // Called once if the device stops working. Every job fails from then on.
  std::function<void(const absl::Status&)> on_lost;
};

// Runs batches in order, on one stream and in one workspace. A batch that may take long runs in
// pieces, as a LongRun, and others run between them.
class DeviceQueue {
 public:
  static absl::StatusOr<std::unique_ptr<DeviceQueue>> Start(Device& device, QueueOptions options);
  // Completes the jobs that were submitted. Long ones are stopped.
  ~DeviceQueue();

  // If the queue sleeps, a lone tiny job runs on the calling thread: waking another costs more.
  void Submit(std::shared_ptr<Job> job);

  // Keeps a workspace on each of these devices: its own, and the GPUs that its calls also use. The
  // queue's thread does that between two batches, and the caller waits.
  absl::Status Reserve(const std::map<Device*, Reservation>& reservations);

  Device& device() const { return device_; }
  // When the device last made progress with the work that it has; the end of time if it has none.
  Clock::time_point busy_since() const { return busy_since_; }

 private:
  // Two keep a GPU busy. With more, calls that could have been merged would be launched apart.
  static constexpr size_t kMaxInFlight = 2;

  // Each has a thread and a workspace. Further long batches wait until one has ended.
  static constexpr size_t kMaxPausedRuns = 16;
  static constexpr ptrdiff_t kMaxPausedRunsPerConnection = 2;

  struct BatchInFlight {
    Batch batch;
    Clock::time_point launched;
    // It ends with a signal to the batch's `done`, or else with its token. A signalled one gets a
    // token only if it takes so long that the device may have failed.
    bool signalled = false;
    std::optional<uint64_t> token;
    Clock::time_point asked;
  };

  DeviceQueue(Device& device, Stream stream, QueueOptions options);

  void Run();
  void RunReserves();
  // Each says whether it did or found anything.
  bool Collect();
  bool Advance();
  bool Sleep();
  bool RunHere(std::shared_ptr<Job>& job);
  void Wake();

  void Launch(Jobs jobs);
  // False if the batch's one job has no graph.
  bool Replay(BatchInFlight& current);
  void Enqueue(BatchInFlight& current, const ExpertdSignal& signal, double sample_weight);
  void CountForReplay(BatchInFlight& current, const ExpertdSignal& signal);
  // False if the jobs should run the usual way after all.
  bool LaunchLong(Jobs& jobs, Seconds slowest);
  bool MayPause(uint64_t connection) const;
  // `turn` is what the scheduler gave for this piece: the run's jobs at first, and later itself.
  void RunPiece(std::shared_ptr<LongRun> run, const Jobs& turn);
  double SampleWeight();
  // Lays the jobs out in `batch`. If that fails, it disposes of them and returns false.
  bool Prepare(Batch& batch, Jobs& jobs);
  void Defer(Jobs& jobs);
  void Refuse(const QueuedJob& queued, const absl::Status& cause);
  absl::StatusOr<bool> Await(BatchInFlight& current, std::chrono::nanoseconds timeout);
  // Completes the oldest batch in flight, if it is done within `timeout`.
  bool CompleteOldest(std::chrono::nanoseconds timeout);
  void DrainTo(size_t in_flight);
  void Lose(const absl::Status& cause);

  Device& device_;
  const QueueOptions options_;
  const bool signals_;

  std::mutex driver_;  // Guards this group. The thread holds it unless it sleeps.
  Scheduler scheduler_;
  Workspaces workspaces_;
  Workspace& workspace_;                               // The one on `device_`.
  std::array<BatchInFlight, kMaxInFlight> in_flight_;  // In turn.
  Replays replays_;                                    // Their graphs report to in_flight_[0].
  Stream stream_;
  std::vector<std::shared_ptr<LongRun>> paused_;
  std::shared_ptr<LongRun> spare_run_;
  std::vector<QueuedJob> deferred_;  // They need what a paused run holds.
  uint64_t launched_ = 0;
  uint64_t completed_ = 0;
  Clock::time_point last_completion_;
  Clock::time_point last_poll_;
  std::vector<QueuedJob> collected_;
  absl::Status lost_;
  std::minstd_rand random_;

  std::mutex mutex_;
  std::vector<QueuedJob> pending_;                            // Guarded by mutex_.
  std::vector<std::packaged_task<absl::Status()>> reserves_;  // Likewise.
  std::atomic<bool> any_pending_ = false;
  std::atomic<bool> any_reserves_ = false;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<Clock::time_point> busy_since_ = Clock::time_point::max();
  FileDescriptor bell_;
  std::jthread thread_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_ENGINE_QUEUE_H_
