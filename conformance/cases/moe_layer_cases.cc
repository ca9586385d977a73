// The cases of MoeLayer.

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "conformance/inputs.h"
#include "conformance/table.h"

namespace expertd::conformance {
namespace {

// A family that the tests' writer knows.
struct Family {
  test::RandomCheckpoint (*make)(const test::MoeShape&);
  int64_t layer;
  const char* shared;  // The name of its shared experts.
};

void FillFrom(const test::RandomCheckpoint& checkpoint, const std::string& name,
              const ExpertdTensor& tensor) {
  if (Present(tensor)) Fill(tensor, test::Values(checkpoint.tensors.at(name)));
}

void FillExpert(const test::RandomCheckpoint& checkpoint, const std::string& prefix,
                const ops::ExpertSlice& expert) {
  FillFrom(checkpoint, prefix + ".gate_proj.weight", expert.source().gate.values);
  FillFrom(checkpoint, prefix + ".up_proj.weight", expert.source().up.values);
  FillFrom(checkpoint, prefix + ".down_proj.weight", expert.source().down.values);
}

struct MoeLayer {
  // The layer.
  std::optional<Family> family;
  WeightsRecipe weights = {.experts = 16};
  int64_t k = 4;
  ExpertdRouteArgs routing = {.scale = 1, .renormalize = true};
  bool selection_bias = false;
  bool expert_scale = false;
  bool router_bias = false;
  float rms_epsilon = 0;
  bool weight_on_input = false;
  int64_t first_expert = 0;  // If above 0, as many experts are missing at each end.
  int64_t shared = 0;        // Their intermediate width.
  bool shared_gate = false;
  int64_t outer_width = 0;  // If above 0, the experts are latent.
  float latent_epsilon = 0;
  int64_t vocabulary = 0;  // If above 0, a table gives each token id its experts.
  int64_t slab_tokens = 0;

  // The call.
  int64_t tokens = 21;
  Layout layout = Layout::kDense;
  bool f32_out = false;
  bool weights_out = false;
  ExpertdDType ids_out = EXPERTD_ABSENT;
  bool router_input = false;
  bool route_only = false;
  bool skip_shared = false;
  bool padded = false;  // Every third token.
  int runs = 1;
  void (*edit)(const LayerCall&) = nullptr;

  int64_t Hidden() const { return outer_width > 0 ? outer_width : weights.hidden; }

  void AddShared(Problem& problem, ops::Layer& layer) const {
    WeightsRecipe recipe = weights;
    recipe.experts = 1;
    recipe.hidden = Hidden();
    recipe.intermediate = shared;
    problem.shared = RandomWeights(problem.host, recipe);
    layer.shared.spec = problem.shared->spec;
    if (shared_gate) layer.shared_gate = Matrix(problem.memory, weights.dtype, {1, Hidden()});
    layer.zero = problem.memory.Ints(EXPERTD_I32, {1}, [](int64_t) { return 0; });
    layer.shared_weight = problem.memory.Uniform(EXPERTD_F32, {1}, 1, 1);
  }

  ops::Layer MakeLayer(Problem& problem) const {
    Arena& arena = problem.memory;
    const int64_t experts = weights.experts + 2 * first_expert;
    problem.routed = RandomWeights(problem.host, weights);
    ops::Layer layer = {
        .router = Matrix(arena, rms_epsilon > 0 ? EXPERTD_F32 : weights.dtype, {experts, Hidden()}),
        .rms_epsilon = rms_epsilon,
        .routing = routing,
        .top_k = k,
        .routed = {.spec = problem.routed->spec},
        .first_expert = first_expert,
        .weight_on_input = weight_on_input,
        .latent_epsilon = latent_epsilon,
        .slab_tokens = slab_tokens};
    if (vocabulary > 0) {
      layer.routing.tid2eid =
          arena.Ints(EXPERTD_I32, {vocabulary, k}, [&](int64_t i) { return i * 3 % experts; });
    }
    if (router_bias) layer.router_bias = Activations(arena, EXPERTD_F32, {experts});
    if (selection_bias) layer.routing.bias = arena.Uniform(EXPERTD_F32, {experts}, -0.2, 0.2);
    if (expert_scale) layer.routing.expert_scale = arena.Uniform(EXPERTD_F32, {experts}, 0.5, 2);
    if (shared > 0) AddShared(problem, layer);
    if (outer_width > 0) {
      layer.latent_in = Matrix(arena, weights.dtype, {weights.hidden, outer_width});
      layer.latent_out = Matrix(arena, weights.dtype, {outer_width, weights.hidden});
    }
    return layer;
  }

