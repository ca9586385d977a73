#include "service/base/workers.h"

#include <utility>

#include "service/base/status.h"
#include "service/base/threads.h"

namespace expertd::service {
namespace {

thread_local const Workers* this_threads_workers = nullptr;

}  // namespace

Workers::~Workers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::jthread& thread : threads_) thread.join();
}

absl::Status Workers::Start() {
  const std::lock_guard lock(mutex_);
  return AddThread();
}

absl::Status Workers::AddThread() {
  EXPERTD_ASSIGN_OR_RETURN(std::jthread thread, StartThread("blocking calls", [this] { Run(); }));
  threads_.push_back(std::move(thread));
  return absl::OkStatus();
}

void Workers::Post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  Enqueue({std::move(task)});
}

void Workers::PostFor(uint64_t client, std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  Share& share = shares_[client];
  if (share.used == options_.threads_per_client) {
    return share.held.push_back({std::move(task), client});
  }
  ++share.used;
  Enqueue({std::move(task), client});
}

void Workers::PassOnShare(uint64_t client) {
  Share& share = shares_[client];
  if (!share.held.empty()) {
    tasks_.push_back(std::move(share.held.front()));  // The calling thread is free for it.
    share.held.pop_front();
  } else if (--share.used == 0) {
    shares_.erase(client);
  }
}

void Workers::Enqueue(Task task) {
  tasks_.push_back(std::move(task));
  if (tasks_.size() > idle_ && threads_.size() < options_.threads && !stopping_) {
    AddThread().IgnoreError();
  }
  wake_.notify_one();
}

void Workers::Dispatch(std::function<void()> task) {
  this_threads_workers == this ? task() : Post(std::move(task));
}

size_t Workers::waiting() {
  const std::lock_guard lock(mutex_);
  return tasks_.size();
}

void Workers::Run() {
  this_threads_workers = this;
  std::unique_lock lock(mutex_);
  while (true) {
    ++idle_;
    wake_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    --idle_;
    if (tasks_.empty()) return;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task.run, nullptr)();  // What it captured is destroyed outside the lock too.
    lock.lock();
    if (task.client) PassOnShare(*task.client);
  }
}

}  // namespace expertd::service
