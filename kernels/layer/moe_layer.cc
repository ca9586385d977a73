#include "kernels/layer/moe_layer.h"

#include <algorithm>
#include <utility>

#include "kernels/ops/checker.h"

namespace expertd::ops {
namespace {

bool HasShared(const Layer& layer) { return layer.shared.spec.experts != 0; }

// One value as a [tokens, 1] tensor.
ExpertdTensor Broadcast(const ExpertdTensor& constant, int64_t tokens) {
  ExpertdTensor view = DenseView(constant.data, constant.dtype, {tokens, 1});
  view.strides[0] = 0;
  return view;
}

struct Picks {
  ExpertdTensor weights;
  ExpertdTensor ids;
};

// Some of a call's tokens.
struct Slab {
  // Their rows of one of the call's tensors, and of a temporary that all slabs share.
  ExpertdTensor Of(const ExpertdTensor& tensor) const { return Slice(tensor, first, count); }
  ExpertdTensor Head(const ExpertdTensor& tensor) const { return Slice(tensor, 0, count); }

  int64_t first;
  int64_t count;
};

// A NaN score gives NaN weights, and so a NaN row: weights of 0 would hide the fault.
ExpertdRouteArgs RouteInto(ExpertdRouteArgs options, const ExpertdTensor& logits,
                           const Picks& picks) {
  options.logits = logits;
  options.topk_weights = picks.weights;
  options.topk_ids = picks.ids;
  options.propagate_nan = true;
  return options;
}

class Composer {
 public:
  Composer(const Layer& layer, const MoeLayerArgs& args, BumpAllocator& temporaries)
      : layer_(layer), args_(args), temporaries_(temporaries), tokens_(args.x.shape[0]) {}

  std::vector<Step> Compose() && {
    steps_.reserve(HasShared(layer_) ? 9 : 4);
    if (args_.skip_routed) {
      RunShared({0, tokens_}, GateShared(), args_.out);
      return std::move(steps_);
    }
    const Picks picks =
        Present(args_.given_ids) ? Picks{args_.given_weights, args_.given_ids} : RouteTokens();
    if (!args_.route_only) RunExperts(picks);
    return std::move(steps_);
  }

 private:
  ExpertdTensor Temporary(ExpertdDType dtype, int64_t rows, int64_t columns) {
    const char* const data = temporaries_.Take<char>(rows * columns * ElementBytes(dtype));
    return DenseView(data, dtype, {rows, columns});
  }
  ExpertdTensor Temporary(ExpertdDType dtype, int64_t columns) {
    return Temporary(dtype, tokens_, columns);
  }

  Picks TemporaryPicks(int64_t k) { return {Temporary(EXPERTD_F32, k), Temporary(EXPERTD_I32, k)}; }

  // The client could rewrite picks in its own memory, so the experts read a copy.
  Picks RouteTokens() {
    const ExpertdTensor logits = Temporary(EXPERTD_F32, layer_.router.shape[0]);
    steps_.emplace_back(
        ExpertdProjectArgs{.x = Present(args_.router_input) ? args_.router_input : args_.x,
                           .weight = layer_.router,
                           .bias = layer_.router_bias,
                           .out = logits,
                           .rms_epsilon = layer_.rms_epsilon});
    ExpertdRouteArgs routing = layer_.routing;
    if (Present(routing.tid2eid)) routing.input_ids = args_.input_ids;
    routing.is_padding = args_.is_padding;
    const Picks own = TemporaryPicks(layer_.top_k);
    if (Present(args_.topk_weights) || Present(args_.topk_ids)) {
      const Picks asked = {Present(args_.topk_weights) ? args_.topk_weights : own.weights,
                           Present(args_.topk_ids) ? args_.topk_ids : own.ids};
      steps_.emplace_back(RouteInto(routing, logits, asked));
    }
    if (!args_.route_only) steps_.emplace_back(RouteInto(routing, logits, own));
    return own;
  }

  Picks GateShared() {
    if (!Present(layer_.shared_gate)) {
      return {Broadcast(layer_.shared_weight, tokens_), Broadcast(layer_.zero, tokens_)};
    }
    const ExpertdTensor logit = Temporary(EXPERTD_F32, 1);
    const Picks picks = TemporaryPicks(1);
    steps_.emplace_back(
        ExpertdProjectArgs{.x = args_.x, .weight = layer_.shared_gate, .out = logit});
    steps_.emplace_back(RouteInto({.scoring = EXPERTD_SIGMOID, .scale = 1}, logit, picks));
    return picks;
  }