  ops::MoeLayerArgs MakeArgs(Arena& arena) const {
    arena.set_layout(layout);
    ops::MoeLayerArgs args = {.x = Activations(arena, weights.dtype, {tokens, Hidden()}),
                              .route_only = route_only,
                              .skip_shared = skip_shared};
    if (padded) {
      args.is_padding = arena.Blank(EXPERTD_BOOL, {args.x.shape[0]});
      for (int64_t t = 0; t < args.x.shape[0]; ++t) ops::StoreInt(args.is_padding, {t}, t % 3 == 1);
    }
    if (router_input) args.router_input = arena.Uniform(weights.dtype, {tokens, Hidden()}, -3, 3);
    if (vocabulary > 0) {
      args.input_ids =
          arena.Ints(EXPERTD_I64, {tokens}, [&](int64_t t) { return t * 7 % vocabulary; });
    }
    if (!route_only)
      args.out = arena.Blank(f32_out ? EXPERTD_F32 : weights.dtype, {tokens, Hidden()});
    if (weights_out) args.topk_weights = arena.Blank(EXPERTD_F32, {tokens, k});
    if (ids_out != EXPERTD_ABSENT) args.topk_ids = arena.Blank(ids_out, {tokens, k});
    return args;
  }

  // Gives the layer the values of the family's checkpoint.
  void Adopt(Problem& problem) const {
    LayerCall& call = *problem.layer;
    call.index = family->layer;
    call.checkpoint = family->make({.hidden = weights.hidden,
                                    .intermediate = weights.intermediate,
                                    .experts = weights.experts,
                                    .top_k = k,
                                    .shared_intermediate = shared});
    const test::RandomCheckpoint& checkpoint = *call.checkpoint;
    const std::string block = absl::StrCat("model.layers.", call.index, ".mlp.");
    FillFrom(checkpoint, block + "gate.weight", call.layer.router);
    FillFrom(checkpoint, block + "gate.e_score_correction_bias", call.layer.routing.bias);
    FillFrom(checkpoint, block + "shared_expert_gate.weight", call.layer.shared_gate);
    for (int64_t e = 0; e < weights.experts; ++e) {
      FillExpert(checkpoint, absl::StrCat(block, "experts.", e), problem.routed->experts[e]);
    }
    if (shared > 0) FillExpert(checkpoint, block + family->shared, problem.shared->experts[0]);
  }

