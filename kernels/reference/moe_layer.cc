#include "kernels/reference/moe_layer.h"

#include <cmath>

#include "kernels/ops/tensor.h"
#include "kernels/reference/fused_moe.h"
#include "kernels/reference/project.h"
#include "kernels/reference/route.h"

namespace expertd::ops {
namespace {

// Also writes the picks that were asked for.
std::vector<Slot> RouteTokens(const Layer& layer, const MoeLayerArgs& args,
                              const std::vector<int64_t>& tokens) {
  const std::vector<Row> logits =
      ProjectRows({.x = Present(args.router_input) ? args.router_input : args.x,
                   .weight = layer.router,
                   .bias = layer.router_bias,
                   .rms_epsilon = layer.rms_epsilon},
                  tokens);
  ExpertdRouteArgs routing = layer.routing;
  routing.propagate_nan = true;
  std::vector<Slot> slots;
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    const Scores scores = Score(routing, logits[row]);
    const std::vector<int64_t> ids = Pick(routing, scores, layer.top_k);
    const Row weights = Weigh(routing, scores, ids);
    StoreRow(Select(args.topk_weights, tokens[row]), weights);
    for (int64_t k = 0; k < layer.top_k; ++k) {
      if (Present(args.topk_ids)) StoreInt(args.topk_ids, {tokens[row], k}, ids[k]);
      const int64_t local = ids[k] - layer.first_expert;
      if (local >= 0 && local < layer.routed.spec.experts)
        slots.push_back({row, local, weights[k]});
    }
  }
  return slots;
}

std::vector<Row> RunShared(const HostLayer& host, const std::vector<Row>& x) {
  const std::vector<Row> gate = Linear(host.layer.shared_gate, {}, x);
  std::vector<Slot> slots;
  slots.reserve(x.size());
  for (int64_t row = 0; row < std::ssize(x); ++row) {
    slots.push_back({row, 0, gate[row].empty() ? 1 : 1 / (1 + std::exp(-gate[row][0]))});
  }
  return MixExperts({host.layer.shared.spec, host.shared, host.quantises_activations}, x, slots,
                    /*weight_on_input=*/false);
}

}  // namespace

void Reference(const HostLayer& host, const MoeLayerArgs& args, TokenSubset tokens) {
  const Layer& layer = host.layer;
  const std::vector<int64_t> listed = ListTokens(tokens, args.x.shape[0]);
  const std::vector<Slot> slots = RouteTokens(layer, args, listed);
  if (args.route_only) return;

  const bool latent = Present(layer.latent_in);
  const std::vector<Row> x = LoadRows(args.x, listed);
  std::vector<Row> out =
      MixExperts({layer.routed.spec, host.routed, host.quantises_activations},
                 latent ? Linear(layer.latent_in, {}, x) : x, slots, layer.weight_on_input);
  if (latent) out = Linear(layer.latent_out, {}, out);
  if (!host.shared.empty() && !args.skip_shared) {
    const std::vector<Row> shared = RunShared(host, x);
    for (size_t row = 0; row < out.size(); ++row) AddRow(out[row], shared[row]);
  }
  StoreRows(args.out, listed, out);
}

}  // namespace expertd::ops
