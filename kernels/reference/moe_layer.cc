#include "kernels/reference/moe_layer.h"

#include <cmath>
#include <numeric>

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
    std::vector<int64_t> ids = Pick(routing, scores, layer.top_k);
    for (int64_t k = 0; k < layer.top_k && Present(routing.tid2eid); ++k) {
      ids[k] = LoadInt(routing.tid2eid, {LoadInt(args.input_ids, {tokens[row]}), k});
    }
    Row weights = Weigh(routing, scores, ids);
    if (Present(args.is_padding) && LoadInt(args.is_padding, {tokens[row]}) != 0) {
      ids.assign(layer.top_k, -1);
      weights.assign(layer.top_k, 0);
    }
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
    slots.push_back({row, 0,
                     gate[row].empty() ? LoadFloat(host.layer.shared_weight, {0})
                                       : 1 / (1 + std::exp(-gate[row][0]))});
  }
  return MixExperts({host.layer.shared.spec, host.shared, host.quantising}, x, slots,
                    /*weight_on_input=*/false);
}

void DivideByRms(Row& row, double epsilon) {
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  const double root = std::sqrt(squares / static_cast<double>(row.size()) + epsilon);
  for (double& value : row) value /= root;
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
      MixExperts({layer.routed.spec, host.routed, host.quantising},
                 latent ? Linear(layer.latent_in, {}, x) : x, slots, layer.weight_on_input);
  if (layer.latent_epsilon > 0) {
    for (Row& row : out) DivideByRms(row, layer.latent_epsilon);
  }
  if (latent) out = Linear(layer.latent_out, {}, out);
  if (!host.shared.empty() && !args.skip_shared) {
    const std::vector<Row> shared = RunShared(host, x);
    for (size_t row = 0; row < out.size(); ++row) AddRow(out[row], shared[row]);
  }
  StoreRows(args.out, listed, out);
}

}  // namespace expertd::ops
