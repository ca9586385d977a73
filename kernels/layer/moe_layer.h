// MoeLayer: router, routed experts and shared experts. No module implements it; it is
// a list of the other ops.

#ifndef EXPERTD_KERNELS_LAYER_MOE_LAYER_H_
#define EXPERTD_KERNELS_LAYER_MOE_LAYER_H_

#include <array>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "kernels/abi/base/support.h"
#include "kernels/abi/ops/route.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/step.h"

namespace expertd::ops {

// Borrowed views of what is resident on one device. Start from `Layer{}`. Matrices
// have the experts' dtype or f32, and vectors f32.
struct Layer {
  // E, the number of routed experts in all shards, and H, the width of x.
  int64_t experts() const { return Present(router) ? router.shape[0] : unrouted_experts; }
  int64_t hidden() const { return Present(router) ? router.shape[1] : routed.spec.hidden; }

  // [E, H]. If it is absent the frontend routes, and every call gives its own picks.
  ExpertdTensor router;
  int64_t unrouted_experts;   // E, if there is no router.
  ExpertdTensor router_bias;  // [E], optional: added to the logits
  // If above 0, the router reads `router_input`, which it normalises as Project does.
  float rms_epsilon;
  // Its options, `bias`, `expert_scale` and `tid2eid`; the other tensors stay absent.
  ExpertdRouteArgs routing;
  int64_t top_k;

  StoredExperts routed;  // Experts first_expert, first_expert + 1, ... of E.
  int64_t first_expert;
  bool weight_on_input;

  // One expert that every token takes; spec.experts is 0 if there is none.
  StoredExperts shared;
  ExpertdTensor shared_gate;  // [1, H], optional: weights it by sigmoid(shared_gate * x)
  // An ungated shared expert's id and weight.
  ExpertdTensor zero;           // [1] i32 holding 0
  ExpertdTensor shared_weight;  // [1] f32

  // Around routed experts whose width L is not H; both or neither.
  ExpertdTensor latent_in;   // [L, H]
  ExpertdTensor latent_out;  // [H, L]
  // If above 0, latent_out normalises the experts' sum, as Project does.
  float latent_epsilon;

  // If above 0, the shared expert's f32 results are held for no more tokens than this at once.
  int64_t slab_tokens;
};

struct MoeLayerArgs {
  ExpertdTensor x;             // [T, H] the experts' dtype
  ExpertdTensor router_input;  // [T, H] optional: what the router reads in place of x
  ExpertdTensor out;           // out [T, H] x's dtype or f32; absent with route_only
  ExpertdTensor topk_weights;  // out [T, K] f32, optional
  ExpertdTensor topk_ids;      // out [T, K] i32, u32 or i64, optional
  bool route_only;
  bool skip_shared;
  // [T, K] f32 and [T, K] i32, u32 or i64, both or neither: they stand in for the router.
  ExpertdTensor given_weights;
  ExpertdTensor given_ids;
  bool skip_routed;
  ExpertdTensor input_ids;   // [T] i32 or i64: needed with the layer's tid2eid, else unread
  ExpertdTensor is_padding;  // [T] bool, optional: the router picks no expert for these rows
};

// Its tensors, of which some may be absent.
inline auto TensorsOf(const MoeLayerArgs& args) {
  return std::array{args.x,         args.router_input,  args.out,       args.topk_weights,
                    args.topk_ids,  args.given_weights, args.given_ids, args.input_ids,
                    args.is_padding};
}

// Neither reads a data pointer or a handle. The second takes a layer that has passed the first.
absl::Status Check(const Layer& layer);
absl::Status Check(const Layer& layer, const MoeLayerArgs& args);

// The arguments of a call that has every operand that the layer can take, in its widest dtype. They
// have no data, and serve to size a workspace.
MoeLayerArgs LargestCall(const Layer& layer, int64_t tokens);

// The steps of a call that has passed its check, to run in order on one stream. They
// need no check of their own, but each needs a status record; they can share one.
// `temporaries` deals out device memory that no client can reach and no kernel is
// given as scratch. Over a null base it only counts.
std::vector<Step> LayerSteps(const Layer& layer, const MoeLayerArgs& args,
                             BumpAllocator& temporaries);

// The step that runs the layer's routed experts alone.
Step RoutedStep(const Layer& layer, const ExpertdMoeSegment& segment, bool weight_on_input);

}  // namespace expertd::ops

#endif  // EXPERTD_KERNELS_LAYER_MOE_LAYER_H_
