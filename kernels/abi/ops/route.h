// Route: each token's K experts and their weights, from its logits.

#ifndef EXPERTD_KERNELS_ABI_OPS_ROUTE_H_
#define EXPERTD_KERNELS_ABI_OPS_ROUTE_H_

#include "kernels/abi/base/types.h"

// The values are those of expertd.v1.Scoring.
typedef enum ExpertdScoring {
  EXPERTD_SOFTMAX = 0,
  EXPERTD_SIGMOID = 1,
  EXPERTD_SQRT_SOFTPLUS = 2,
  EXPERTD_PRESCORED = 3,  // The logits are the scores.
} ExpertdScoring;

// Steps, for one token, in f32:
//  1. z = softcap * tanh(z / softcap), if softcap is not 0; then z += bias, if
//     `bias_on_logits`.
//  2. p = score(z); a p that is not finite becomes 0.
//  3. key = p + bias (p alone if `bias_on_logits`; z if `rank_by_logits`).
//  4. With n_group > 1, only the topk_group best groups' experts are candidates.
//     A group scores its largest key, or the sum of its two largest if
//     `group_top2`; equal groups go to the lower id.
//  5. Pick by key descending, id ascending; a NaN ranks below -inf. With
//     `tid2eid`, the picks are tid2eid[input_ids[t]] instead.
//  6. w = p at the picks, and S = their sum. Shared slots get ids E, E + 1, ...
//     and w = S / scale.
//  7. If `renormalize`, w /= S + epsilon. An epsilon of 0 stands for 1e-20 with
//     groups; without them, w /= S where S > 0.
//  8. w *= scale, unless `defer_scale`; a routed w *= expert_scale[id].
//  9. With `propagate_nan`, every w is NaN if step 2 scored any expert NaN, picked
//     or not. The ids stay as they are.
typedef struct ExpertdRouteArgs {
  ExpertdTensor logits;                // [T, E] f32, f16 or bf16
  ExpertdTensor bias;                  // [E] f32, optional
  ExpertdTensor expert_scale;          // [E] f32, optional
  ExpertdTensor is_padding;            // [T] bool, optional: ids -1, weights 0
  ExpertdTensor input_ids;             // [T] i32 or i64, with tid2eid
  ExpertdTensor tid2eid;               // [vocabulary, K - shared_slots] i32 or i64, optional
  ExpertdTensor topk_weights;          // out [T, K] f32
  ExpertdTensor topk_ids;              // out [T, K] i32, u32 or i64
  ExpertdTensor token_expert_indices;  // out [T, K] i32, optional: k * T + t
  ExpertdStatusRecord* status;
  ExpertdScoring scoring;
  float softcap;
  float scale;
  float epsilon;
  int32_t n_group;  // 0 or 1: no groups.
  int32_t topk_group;
  int32_t shared_slots;  // The last ones of the K.
  uint8_t renormalize;
  uint8_t bias_on_logits;
  uint8_t rank_by_logits;
  uint8_t group_top2;
  uint8_t defer_scale;
  uint8_t propagate_nan;
} ExpertdRouteArgs;

#endif  // EXPERTD_KERNELS_ABI_OPS_ROUTE_H_
