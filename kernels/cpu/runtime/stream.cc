#include "kernels/cpu/runtime/stream.h"

#include <pthread.h>

#include <utility>

#include "kernels/cpu/runtime/spin.h"

namespace expertd::cpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kLongTimeout{50};
constexpr std::chrono::milliseconds kNap{1};
constexpr int kNapsBeforeSleep = 20;

}  // namespace

Stream::Stream() : thread_([this] { Serve(); }) {}

Stream::~Stream() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wanted_.notify_one();
  thread_.join();
}

void Stream::Enqueue(Job job) {
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  ++enqueued_;
  const bool wake = std::exchange(asleep_, false);
  lock.unlock();
  if (wake) wanted_.notify_one();
}

bool Stream::Wait(uint64_t token, std::chrono::nanoseconds timeout) {
  const auto done = [&] { return finished_ >= token; };
  if (done()) return true;
  if (timeout.count() == 0 && demanded_ >= token) return false;
  const Clock::time_point deadline = Clock::now() + timeout;
  std::unique_lock lock(mutex_);
  if (timeout >= kLongTimeout) {
    while (!done() && CanStart() && Clock::now() < deadline) RunNext(lock);
    if (done()) return true;
  }
  if (demanded_ < token) demanded_ = token;
  lock.unlock();
  wanted_.notify_one();
  if (timeout >= kSpinTime && SpinUntil(done)) return true;
  if (Clock::now() >= deadline) return done();
  lock.lock();
  return progress_.wait_until(lock, deadline, done);
}

void Stream::RunNext(std::unique_lock<std::mutex>& lock) {
  const Job job = std::move(jobs_.front());
  jobs_.pop_front();
  running_ = true;
  lock.unlock();
  job();
  lock.lock();
  running_ = false;
  ++finished_;
  progress_.notify_all();
}

void Stream::Serve() {
  pthread_setname_np(pthread_self(), "cpu-stream");
  std::unique_lock lock(mutex_);
  for (int idle_naps = 0; !stopping_ || !jobs_.empty();) {
    if (CanStart()) {
      RunNext(lock);
      idle_naps = 0;
      if (CanStart()) continue;
      // Give way for a moment: a caller that polls is likely to be back at once.
      lock.unlock();
      SpinUntil([this] { return demanded_ > finished_; });
      lock.lock();
    } else if (idle_naps < kNapsBeforeSleep || !jobs_.empty()) {
      const uint64_t seen = enqueued_;
      wanted_.wait_for(lock, kNap);
      idle_naps = enqueued_ == seen && !running_ ? idle_naps + 1 : 0;
    } else {
      asleep_ = true;
      wanted_.wait(lock, [this] { return !asleep_ || stopping_; });
      idle_naps = 0;
    }
  }
}

}  // namespace expertd::cpu
