// The thread that feeds one device.

#ifndef EXPERTD_SERVICE_DEVICE_QUEUE_H_
#define EXPERTD_SERVICE_DEVICE_QUEUE_H_

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "service/device/batch.h"
#include "service/device/device.h"
#include "service/device/file_descriptor.h"
#include "service/device/host_memory.h"
#include "service/device/job.h"
#include "service/device/replays.h"
#include "service/device/scheduler.h"

namespace expertd::service {

// Where jobs come from with no thread of their own to bring them. One queue's thread calls it.
class Inlet {
 public:
  virtual ~Inlet() = default;

  // Submits what has arrived, and says whether anything had.
  virtual bool Poll() = 0;
  // From here until Rise, an arrival that Poll has not seen makes `fd` readable.
  virtual void Doze() = 0;
  virtual void Rise() = 0;
  virtual int fd() const = 0;
  // If some arrivals cannot do that: how long the thread may sleep before it polls again.
  virtual std::optional<Clock::duration> Nap() const = 0;
  virtual bool silent() const = 0;  // Whether there is such a limit.
};

struct QueueOptions {
  MergeOptions merge;
  Clock::duration spin{};     // How long the thread looks for more work before it sleeps.
  uint32_t sample_every = 0;  // One batch in so many, at random, gives ExpertSamples. 0 for none.
  Inlet* inlet = nullptr;     // Optional. It outlives the queue.
  bool streaming = false;     // All its experts are a Streamer's. Such jobs cannot be merged.
  // Called once if the device stops working. Every job fails from then on.
  std::function<void(const absl::Status&)> on_lost;
};

// Runs batches in order on one stream. So they can all use the same workspace, which holds a
// batch's staged tensors, temporaries and scratch. It grows when a batch needs more, and is given
// back when none has needed most of it for a few seconds.
class DeviceQueue {
 public:
  static absl::StatusOr<std::unique_ptr<DeviceQueue>> Start(Device& device, QueueOptions options);
  // Completes the jobs that were submitted.
  ~DeviceQueue();

  // If the queue sleeps, a lone tiny job runs on the calling thread: waking another costs more.
  void Submit(std::shared_ptr<Job> job);

  // For an idle queue: takes a workspace of `bytes` for good, which may then grow up to `limit`.
  absl::Status Reserve(uint64_t bytes, uint64_t limit);

  Device& device() const { return device_; }
  bool streaming() const { return options_.streaming; }
  // Since when it has been at the oldest batch that is not done; the end of time if there is none.
  Clock::time_point busy_since() const { return busy_since_; }

 private:
  // Two keep a GPU busy. With more, calls that could have been merged would be launched apart.
  static constexpr size_t kMaxFlights = 2;

  struct Flight {
    Batch batch;
    Clock::time_point launched;
    // Pinned.
    ExpertdStatusRecord* records = nullptr;
    char* samples = nullptr;
    uint32_t* done = nullptr;
    // It ends with a signal to `done`, or else with its token. A signalled one gets a token only if
    // it takes so long that the device may have failed.
    bool signalled = false;
    std::optional<uint64_t> token;
    Clock::time_point asked;
  };

  DeviceQueue(Device& device, Stream stream, QueueOptions options);

  void Run();
  // Each says whether it did or found anything.
  bool Collect();
  bool Advance();
  bool Sleep();
  bool RunHere(std::shared_ptr<Job>& job);
  void Wake();

  void Launch(Jobs jobs);
  // False if the flight's one job has no graph.
  bool Replay(Flight& flight);
  void Enqueue(Flight& flight, const ExpertdSignal& signal, bool sampled);
  void CountForReplay(Flight& flight, const ExpertdSignal& signal);
  absl::Status Prepare(Batch& batch);
  absl::Status Grow(uint64_t bytes);
  void NoteNeed(uint64_t bytes);
  void ShrinkIfDue();
  void Refuse(const QueuedJob& queued, const absl::Status& cause);
  absl::StatusOr<bool> Await(Flight& flight, std::chrono::nanoseconds timeout);
  // Completes the oldest batch in flight, if it is done within `timeout`.
  bool CompleteOldest(std::chrono::nanoseconds timeout);
  void DrainTo(size_t flights);
  void Lose(const absl::Status& cause);

  Device& device_;
  const QueueOptions options_;
  const KernelChooser choose_;
  const bool signals_;

  std::mutex driver_;  // Guards this group. The thread holds it unless it sleeps.
  Scheduler scheduler_;
  HostPages records_;  // The pinned memory of the flights.
  Pinning records_pinning_;
  Buffer workspace_;
  uint64_t workspace_limit_ = UINT64_MAX;
  uint64_t reserved_bytes_ = 0;
  uint64_t peak_bytes_ = 0;  // The most that a batch has needed since the workspace last shrank.
  Clock::time_point shrinks_at_ = Clock::time_point::max();
  Replays replays_;  // For the first flight.
  Stream stream_;
  std::array<Flight, kMaxFlights> flights_;  // In turn.
  uint64_t launched_ = 0;
  uint64_t completed_ = 0;
  Clock::time_point last_completion_;
  Clock::time_point last_poll_;
  std::vector<QueuedJob> collected_;
  absl::Status lost_;
  std::minstd_rand random_;

  std::mutex mutex_;
  std::vector<QueuedJob> pending_;  // Guarded by mutex_.
  std::atomic<bool> any_pending_ = false;
  std::atomic<bool> asleep_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<Clock::time_point> busy_since_ = Clock::time_point::max();
  FileDescriptor bell_;
  std::thread thread_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_DEVICE_QUEUE_H_
