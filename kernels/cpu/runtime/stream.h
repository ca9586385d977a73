// An ordered queue of jobs.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_STREAM_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_STREAM_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace expertd::cpu {

// Handing a job to another thread and back costs more than a small op does, so a
// caller that is prepared to wait long runs the jobs itself. The stream's own
// thread runs the rest. While jobs keep coming it naps and is not woken for each,
// so one that nobody polls or waits for may start a millisecond late.
class Stream {
 public:
  using Job = std::function<void()>;  // Must not throw.

  Stream();
  ~Stream();  // Finishes every job.

  void Enqueue(Job job);

  // A token for the jobs enqueued so far.
  uint64_t Record() const { return enqueued_; }

  // Whether those jobs have finished. A job that the caller has begun is run to
  // its end, even past the timeout.
  bool Wait(uint64_t token, std::chrono::nanoseconds timeout);

 private:
  bool CanStart() const { return !running_ && !jobs_.empty(); }
  void RunNext(std::unique_lock<std::mutex>& lock);
  void Serve();

  std::mutex mutex_;
  std::condition_variable wanted_;    // The stream's thread waits here,
  std::condition_variable progress_;  // and callers here.
  std::deque<Job> jobs_;
  bool running_ = false;
  bool asleep_ = false;  // The stream's thread has stopped napping.
  bool stopping_ = false;
  // Written under the mutex.
  std::atomic<uint64_t> enqueued_ = 0;
  std::atomic<uint64_t> finished_ = 0;
  std::atomic<uint64_t> demanded_ = 0;  // The last token left to the stream's thread.
  std::thread thread_;
};

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_STREAM_H_
