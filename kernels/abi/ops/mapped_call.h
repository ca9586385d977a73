// What surrounds the kernels of a mapped call: one that a frontend launches on its own stream, and
// which no host thread sees end. So the device itself counts the call, and deals with its failure.

#ifndef EXPERTD_KERNELS_ABI_OPS_MAPPED_CALL_H_
#define EXPERTD_KERNELS_ABI_OPS_MAPPED_CALL_H_

#include "kernels/abi/base/types.h"

// Running totals, in device memory.
typedef struct ExpertdCallCounts {
  uint64_t calls;
  uint64_t tokens;
  uint64_t failures;
} ExpertdCallCounts;

// Says which call a failure belongs to. The words are the caller's to choose.
typedef struct ExpertdCallLabel {
  int64_t words[3];
} ExpertdCallLabel;

enum { EXPERTD_NO_FAILURE = 0, EXPERTD_WRITING_FAILURE = 1, EXPERTD_HAS_FAILURE = 2 };

// In pinned host memory. It keeps the first failure until the host sets `state` back.
typedef struct ExpertdFailureSlot {
  uint32_t state;
  ExpertdStatusRecord record;
  ExpertdCallLabel label;
} ExpertdFailureSlot;

enum { EXPERTD_MOST_COUNTED_IDS = 2048 };

typedef struct ExpertdCallEnd {
  ExpertdCallCounts* counts;
  int64_t tokens;
  // [T, K] i32, u32 or i64, optional: the ids that the routed experts took. Past
  // EXPERTD_MOST_COUNTED_IDS, every n-th token's ids count n times, from a token that moves on with
  // each call.
  ExpertdTensor ids;
  int64_t experts;
  // [experts + 1] in device memory: the tokens of each expert, and then the ids that were read.
  uint64_t* expert_tokens;

  // Null for a call that cannot fail. If it holds a report, every bit of `out` is set, which is
  // NaN, and the report goes to `failure`.
  const ExpertdStatusRecord* status;
  ExpertdTensor out;  // [T, H] of 16 or 32 bits
  ExpertdFailureSlot* failure;
  ExpertdCallLabel label;
} ExpertdCallEnd;

#endif  // EXPERTD_KERNELS_ABI_OPS_MAPPED_CALL_H_
