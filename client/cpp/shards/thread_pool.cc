#include "client/cpp/shards/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <system_error>

#include "client/cpp/base/interrupt.h"

namespace expertd {
inline namespace api {

struct ThreadPool::Round {
  absl::FunctionRef<void(size_t)> task;
  size_t next;
  size_t unfinished;
  std::condition_variable finished;
  std::atomic<bool> interrupted = false;
};

ThreadPool::~ThreadPool() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
}

void ThreadPool::Run(size_t count, absl::FunctionRef<void(size_t)> task) {
  if (count == 0) return;
  Round round = {.task = task, .next = 1, .unfinished = count - 1};
  std::unique_lock lock(mutex_);
  waiting_.insert(waiting_.end(), count - 1, &round);
  busy_ += count - 1;
  try {
    while (threads_.size() < busy_) threads_.emplace_back(&ThreadPool::Work, this);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): this thread stands in.
  }
  lock.unlock();
  for (size_t i = 1; i < count; ++i) wake_.notify_one();
  task(0);
  lock.lock();
  while (round.unfinished > 0) {
    if (const auto own = std::ranges::find(waiting_, &round); own != waiting_.end()) {
      waiting_.erase(own);
      RunNext(round, lock);
    } else if (round.finished.wait_for(lock, kWaitSlice) == std::cv_status::timeout) {
      lock.unlock();
      round.interrupted = Interrupted();
      lock.lock();
    }
  }
}

void ThreadPool::RunNext(Round& round, std::unique_lock<std::mutex>& lock) {
  const size_t index = round.next++;
  lock.unlock();
  round.task(index);
  lock.lock();
  --busy_;
  if (--round.unfinished == 0) round.finished.notify_one();
}

void ThreadPool::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !waiting_.empty(); });
    if (waiting_.empty()) return;
    Round& round = *waiting_.front();
    waiting_.pop_front();
    const InterruptScope scope([&round] { return round.interrupted.load(); });
    RunNext(round, lock);
  }
}

}  // namespace api
}  // namespace expertd
