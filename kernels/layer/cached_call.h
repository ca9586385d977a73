// A FusedMoe on cached experts as launches. kernels/abi/ops/cached_call.h has the protocol.
//
// A call that is too long for the mailbox runs in *slabs* of its tokens, each a call to the cache.

#ifndef EXPERTD_KERNELS_LAYER_CACHED_CALL_H_
#define EXPERTD_KERNELS_LAYER_CACHED_CALL_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/abi/module.h"
#include "kernels/ops/step.h"

namespace expertd::layer {

// What both ends of a mailbox know.
struct CacheShape {
  int64_t experts;  // Of each layer.
  int64_t hidden;
  int64_t top_k;
  int64_t tokens;  // That a mailbox holds, with top_k picks each.
  int64_t slots;
};

// The fewest slots with which a long call can fetch all of a layer's experts.
int64_t LeastSlots(int64_t experts);

// The order of a token's sum follows the rounds. So batch-invariant calls always fetch in this many
// rounds, each of which has a fixed range of so many experts, hits included.
int32_t FixedRounds(const CacheShape& shape);
int64_t FixedRoundExperts(const CacheShape& shape);

// Whether a call picks nearly all of a layer's experts, as a prefill does.
constexpr bool IsBulk(int64_t picks, int64_t experts) { return picks >= 4 * experts; }

ExpertdMailbox LayOutMailbox(const CacheShape& shape, BumpAllocator& memory);

// A call with only its scratch, which serves `whole` and shorter calls.
ExpertdCachedCall TakeCachedScratch(const CacheShape& shape, const ops::FusedMoeCall& whole,
                                    BumpAllocator& memory);

// Makes `call` the slab of `whole` that begins at `first_token`. Returns where the next begins.
int64_t DescribeSlab(const CacheShape& shape, const ops::FusedMoeCall& whole, int64_t first_token,
                     ExpertdCachedCall& call);

// The launch that adds a round's experts to the slab's `sums`. The first one starts them.
ops::FusedMoeCall RoundOf(const ops::FusedMoeCall& whole, const ExpertdCachedCall& slab,
                          bool first);

// Writes the slab's ids as a mailbox has them, and reports bad ones. Its ids and its expert map
// are in host memory.
void CheckPicks(const ExpertdCachedCall& slab, int32_t* ids);

// Why the calls of a closed mailbox fail.
absl::Status ClosedMailboxError(uint64_t cause);

// For a frontend. `call` has its scratch, its mailbox, and the request's layer.
absl::Status EnqueueRounds(const ExpertdSharing& sharing, ExpertdStream* stream,
                           const ExpertdKernel& kernel, void* scratch, const CacheShape& shape,
                           const ops::FusedMoeCall& whole, ExpertdCachedCall call);

}  // namespace expertd::layer

#endif  // EXPERTD_KERNELS_LAYER_CACHED_CALL_H_
