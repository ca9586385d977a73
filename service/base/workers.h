// Threads for what may block, which gRPC's threads and a device's must not.

#ifndef EXPERTD_SERVICE_BASE_WORKERS_H_
#define EXPERTD_SERVICE_BASE_WORKERS_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/status.h"

namespace expertd::service {

// A thread is added whenever all are busy, up to a limit, so a long task delays no short one. If
// it cannot start, the tasks wait for the threads that there are.
class Workers {
 public:
  struct Options {
    size_t threads;
    size_t threads_per_client;
  };

  explicit Workers(Options options) : options_(options) {}
  // Runs every task that was posted.
  ~Workers();

  // Starts the first thread, so that tasks never depend on starting another.
  absl::Status Start();

  void Post(std::function<void()> task);
  // A client's tasks beyond its share of the threads wait apart, so that others' overtake them.
  void PostFor(uint64_t client, std::function<void()> task);
  // As Post, but at once if this is one of the workers' own threads.
  void Dispatch(std::function<void()> task);
  // Tasks that wait only for a thread.
  size_t waiting();

 private:
  struct Task {
    std::function<void()> run;
    std::optional<uint64_t> client;
  };
  struct Share {
    size_t used = 0;  // Threads taken by tasks that run or are in tasks_.
    std::list<Task> held;
  };

  void Run();
  // These three need the lock.
  absl::Status AddThread();
  void Enqueue(Task task);
  void PassOnShare(uint64_t client);

  const Options options_;
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable wake_;
  std::deque<Task> tasks_;
  std::map<uint64_t, Share> shares_;
  std::vector<std::jthread> threads_;
  size_t idle_ = 0;
  bool stopping_ = false;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_WORKERS_H_