  void RunExperts(const Picks& picks) {
    const bool shared = HasShared(layer_) && !args_.skip_shared;
    // A bad given id is reported by its place in the step, so that must be the whole call.
    const bool whole = !shared || layer_.slab_tokens == 0 || Present(args_.given_ids);
    const int64_t size = whole ? tokens_ : std::min(tokens_, layer_.slab_tokens);
    const Picks gates = shared ? GateShared() : Picks{};
    const ExpertdTensor sums =
        shared ? Temporary(EXPERTD_F32, size, args_.x.shape[1]) : ExpertdTensor{};
    ExpertdTensor latent[2] = {};
    for (ExpertdTensor& each : latent) {
      if (Present(layer_.latent_in))
        each = Temporary(args_.x.dtype, size, layer_.routed.spec.hidden);
    }
    int64_t first = 0;
    do {
      const Slab slab = {first, std::min(size, tokens_ - first)};
      if (shared) RunShared(slab, gates, slab.Head(sums));
      RunRouted(slab, picks, slab.Head(sums), slab.Head(latent[0]), slab.Head(latent[1]));
    } while ((first += size) < tokens_);
  }

  void RunShared(const Slab& slab, const Picks& gates, const ExpertdTensor& out) {
    steps_.emplace_back(FusedMoeCall(layer_.shared, {.global_experts = 1},
                                     {.x = slab.Of(args_.x),
                                      .topk_weights = slab.Of(gates.weights),
                                      .topk_ids = slab.Of(gates.ids),
                                      .out = out}));
  }

  void RunRouted(const Slab& slab, const Picks& picks, const ExpertdTensor& addend,
                 const ExpertdTensor& latent_x, const ExpertdTensor& latent_y) {
    const ExpertdTensor x = slab.Of(args_.x), out = slab.Of(args_.out);
    ExpertdMoeSegment segment = {.topk_weights = slab.Of(picks.weights),
                                 .topk_ids = slab.Of(picks.ids)};
    if (!Present(layer_.latent_in)) {
      segment.x = x;
      segment.addend = addend;
      segment.out = out;
      steps_.push_back(RoutedStep(layer_, segment, layer_.weight_on_input));
      return;
    }
    segment.x = latent_x;
    segment.out = latent_y;
    steps_.emplace_back(ExpertdProjectArgs{.x = x, .weight = layer_.latent_in, .out = latent_x});
    steps_.push_back(RoutedStep(layer_, segment, layer_.weight_on_input));
    steps_.emplace_back(ExpertdProjectArgs{.x = latent_y,
                                           .weight = layer_.latent_out,
                                           .addend = addend,
                                           .out = out,
                                           .rms_epsilon = layer_.latent_epsilon});
  }

