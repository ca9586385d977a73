#include "kernels/cpu/runtime/thread_pool.h"

#include <pthread.h>

#include <utility>

#include "kernels/cpu/runtime/spin.h"

namespace expertd::cpu {

template <typename Ready>
void ThreadPool::Waiters::Await(const Ready& ready, std::chrono::microseconds spin) {
  if (SpinUntil(ready)) return;
  // Any other thread that wants the core gets it.
  for (auto spun = std::chrono::microseconds(0); spun < spin; spun += kSpinTime) {
    std::this_thread::yield();
    if (SpinUntil(ready)) return;
  }
  std::unique_lock lock(mutex_);
  ++asleep_;
  // One sleep at most: a worker that wakes too late for one loop should be
  // spinning when the next begins.
  if (!ready()) woken_.wait(lock);  // NOLINT(bugprone-spuriously-wake-up-functions)
  --asleep_;
}

void ThreadPool::Waiters::WakeOne() {
  if (asleep_ == 0) return;
  // A sleeper holds the mutex from its last look at the condition until it waits.
  {
    const std::lock_guard lock(mutex_);
  }
  woken_.notify_one();
}

void ThreadPool::Waiters::WakeAll() {
  const std::lock_guard lock(mutex_);
  woken_.notify_all();
}

ThreadPool::ThreadPool(std::vector<Node> nodes, std::chrono::microseconds spin)
    : nodes_(std::move(nodes)), spin_(spin) {
  try {
    for (const Node& node : nodes_) {
      for (int i = &node == nodes_.data() ? 1 : 0; i < node.threads; ++i) {
        workers_.emplace_back([this, thread = threads_++, &node] { Serve(thread, node); });
      }
    }
  } catch (...) {
    Stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { Stop(); }

void ThreadPool::Stop() {
  stopping_ = true;
  idle_workers_.WakeAll();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(const Loop& loop) {
  const std::lock_guard lock(loop_mutex_);
  loop_ = loop;
  unfinished_ = loop.tasks;
  unclaimed_ = loop.tasks;
  RunTasks(0);
  while (unfinished_ != 0) caller_.Await([this] { return unfinished_ == 0; }, spin_);
}

void ThreadPool::RunTasks(int thread) {
  // Cores take turns to write a cache line, but can all read it at once.
  const auto claim = [this] { return unclaimed_ > 0 ? unclaimed_-- : 0; };
  int64_t left = claim();
  // Each thread that joins wakes two more, so that none pays for waking all.
  if (left > 1) idle_workers_.WakeOne();
  if (left > 2) idle_workers_.WakeOne();
  int64_t finished = 0;
  for (; left > 0; left = claim(), ++finished) {
    loop_.call(loop_.body, loop_.tasks - left, thread);
  }
  if (finished > 0 && unfinished_.fetch_sub(finished) == finished) caller_.WakeOne();
}

void ThreadPool::Serve(int thread, const Node& node) {
  if (nodes_.size() > 1) MoveTo(node);
  pthread_setname_np(pthread_self(), "cpu-worker");
  while (!stopping_) {
    idle_workers_.Await([this] { return unclaimed_ > 0 || stopping_; }, spin_);
    if (unclaimed_ > 0) RunTasks(thread);
  }
}

}  // namespace expertd::cpu
