// A large copy on several threads. One core copies only a few times as fast as gRPC sends.

#ifndef EXPERTD_COMMON_COPIER_H_
#define EXPERTD_COMMON_COPIER_H_

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

namespace expertd::v1 {

// Gathers any number of sources into one destination, and is run once.
class Copier {
 public:
  explicit Copier(void* to) : to_(static_cast<char*>(to)) {}

  // The bytes must stay until Run returns.
  void Append(const void* from, size_t bytes) {
    for (size_t at = 0; at < bytes; at += kPartBytes) {
      work_->parts.push_back({to_ + bytes_ + at, static_cast<const char*>(from) + at,
                              std::min(kPartBytes, bytes - at)});
    }
    bytes_ += bytes;
  }

  void Run() {
    // Nobody waits for a helper that finds no core in time: it will find nothing left to do.
    try {
      for (size_t i = Threads(); i > 1; --i) std::thread([work = work_] { work->Do(); }).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads do it.
    }
    work_->Do();
    while (work_->done < work_->parts.size()) std::this_thread::yield();
  }

 private:
  static constexpr size_t kPartBytes = 128 << 10;
  static constexpr size_t kBytesPerThread = 1 << 20;
  static constexpr size_t kMostThreads = 8;

  struct Part {
    char* to;
    const char* from;
    size_t bytes;
  };

  struct Work {
    void Do() {
      for (size_t i = next++; i < parts.size(); i = next++, ++done)
        std::memcpy(parts[i].to, parts[i].from, parts[i].bytes);
    }

    std::vector<Part> parts;
    std::atomic<size_t> next = 0;
    std::atomic<size_t> done = 0;
  };

  size_t Threads() const {
    cpu_set_t cpus;
    if (bytes_ < 2 * kBytesPerThread || sched_getaffinity(0, sizeof cpus, &cpus) != 0) return 1;
    return std::min<size_t>(
        {bytes_ / kBytesPerThread, kMostThreads, static_cast<size_t>(CPU_COUNT(&cpus))});
  }

  char* const to_;
  size_t bytes_ = 0;
  const std::shared_ptr<Work> work_ = std::make_shared<Work>();
};

}  // namespace expertd::v1

#endif  // EXPERTD_COMMON_COPIER_H_