  const Layer& layer_;
  const MoeLayerArgs& args_;
  BumpAllocator& temporaries_;
  const int64_t tokens_;
  std::vector<Step> steps_;
};

void CheckRouter(const Layer& layer, Checker& check) {
  const int64_t experts = layer.router.shape[0];
  check.Input("the router", layer.router, {layer.routed.spec.dtype, EXPERTD_F32}, {kAny, kAny});
  check.Size("the router", experts, "experts", 1, kMaxExperts);
  check.Size("the router", layer.router.shape[1], "columns", 1, kMaxWidth);
  check.OptionalInput("the router's bias", layer.router_bias, {EXPERTD_F32}, {experts});
  check.Finite("rms_epsilon", layer.rms_epsilon);
  check.Require(layer.rms_epsilon >= 0, "rms_epsilon is ", layer.rms_epsilon,
                ", but must not be negative");
  ExpertdRouteArgs routing = layer.routing;
  check.Require(routing.shared_slots == 0 && !routing.defer_scale,
                "a layer's router takes no shared_slots or defer_scale");
  if (Present(routing.tid2eid)) routing.input_ids = DenseView(nullptr, EXPERTD_I32, {0});
  const Picks picks = {DenseView(nullptr, EXPERTD_F32, {0, layer.top_k}),
                       DenseView(nullptr, EXPERTD_I32, {0, layer.top_k})};
  check.Add(Check(RouteInto(routing, DenseView(nullptr, EXPERTD_F32, {0, experts}), picks)));
}

void CheckShared(const Layer& layer, Checker& check) {
  const ExpertdExpertsSpec& spec = layer.shared.spec;
  const ExpertdDType dtype = layer.routed.spec.dtype;
  const int64_t hidden = layer.hidden();
  check.Add(Check(spec));
  check.Require(spec.experts == 1, "shared experts are stored as one, not as ", spec.experts);
  check.Require(spec.dtype == dtype, "the shared experts are ", DTypeName(spec.dtype),
                ", but the routed ones are ", DTypeName(dtype));
  check.Require(spec.hidden == hidden, "the shared experts have width ", spec.hidden,
                ", but the router has ", hidden);
  if (Present(layer.shared_gate)) {
    check.Input("the shared experts' gate", layer.shared_gate, {dtype, EXPERTD_F32}, {1, hidden});
  } else {
    check.Input("the constant 0", layer.zero, {EXPERTD_I32}, {1});
    check.Input("the shared experts' weight", layer.shared_weight, {EXPERTD_F32}, {1});
  }
}

}  // namespace

absl::Status Check(const Layer& layer) {
  const ExpertdExpertsSpec& spec = layer.routed.spec;
  const int64_t hidden = layer.hidden();
  Checker check;
  check.Add(Check(spec));
  check.Range("k", layer.top_k, 1, kMaxTopK);
  check.Require(!layer.weight_on_input || layer.top_k == 1, "k is ", layer.top_k,
                ", but weighting the input needs 1");
  if (Present(layer.router)) CheckRouter(layer, check);
  if (!check.ok()) return check.status();
  check.Add(CheckExpertRange(spec, layer.first_expert, layer.experts()));
  if (Present(layer.latent_in) || Present(layer.latent_out)) {
    check.Input("latent_in", layer.latent_in, {spec.dtype, EXPERTD_F32}, {spec.hidden, hidden});
    check.Input("latent_out", layer.latent_out, {spec.dtype, EXPERTD_F32}, {hidden, spec.hidden});
    check.Finite("latent_epsilon", layer.latent_epsilon);
  } else {
    check.Require(spec.hidden == hidden, "the experts have width ", spec.hidden,
                  ", but the router has ", hidden);
  }
  if (HasShared(layer)) CheckShared(layer, check);
  return check.status();
}

absl::Status Check(const Layer& layer, const MoeLayerArgs& args) {
  const ExpertdDType dtype = layer.routed.spec.dtype;
  const int64_t tokens = args.x.shape[0];
  const int64_t hidden = layer.hidden();
  Checker check;
  check.Input("x", args.x, {dtype}, {kAny, hidden});
  check.TokenRows("x", args.x);
  const bool given = Present(args.given_weights) || Present(args.given_ids);
  if (given) {
    check.Input("given_weights", args.given_weights, {EXPERTD_F32}, {tokens, layer.top_k});
    check.Input("given_ids", args.given_ids, kIds, {tokens, layer.top_k});
  }
  const bool routes = !given && !args.skip_routed;
  check.Require(
      routes || !(args.route_only || Present(args.topk_weights) || Present(args.topk_ids)),
      "with given_ids or skip_routed_experts there is no routing to return");
  check.Require(!args.skip_routed || (HasShared(layer) && !args.skip_shared && !given),
                "skip_routed_experts needs shared experts to run, and no given_ids");
  check.Require(layer.rms_epsilon == 0 || Present(args.router_input) || !routes,
                "router_input is missing, but this layer's router does not read x");
  check.Require(Present(layer.router) || !routes,
                "this family's router stays in the frontend; give its picks to FusedMoe");
  check.Require(!Present(layer.routing.tid2eid) || Present(args.input_ids) || !routes,
                "input_ids is missing, but this layer picks its experts by token id");
  check.Require(layer.latent_epsilon == 0 || layer.routed.spec.experts == layer.experts() ||
                    args.route_only || args.skip_routed,
                "this layer normalises the sum of all its experts, which a shard lacks; use "
                "FusedMoe, or a daemon without --shard");
  check.OptionalInput("input_ids", args.input_ids, {EXPERTD_I32, EXPERTD_I64}, {tokens});
  check.OptionalInput("is_padding", args.is_padding, {EXPERTD_BOOL}, {tokens});
  check.Require(routes || !Present(args.is_padding),
                "is_padding is for the router; with given_ids, give such rows the id -1");
  check.OptionalInput("router_input", args.router_input, {dtype}, {tokens, hidden});
  if (args.route_only) {
    check.Require(!Present(args.out), "out conflicts with route_only");
  } else {
    check.Output("out", args.out, {dtype, EXPERTD_F32}, {tokens, hidden});
  }
  check.OptionalOutput("topk_weights", args.topk_weights, {EXPERTD_F32}, {tokens, layer.top_k});
  check.OptionalOutput("topk_ids", args.topk_ids, kIds, {tokens, layer.top_k});
  return check.status();
}

Step RoutedStep(const Layer& layer, const ExpertdMoeSegment& segment, bool weight_on_input) {
  const ExpertdFusedMoeArgs options = {.first_expert = layer.first_expert,
                                       .global_experts = layer.experts(),
                                       .weight_on_input = weight_on_input};
  return Step(FusedMoeCall(layer.routed, options, segment));
}

MoeLayerArgs LargestCall(const Layer& layer, int64_t tokens) {
  const auto rows = [&](ExpertdDType dtype, int64_t columns) {
    return DenseView(nullptr, dtype, {tokens, columns});
  };
  MoeLayerArgs args = {.x = rows(layer.routed.spec.dtype, layer.hidden()),
                       .out = rows(EXPERTD_F32, layer.hidden())};
  if (layer.rms_epsilon > 0) args.router_input = args.x;
  const bool routes = Present(layer.router);
  (routes ? args.topk_weights : args.given_weights) = rows(EXPERTD_F32, layer.top_k);
  (routes ? args.topk_ids : args.given_ids) = rows(EXPERTD_I64, layer.top_k);
  if (routes) args.is_padding = DenseView(nullptr, EXPERTD_BOOL, {tokens});
  if (Present(layer.routing.tid2eid)) args.input_ids = DenseView(nullptr, EXPERTD_I64, {tokens});
  return args;
}

std::vector<Step> LayerSteps(const Layer& layer, const MoeLayerArgs& args,
                             BumpAllocator& temporaries) {
  return Composer(layer, args, temporaries).Compose();
}

}  // namespace expertd::ops
