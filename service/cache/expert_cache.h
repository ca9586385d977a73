// Layers whose routed experts lie in host memory, and a cache of them on one GPU. All have one
// spec. docs/placement.md describes it.

#ifndef EXPERTD_SERVICE_CACHE_EXPERT_CACHE_H_
#define EXPERTD_SERVICE_CACHE_EXPERT_CACHE_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "service/cache/dispatcher.h"

namespace expertd::service {

class ExpertCache {
 public:
  // How long its threads look for work before they sleep. That bridges a frontend's attention.
  static constexpr std::chrono::microseconds kSpin{2000};

  struct Options {
    ExpertdExpertsSpec spec;
    layer::CacheShape shape;
    int64_t first_expert = 0;              // Of each layer's, which it has shape.experts of.
    std::vector<int64_t> layers;           // Ascending.
    std::optional<int64_t> stream_tokens;  // See Dispatcher.
    bool batch_invariant = false;          // Likewise.
    bool exported = false;                 // Frontends can map the slots.
  };

  // A mailbox for the daemon's own calls.
  struct OwnMailbox {
    ~OwnMailbox() { mailbox->Close(); }

    std::shared_ptr<Mailbox> mailbox;
    Pinning pinning;
    uint64_t calls = 0;
  };

  // It takes the slots at once, and host memory as the experts are stored.
  static absl::StatusOr<std::unique_ptr<ExpertCache>> Create(Device& gpu,
                                                             std::shared_ptr<Device> cpu,
                                                             const Options& options);
  // Store each of a layer's experts here, and then pin it. Start follows the last.
  Experts& HostExperts(int64_t layer) { return Find(layer).experts; }
  absl::Status Pin(int64_t layer);
  absl::Status Start();

  // The rest is safe to use from several threads.

  Device& gpu() const { return gpu_; }
  const Options& options() const { return options_; }
  const Buffer& slots() const { return slots_; }
  CacheCounts Counts() const;

  // The cache serves it until it is closed. `lease` is charged for it, unless it is null.
  absl::StatusOr<std::shared_ptr<Mailbox>> OpenMailbox(Lease* lease);
  // One that is returned between two calls is kept for the next.
  absl::StatusOr<std::unique_ptr<OwnMailbox>> BorrowMailbox();
  void ReturnMailbox(std::unique_ptr<OwnMailbox> own);
  // After a write to a mailbox, by a caller that can.
  void Wake();
  // Whether its thread or its link has lately stood still.
  bool stalled() const { return Clock::now() - progress_.load() > std::chrono::seconds(1); }

 private:
  ExpertCache(Device& gpu, std::shared_ptr<Device> cpu, Options options)
      : gpu_(gpu), cpu_(std::move(cpu)), options_(std::move(options)) {}

  HostLayer& Find(int64_t layer);
  void Serve(const std::stop_token& stop);

  // A member may use those above it until it is destroyed.
  Device& gpu_;
  const std::shared_ptr<Device> cpu_;
  const Options options_;
  Buffer slots_;
  std::vector<HostLayer> layers_;
  std::unique_ptr<CpuWorker> worker_;

  mutable std::mutex mutex_;  // Guards this group. The thread holds it for one poll at a time.
  std::optional<Dispatcher> dispatcher_;
  // Each paused call has borrowed one. Pinning is slow, so all are kept until they are idle.
  std::vector<std::unique_ptr<OwnMailbox>> spares_;
  Clock::time_point all_borrowed_;  // When there was last no spare.
  bool woken_ = false;

  std::atomic<Clock::time_point> progress_;
  std::condition_variable_any wakeup_;
  std::jthread thread_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CACHE_EXPERT_CACHE_H_
