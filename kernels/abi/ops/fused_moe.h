// FusedMoe: out[t] = sum over k of topk_weights[t,k] * expert(topk_ids[t,k], x[t]).

#ifndef EXPERTD_KERNELS_ABI_OPS_FUSED_MOE_H_
#define EXPERTD_KERNELS_ABI_OPS_FUSED_MOE_H_

#include "kernels/abi/base/experts.h"
#include "kernels/abi/base/types.h"

enum { EXPERTD_MAX_SEGMENTS = 16 };

// One caller's tokens. An id of -1, or of an expert that is not stored here,
// skips its slot. Any other id outside [0, global_experts), or a map entry
// outside [-1, stored experts) that an id selects, skips it and is reported.
typedef struct ExpertdMoeSegment {
  ExpertdTensor x;             // [T, H] the weights' dtype; T may be 0
  ExpertdTensor topk_weights;  // [T, K] f32
  ExpertdTensor topk_ids;      // [T, K] i32, u32 (all ones is -1) or i64
  // [G] i32, optional: global id -> stored expert or -1. It takes the place of
  // first_expert, and G that of global_experts.
  ExpertdTensor expert_map;
  ExpertdTensor addend;  // [T, H] f32, optional: added before out is rounded
  ExpertdTensor out;     // out [T, H] x's dtype or f32
  ExpertdStatusRecord* status;
} ExpertdMoeSegment;

typedef struct ExpertdFusedMoeArgs {
  const ExpertdExperts* experts;
  // 1 to EXPERTD_MAX_SEGMENTS of them, with one K.
  const ExpertdMoeSegment* const* segments;
  int64_t segment_count;
  int64_t first_expert;  // The global id of stored expert 0.
  int64_t global_experts;
  // K = 1: x becomes round(x * round(weight)), and the sum is not weighted.
  uint8_t weight_on_input;
  // [stored experts] i32, optional, for placed experts: which image each one is, or -1 to skip it.
  // That may be past the spec's number of experts. It is not checked, so no client may reach it.
  // Activations are then never quantised, as the CPU may be taking some of the experts.
  ExpertdTensor images;
} ExpertdFusedMoeArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_FUSED_MOE_H_
