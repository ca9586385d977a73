// Threads for calls that wait on several daemons at once.

#ifndef EXPERTD_CLIENT_CPP_SHARDS_THREAD_POOL_H_
#define EXPERTD_CLIENT_CPP_SHARDS_THREAD_POOL_H_

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace expertd {
inline namespace api {

// Every task gets a thread at once, as tasks mostly wait. Threads are kept for the next. If none
// can start, the caller runs the tasks in turn. Thread-safe.
class ThreadPool {
 public:
  ~ThreadPool();

  // Returns when task(0) to task(count - 1) have. The caller runs at least one of them, and its
  // interrupt ends the waits of all.
  void Run(size_t count, absl::FunctionRef<void(size_t)> task);

 private:
  struct Round;

  // Runs the round's next task, whose entry has been taken from waiting_.
  void RunNext(Round& round, std::unique_lock<std::mutex>& lock);
  void Work();

  std::mutex mutex_;  // Guards the rest, and every Round.
  std::condition_variable wake_;
  std::deque<Round*> waiting_;  // Once for each task that has no thread yet.
  size_t busy_ = 0;             // Those tasks, and the ones that run.
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_SHARDS_THREAD_POOL_H_
