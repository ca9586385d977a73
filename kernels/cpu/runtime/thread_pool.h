// The threads of a device.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_THREAD_POOL_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_THREAD_POOL_H_

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <span>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/abi/base/support.h"
#include "kernels/abi/module.h"
#include "kernels/cpu/runtime/numa.h"

namespace expertd::cpu {

// Runs one loop at a time. The caller works too, and tasks are claimed one by one,
// so a loop waits only for tasks that have begun, never for a thread to wake.
class ThreadPool {
 public:
  // The first node's threads count the caller of a loop, which may run anywhere. With several
  // nodes, each other thread keeps to its own.
  // Idle ones look for work for `spin` more than a moment.
  explicit ThreadPool(std::vector<Node> nodes, std::chrono::microseconds spin = {});
  ~ThreadPool();

  // While it lives, this thread's loops stop taking tasks when the pacer is due, and then pause
  // with the pool free for others. If the pacer says to stop, the loop throws.
  class Pacing {
   public:
    explicit Pacing(const ExpertdPacer& pacer) : outer_(std::exchange(pacer_, &pacer)) {}
    Pacing(const Pacing&) = delete;
    Pacing& operator=(const Pacing&) = delete;
    ~Pacing() { pacer_ = outer_; }

   private:
    const ExpertdPacer* const outer_;  // Of a loop in whose pause this thread runs others.
  };

  int threads() const { return threads_; }
  std::span<const Node> nodes() const { return nodes_; }

  // Calls body(task, thread) for each task in [0, tasks). No two running tasks of
  // a loop have the same `thread`, which is below threads(). `body` must neither
  // throw nor start a loop.
  template <typename Body>
  void ForEach(int64_t tasks, const Body& body) {
    if (pacer_ == nullptr || tasks == 0) return Share(tasks, body);
    std::atomic<int64_t> next = 0;
    Drain(std::min<int64_t>(tasks, threads_), [&](int thread) {
      const int64_t task = next++;
      if (task < tasks) body(task, thread);
      return task + 1 < tasks;
    });
  }

  // For work that deals out its own tasks: up to `workers` threads each call step(thread), until
  // it returns false because no task is left to begin.
  template <typename Step>
  void Drain(int64_t workers, const Step& step) {
    const ExpertdPacer* const pacer = pacer_;
    const auto due = [pacer] { return pacer != nullptr && pacer->due(pacer->context) != 0; };
    alignas(64) std::atomic<bool> drained = workers == 0;
    while (!drained) {
      if (due() && pacer->pause(pacer->context) != 0) throw std::runtime_error("it was stopped");
      Share(workers, [&](int64_t /*task*/, int thread) {
        while (step(thread)) {
          if (due()) return;
        }
        if (!drained) drained.store(true, std::memory_order_relaxed);
      });
    }
  }

  // Calls body(row) for each row, in tasks that are large enough to be worth
  // sharing if a row costs about as much as moving `row_bytes`.
  template <typename Body>
  void ForEachRow(int64_t rows, int64_t row_bytes, const Body& body) {
    const int64_t step = CeilDiv(kTaskBytes, std::max<int64_t>(row_bytes, 1));
    ForEach(CeilDiv(rows, step), [&](int64_t task, int /*thread*/) {
      const int64_t end = std::min(rows, (task + 1) * step);
      for (int64_t row = task * step; row < end; ++row) body(row);
    });
  }

 private:
  static constexpr int64_t kTaskBytes = 128 << 10;

  struct Loop {
    int64_t tasks;
    const void* body;
    void (*call)(const void* body, int64_t task, int thread);
  };

  // Where threads wait for a condition on sequentially consistent atomics. Waking
  // costs no system call while they are still spinning.
  class Waiters {
   public:
    // May return early.
    template <typename Ready>
    void Await(const Ready& ready, std::chrono::microseconds spin);
    void WakeOne();
    void WakeAll();

   private:
    std::mutex mutex_;
    std::condition_variable woken_;
    std::atomic<int> asleep_ = 0;
  };

  template <typename Body>
  void Share(int64_t tasks, const Body& body) {
    if (tasks <= 1 || threads_ == 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    Run({tasks, &body, [](const void* erased, int64_t task, int thread) {
           (*static_cast<const Body*>(erased))(task, thread);
         }});
  }

  void Run(const Loop& loop);
  void RunTasks(int thread);
  void Serve(int thread, const Node& node);
  void Stop();

  static inline thread_local const ExpertdPacer* pacer_ = nullptr;

  const std::vector<Node> nodes_;
  const std::chrono::microseconds spin_;
  int threads_ = 1;
  std::mutex loop_mutex_;  // Held by the caller of the current loop.
  Loop loop_{};            // Read only by a thread that holds one of its tasks.
  alignas(64) std::atomic<int64_t> unclaimed_ = 0;  // Late claims take it below 0.
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) Waiters idle_workers_;
  Waiters caller_;
  std::vector<std::thread> workers_;
};

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_THREAD_POOL_H_