  void Build(Problem& problem) const {
    problem.layer = {MakeLayer(problem), MakeArgs(problem.memory)};
    if (family) Adopt(problem);
    if (edit != nullptr) edit(*problem.layer);
    problem.runs = runs;
  }
};

// Softmax makes an infinity's row NaN, while sigmoid only saturates.
void SpoilRouterInput(const LayerCall& call) {
  ops::StoreFloat(call.args.router_input, {1, 5}, kNan);
  ops::StoreFloat(call.args.router_input, {4, 0}, kInfinity);
  ops::StoreFloat(call.args.router_input, {6, 9}, -kInfinity);
  Fill(ops::Select(call.args.router_input, call.args.x.shape[0] - 1), {-kNan});
}

void AddCalls(Table& table, const std::string& name, const MoeLayer& layer) {
  const auto add = [&](const char* call, void (*change)(MoeLayer&)) {
    MoeLayer changed = layer;
    change(changed);
    const std::string full = absl::StrCat("MoeLayer/", name, "_", call);
    layer.family ? table.Add(full, changed) : table.AddDirect(full, changed);
  };
  add("t1", [](MoeLayer& call) {
    call.tokens = 1;
    call.runs = 2;
  });
  add("t200_with_picks", [](MoeLayer& call) {
    call.tokens = 200;
    call.weights_out = true;
    call.ids_out = EXPERTD_I32;
  });
  add("unaligned_f32", [](MoeLayer& call) {
    call.layout = Layout::kUnaligned;
    call.f32_out = true;
  });
  // Few enough tokens for a router in one launch, which the second run tries.
  add("router_input_not_finite", [](MoeLayer& call) {
    call.tokens = 11;
    call.runs = 2;
    call.router_input = call.weights_out = true;
    call.ids_out = EXPERTD_I32;
    call.edit = SpoilRouterInput;
  });
  add("t200_router_input_not_finite", [](MoeLayer& call) {
    call.tokens = 200;
    call.router_input = true;
    call.edit = SpoilRouterInput;
  });
  add("t1_nan_router_input", [](MoeLayer& call) {
    call.tokens = 1;
    call.router_input = true;
    call.edit = [](const LayerCall& made) { Fill(made.args.router_input, {kNan}); };
  });
  add("nan_x", [](MoeLayer& call) {
    call.edit = [](const LayerCall& made) { ops::StoreFloat(made.args.x, {2, 7}, kNan); };
  });
  add("padded", [](MoeLayer& call) { call.padded = true; });
  if (layer.shared > 0) add("skip_shared", [](MoeLayer& call) { call.skip_shared = true; });
  if (layer.shared > 0) add("slabs", [](MoeLayer& call) { call.slab_tokens = 10; });
  if (!layer.family) return;
  add("t0", [](MoeLayer& call) { call.tokens = 0; });
  add("ids_alone", [](MoeLayer& call) { call.ids_out = EXPERTD_I64; });
  add("weights_alone", [](MoeLayer& call) { call.weights_out = true; });
  add("router_input", [](MoeLayer& call) { call.router_input = true; });
  add("twenty_runs", [](MoeLayer& call) { call.runs = 20; });
  add("route_only", [](MoeLayer& call) {
    call.route_only = call.weights_out = true;
    call.ids_out = EXPERTD_U32;
  });
}

}  // namespace

void AddMoeLayerCases(Table& table) {
  const ExpertdRouteArgs sigmoid = {
      .scoring = EXPERTD_SIGMOID, .scale = 2.5, .epsilon = 1e-20, .renormalize = true};
  ExpertdRouteArgs grouped = sigmoid;
  grouped.n_group = 4;
  grouped.topk_group = 2;
  grouped.group_top2 = true;
  const std::pair<const char*, MoeLayer> layers[] = {
      {"qwen3", {.family = Family{test::Qwen3Moe, 0}}},
      {"qwen2",
       {.family = Family{test::Qwen2Moe, 0, "shared_expert"},
        .routing = {.scale = 1},
        .shared = 96,
        .shared_gate = true}},
      {"deepseek",
       {.family = Family{test::DeepseekV3, 1, "shared_experts"},
        .routing = grouped,
        .selection_bias = true,
        .shared = 64}},
      {"gpt_oss",
       {.weights = {.activation = {EXPERTD_SWIGLUOAI}, .b13 = EXPERTD_BF16, .b2 = EXPERTD_BF16},
        .router_bias = true}},
      {"llama4",
       {.k = 1,
        .routing = {.scoring = EXPERTD_SIGMOID, .scale = 1, .rank_by_logits = true},
        .weight_on_input = true,
        .shared = 64}},
      {"gemma4",
       {.weights = {.activation = {EXPERTD_GELU_TANH}},
        .expert_scale = true,
        .rms_epsilon = 1e-6,
        .router_input = true}},
      {"nemotron",
       {.weights = {.hidden = 64, .gate = ops::GateLayout::kNoGate, .activation = {EXPERTD_RELU2}},
        .routing = sigmoid,
        .selection_bias = true,
        .shared = 80,
        .outer_width = 168}},
      {"deepseek_v4_hashed",
       {.weights = {.activation = {.kind = EXPERTD_SILU, .limit = 0.5}},
        .routing = {.scoring = EXPERTD_SQRT_SOFTPLUS, .scale = 1.5, .renormalize = true},
        .shared = 64,
        .vocabulary = 50}},
      {"kimi_k3",
       {.weights = {.hidden = 64, .activation = {EXPERTD_SITU}},
        .routing = sigmoid,
        .selection_bias = true,
        .shared = 80,
        .outer_width = 168,
        .latent_epsilon = 1e-5}},
      {"quantised_fp8", {.weights = {.quantisation = {EXPERTD_WEIGHTS_FP8, 128, 128}}}},
      {"quantised_mxfp4",
       {.weights = {.gate = ops::GateLayout::kInterleaved,
                    .activation = {EXPERTD_SWIGLUOAI},
                    .b13 = EXPERTD_BF16,
                    .b2 = EXPERTD_BF16,
                    .quantisation = {EXPERTD_WEIGHTS_MXFP4, 1, 32}},
        .router_bias = true}},
      {"quantised_int4",
       {.weights = {.quantisation = {EXPERTD_WEIGHTS_INT4, 1, 32}}, .shared = 96}},
      {"f32_experts",
       {.weights = {.dtype = EXPERTD_F32}, .shared = 40, .shared_gate = true, .outer_width = 168}},
      {"f16_shard", {.weights = {.dtype = EXPERTD_F16}, .first_expert = 4, .shared = 40}}};
  for (const auto& [name, layer] : layers) AddCalls(table, name, layer);

  // The logits are near -50, so the epsilon is most of the weights' divisor.
  table.AddDirect("MoeLayer/tiny_scores", MoeLayer{.routing = sigmoid,
                                                   .selection_bias = true,
                                                   .router_bias = true,
                                                   .tokens = 11,
                                                   .weights_out = true,
                                                   .runs = 2,
                                                   .edit = [](const LayerCall& made) {
                                                     Fill(made.layer.router_bias, {-50});
                                                   }});
  // One logit of each token is NaN, which would otherwise rank last and never be picked.
  table.AddDirect(
      "MoeLayer/nan_in_one_routers_row",
      MoeLayer{.routing = grouped, .selection_bias = true, .edit = [](const LayerCall& made) {
                 ops::StoreFloat(made.layer.router, {9, 0}, kNan);
               }});
  table.AddDirect("MoeLayer/nan_in_shared_gate",
                  MoeLayer{.shared = 64, .shared_gate = true, .edit = [](const LayerCall& made) {
                             ops::StoreFloat(made.layer.shared_gate, {0, 0}, kNan);
                           }});

  // Around the limits of a router in one launch.
  for (const auto& [experts, tokens] :
       {std::pair{8, 16}, {12, 9}, {60, 8}, {128, 16}, {128, 17}, {129, 3}}) {
    MoeLayer layer = {.weights = {.experts = experts, .intermediate = 32}};
    layer.tokens = tokens;
    layer.runs = 2;
    layer.ids_out = EXPERTD_I32;
    layer.weights_out = true;
    table.AddDirect(absl::StrCat("MoeLayer/e", experts, "_t", tokens), layer);
    layer.layout = Layout::kUnaligned;
    if (experts == 60) table.AddDirect("MoeLayer/e60_unaligned", layer);
  }
}

}  // namespace expertd::conformance
