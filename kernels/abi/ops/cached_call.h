// How a caller and the daemon's expert cache work together on one FusedMoe.
//
// They meet in a *mailbox* in host memory, which carries one call at a time. The caller writes its
// tokens and their picks there, and asks. The cache then *grants* it a fixed number of *rounds*.
// Each names experts that are in the cache's slots, which stay as they are until the caller has
// *passed* that round. Round 0 has the hits, and the later ones have fetched experts. Meanwhile the
// CPU takes the other misses, and leaves their sum in the mailbox.
//
// The caller is a frontend's GPU, whose launches may be in a graph, or a thread of the daemon.

#ifndef EXPERTD_KERNELS_ABI_OPS_CACHED_CALL_H_
#define EXPERTD_KERNELS_ABI_OPS_CACHED_CALL_H_

#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/fused_moe.h"

enum { EXPERTD_MAX_ROUNDS = 9 };

typedef struct ExpertdCacheRequest {
  int32_t layer;  // The checkpoint's number.
  int32_t tokens;
  int32_t k;
  int32_t rounds;
  int32_t weight_on_input;
  int32_t cpu_only;  // The CPU is to take the hits too.
} ExpertdCacheRequest;

// Why a mailbox is closed. Its calls then fail without waiting.
enum { EXPERTD_OPEN = 0, EXPERTD_DAEMON_GONE = 1, EXPERTD_TIMED_OUT = 2 };

// Each word but `closed` is a expertd::Mark of the latest call. What it announces is written first.
typedef struct ExpertdMailboxHead {
  // The caller writes these.
  alignas(64) uint64_t asked;
  ExpertdCacheRequest request;
  alignas(64) uint64_t passed;  // Counts rounds, and then one more for having read the CPU's sums.

  // The cache writes these.
  alignas(64) uint64_t granted;  // Counts rounds.
  uint64_t summed;               // Counts 1 if the CPU had no share, and 2 if `sums` has it.
  uint64_t closed;               // Anyone may set it.
} ExpertdMailboxHead;

// Where its parts are, for calls of up to so many tokens and picks. All are dense.
typedef struct ExpertdMailbox {
  ExpertdMailboxHead* head;
  int32_t* slots;  // [EXPERTD_MAX_ROUNDS, stored experts]: each round's ExpertdFusedMoeArgs::images
  int32_t* ids;    // [T, K]: stored experts, or -1
  float* weights;  // [T, K]
  uint16_t* x;     // [T, H]
  float* sums;     // [T, H]
  int64_t tokens;
  int64_t picks;
} ExpertdMailbox;

// In a frontend's device memory, and zeros at first. With it, its streams take turns at a mailbox.
typedef struct ExpertdMailboxTurn {
  uint64_t calls;
  uint32_t taken;
} ExpertdMailboxTurn;

// In scratch: what one call's kernels tell each other.
typedef struct ExpertdCallProgress {
  uint64_t call;  // Its number, or 0 if it never got its turn.
  uint64_t began_ns;
  uint32_t failed;
  uint32_t has_sums;
} ExpertdCallProgress;

// A frontend's side of a call.
typedef struct ExpertdCachedCall {
  ExpertdMailbox mailbox;  // Pinned.
  ExpertdMailboxTurn* turn;
  uint64_t timeout_ns;
  ExpertdCacheRequest request;
  // The request's tokens, which begin at `first_token` of a longer call. A bad id is reported to
  // `status` as FusedMoe does it, and a closed mailbox as EXPERTD_INDEX_MAILBOX.
  ExpertdMoeSegment segment;
  int64_t first_token;
  int64_t first_expert;
  int64_t global_experts;
  int64_t experts;  // That are stored.

  // Scratch.
  ExpertdCallProgress* progress;
  int32_t* ids;    // out [T, K], as in the mailbox
  int32_t* slots;  // out [experts], of the round that has begun
  float* sums;     // [T, H] from the last round. With the CPU's, they become `segment.out`.
} ExpertdCachedCall;

namespace expertd {

// A call's number, and a count that only grows during that call.
EXPERTD_HOST_DEVICE constexpr uint64_t Mark(uint64_t call, uint64_t count) {
  return call << 8 | count;
}

}  // namespace expertd

#endif  // EXPERTD_KERNELS_ABI_OPS_CACHED_CALL_H_
