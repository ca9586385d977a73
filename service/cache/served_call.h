// A served call on cached experts. The thread that launches it plays the part that a mapped
// frontend's GPU has in kernels/abi/ops/cached_call.h, so it needs nothing special of a module.

#ifndef EXPERTD_SERVICE_CACHE_SERVED_CALL_H_
#define EXPERTD_SERVICE_CACHE_SERVED_CALL_H_

#include <cstdint>
#include <functional>

#include "service/cache/expert_cache.h"
#include "service/engine/stage.h"

namespace expertd::service {

// The stages of a call on one cached layer.
class CachedStages final : public StagePolicy {
 public:
  struct Options {
    layer::CacheShape shape;
    ExpertCache* cache = nullptr;  // It outlives the stages. Without it they serve only for sizes.
    int64_t layer = 0;
    bool cpu_only = false;  // The CPU takes all the routed experts.
  };

  // One call to the cache, with its scratch in device memory.
  struct Call {
    ExpertCache* cache;
    ExpertdCachedCall slab;
    float* cpu_sums;  // Like the slab's `sums`, and after them.
  };

  explicit CachedStages(const Options& options) : options_(options) {}

  Call TakeScratch(const ops::FusedMoeCall& whole, BumpAllocator& memory) const;
  void Append(const ops::Step& step, BumpAllocator& temporaries, Stages& stages) const override;

 private:
  Options options_;
};

struct CachedLaunch {
  const CachedStages::Call& call;
  const ops::FusedMoeCall& whole;
  Stream& stream;
  const ExpertdKernel& kernel;
  void* scratch;
};

// Runs calls on different caches at the same time, and returns when all their work is done. `pause`
// is as in KernelLaunch.
absl::Status RunCached(absl::Span<const CachedLaunch> launches,
                       const std::function<absl::Status()>& pause);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CACHE_SERVED_CALL_H_
