// Takes the calls in a cache's mailboxes through their rounds: see kernels/abi/ops/cached_call.h.
// It never waits, so a caller that stops holds up no other. Such a caller keeps its slots pinned,
// and with no slot free the CPU takes a miss. Only batch-invariant calls wait for a slot instead.

#ifndef EXPERTD_SERVICE_CACHE_DISPATCHER_H_
#define EXPERTD_SERVICE_CACHE_DISPATCHER_H_

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "service/cache/cpu_worker.h"
#include "service/cache/fetcher.h"
#include "service/cache/mailbox.h"
#include "service/cache/policy.h"
#include "service/cache/split.h"

namespace expertd::service {

// A layer's one copy of its routed experts.
struct HostLayer {
  int64_t number;  // The checkpoint's.
  Buffer images;
  Experts experts;  // The CPU's, on those images.
  Pinning pinning;
};

// Totals since the cache began. An expert counts once for each call that picks it.
struct CacheCounts {
  struct Layer {
    int64_t number = 0;
    uint64_t hits = 0;
    uint64_t fetched = 0;  // Misses that the call waited for.
    uint64_t on_cpu = 0;
    std::vector<bool> held;  // By expert: whether it has a slot now.
  };

  std::vector<Layer> layers;
  uint64_t copies = 0;  // All fetches, also those that no call waited for.
  // The latest estimates, for one expert. The CPU's is for one token.
  double fetch_seconds = 0;
  double cpu_seconds = 0;
};

// One thread at a time may use it.
class Dispatcher {
 public:
  struct Parts {
    layer::CacheShape shape;
    absl::Span<const HostLayer> layers;  // In the order of their numbers.
    char* slots;
    Stream link;
    CpuWorker& cpu;
    // Calls of so many tokens or more fetch all their misses, and others none. Without it, the
    // misses are split.
    std::optional<int64_t> stream_tokens;
    // The GPU takes every expert, in the round that its number gives it: see layer::FixedRounds.
    bool batch_invariant = false;
  };

  explicit Dispatcher(Parts parts);

  void Add(std::shared_ptr<Mailbox> mailbox) { callers_.push_back({std::move(mailbox)}); }
  size_t mailboxes() const { return callers_.size(); }
  void CloseAbandoned();

  // Does what can be done now, and says whether anything had changed. After an error, which is the
  // GPU's, every mailbox is closed.
  absl::StatusOr<bool> Poll();
  // Whether something is under way that will end without a caller's doing.
  bool busy() const;
  std::optional<Clock::time_point> copying_since() const { return fetcher_.copying_since(); }

  CacheCounts Counts() const;

 private:
  using Need = CachePolicy::Need;

  // A mailbox, and its latest call.
  struct Caller {
    std::shared_ptr<Mailbox> mailbox;
    uint64_t call = 0;
    bool active = false;
    ExpertdCacheRequest request = {};
    int32_t layer = 0;  // In `layers_`.
    bool bulk = false;
    std::vector<int32_t> ids;

    // A round is *staged* when its experts have slots, and their fetches have been queued.
    std::array<std::vector<Need>, EXPERTD_MAX_ROUNDS> rounds;
    int32_t staged = 0, granted = 0, released = 0;
    int32_t reserved = 0;  // Fixed rounds that have been promised their slots.

    std::vector<Need> for_cpu;  // Not yet in a share.
    std::shared_ptr<CpuShare> share;
    std::vector<int32_t> share_tokens;  // Of its experts.
    Clock::time_point share_due;
    std::optional<Clock::time_point> share_began;  // Unless it had another's to wait for.
    bool has_sums = false;
    bool summed = false;
  };

  bool Advance(Caller& caller);
  bool Read(Caller& caller);
  void Begin(Caller& caller);
  // Returns the seconds until both sides are done.
  double SplitMisses(Caller& caller, std::vector<Need>& misses, size_t under_way);
  void DealFixedRounds(Caller& caller);
  bool Reserve(Caller& caller);
  bool StageRounds(Caller& caller);
  // False if the round must wait for slots.
  bool Stage(Caller& caller, std::vector<Need>& round);
  void FetchWhileIdle(const Caller& caller, std::span<const Need> misses, double seconds);
  void FetchNextLayer(const Caller& caller);
  void QueueFetch(int32_t layer, int32_t expert, int32_t slot, bool bulk);
  bool Grant(Caller& caller);
  void StartShare(Caller& caller);
  bool EndShare(Caller& caller);
  void Release(Caller& caller, int32_t rounds);

  const layer::CacheShape shape_;
  const absl::Span<const HostLayer> layers_;
  const uint64_t image_bytes_;
  const std::optional<int64_t> stream_tokens_;
  const bool batch_invariant_;
  CpuWorker& cpu_;
  CachePolicy policy_;
  Split split_;
  Fetcher fetcher_;
  absl::Status link_status_;
  std::list<Caller> callers_;
  int64_t reserved_slots_ = 0;  // Of all callers' `reserved` rounds that have not been released.
  CacheCounts counts_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CACHE_DISPATCHER_H_
