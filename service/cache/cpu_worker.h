// The thread that runs the CPU's share of a cache's misses, together with the CPU module's pool.

#ifndef EXPERTD_SERVICE_CACHE_CPU_WORKER_H_
#define EXPERTD_SERVICE_CACHE_CPU_WORKER_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "service/cache/mailbox.h"
#include "service/device/device.h"

namespace expertd::service {

// Some experts of one call, whose sum goes to its mailbox.
struct CpuShare {
  std::shared_ptr<Mailbox> mailbox;
  const Experts* experts;
  ops::Rounding rounding;
  ExpertdCacheRequest request;
  std::vector<int32_t> ids;  // The call's, but -1 for the experts of others.
  bool adds;                 // To the sums of an earlier share.
  // If it is not 0, no other share follows, and the worker itself tells this call of its sums.
  uint64_t ends_call;

  // The worker sets these, `done` last.
  absl::Status status;
  double seconds = 0;
  std::atomic<bool> done = false;
};

class CpuWorker {
 public:
  // After a share, it looks for the next for `spin` before it sleeps.
  static absl::StatusOr<std::unique_ptr<CpuWorker>> Start(Device& cpu,
                                                          std::chrono::nanoseconds spin);

  // Shares run one at a time, in order. But one of far fewer tokens interrupts the running
  // one, so that a decode step does not wait for a prefill. A share stops if its mailbox closes.
  void Add(std::shared_ptr<CpuShare> share);

 private:
  // What a running share needs. One that interrupts it takes the next lane.
  struct Lane {
    CpuWorker& worker;
    Stream stream;
    Buffer scratch;
    const CpuShare* share = nullptr;
    double interrupted_seconds = 0;
  };

  explicit CpuWorker(Device& cpu) : cpu_(cpu) {}

  void Serve(const std::stop_token& stop, std::chrono::nanoseconds spin);
  // A share must be waiting. It takes the oldest, or to interrupt another the shortest, and returns
  // the seconds that it took with any interruptions.
  double RunNext();
  absl::Status AddLane();
  absl::Status Launch(Lane& lane);
  bool MustStop(const Lane& lane) const;
  bool MustYield(const Lane& lane) const;

  static constexpr int64_t kNoneWaiting = INT32_MAX;

  Device& cpu_;
  std::stop_token stop_;
  std::deque<Lane> lanes_;
  size_t busy_lanes_ = 0;
  std::mutex mutex_;
  std::condition_variable_any added_;
  std::deque<std::shared_ptr<CpuShare>> waiting_;      // Guarded by mutex_.
  std::atomic<int64_t> fewest_tokens_ = kNoneWaiting;  // Of any of those.
  std::jthread thread_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CACHE_CPU_WORKER_H_
