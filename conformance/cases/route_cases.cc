// The cases of Route.

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "conformance/inputs.h"
#include "conformance/table.h"

namespace expertd::conformance {
namespace {

using RouteArgs = ExpertdRouteArgs;

struct Route {
  int64_t tokens = 19;
  int64_t experts = 128;
  int64_t k = 8;
  ExpertdDType dtype = EXPERTD_F32;
  ExpertdDType ids = EXPERTD_I32;
  Layout layout = Layout::kDense;
  ExpertdScoring scoring = EXPERTD_SOFTMAX;
  bool renormalize = false;
  bool bias = false;
  bool bias_on_logits = false;
  bool rank_by_logits = false;
  float softcap = 0;
  int32_t n_group = 0;
  int32_t topk_group = 0;
  bool group_top2 = false;
  float scale = 1;
  bool defer_scale = false;
  float epsilon = 0;
  bool propagate_nan = false;
  int32_t shared_slots = 0;
  bool expert_scale = false;
  bool padding = false;
  bool indices = false;
  ExpertdDType hash = EXPERTD_ABSENT;  // The dtype of input_ids and tid2eid.
  std::function<void(RouteArgs&)> edit;
  bool exact = false;
  int runs = 1;
  std::string error;

  static constexpr int64_t kVocabulary = 50;

  void AddOptionalTensors(Arena& arena, RouteArgs& args) const {
    if (bias) args.bias = arena.Uniform(EXPERTD_F32, {experts}, -0.1, 0.1);
    if (expert_scale) args.expert_scale = arena.Uniform(EXPERTD_F32, {experts}, 0.5, 2);
    if (padding) {
      // Any byte but 0 is true.
      args.is_padding = arena.Ints(EXPERTD_BOOL, {tokens},
                                   [](int64_t t) { return t % 3 == 1 ? t % 255 + 1 : 0; });
    }
    if (indices) args.token_expert_indices = arena.Blank(EXPERTD_I32, {tokens, k});
    if (hash == EXPERTD_ABSENT) return;
    args.input_ids = arena.Ints(hash, {tokens}, [](int64_t t) { return t * 7 % kVocabulary; });
    args.tid2eid = Ids(arena, {kVocabulary, k - shared_slots, experts, hash, Spread::kEven});
  }

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    arena.set_layout(layout);
    const double lowest = scoring == EXPERTD_PRESCORED ? 0 : -4;
    RouteArgs args = {.logits = arena.Uniform(dtype, {tokens, experts}, lowest, 4),
                      .topk_weights = arena.Blank(EXPERTD_F32, {tokens, k}),
                      .topk_ids = arena.Blank(ids, {tokens, k}),
                      .scoring = scoring,
                      .softcap = softcap,
                      .scale = scale,
                      .epsilon = epsilon,
                      .n_group = n_group,
                      .topk_group = topk_group,
                      .shared_slots = shared_slots,
                      .renormalize = renormalize,
                      .bias_on_logits = bias_on_logits,
                      .rank_by_logits = rank_by_logits,
                      .group_top2 = group_top2,
                      .defer_scale = defer_scale,
                      .propagate_nan = propagate_nan};
    AddOptionalTensors(arena, args);
    if (edit) edit(args);
    problem.steps.emplace_back(args);
    // Then the keys are the inputs, or one f32 sum of them.
    const bool unscored = softcap == 0 && (scoring == EXPERTD_PRESCORED || rank_by_logits);
    problem.exact_picks = exact || unscored;
    problem.runs = runs;
    problem.error = error;
  }
};

constexpr std::pair<const char*, ExpertdScoring> kScorings[] = {
    {"softmax", EXPERTD_SOFTMAX},
    {"sigmoid", EXPERTD_SIGMOID},
    {"sqrt_softplus", EXPERTD_SQRT_SOFTPLUS},
    {"prescored", EXPERTD_PRESCORED}};

const Route kDeepseek = {.experts = 256,
                         .scoring = EXPERTD_SIGMOID,
                         .renormalize = true,
                         .bias = true,
                         .n_group = 8,
                         .topk_group = 4,
                         .group_top2 = true,
                         .scale = 2.5};

// Every third token prefers the last expert.
void FavourLast(const RouteArgs& args) {
  for (int64_t t = 0; t < args.logits.shape[0]; t += 3) {
    ops::StoreFloat(args.logits, {t, args.logits.shape[1] - 1}, 6);
  }
}

void SpoilRows(const RouteArgs& args) {
  const int64_t last = args.logits.shape[1] - 1;
  Fill(ops::Select(args.logits, 1), {kNan});
  Fill(ops::Select(args.logits, 3), {-kInfinity});
  Fill(ops::Select(args.logits, 4), {kInfinity});
  Fill(ops::Select(args.logits, 6), {kNan, 1, -kInfinity, kNan, kNan});
  ops::StoreFloat(args.logits, {8, last}, kNan);
  ops::StoreFloat(args.logits, {9, last / 2}, kInfinity);
  ops::StoreFloat(args.logits, {10, 0}, -kInfinity);
  ops::StoreFloat(args.logits, {11, 2}, -kNan);
}

void TieKeys(const RouteArgs& args) {
  Fill(args.logits, {1, 0.5, 2, 2, 0.5, 1, 2, 0, 1, 0.5, 0});
  Fill(ops::Select(args.logits, 0), {1.5});
  Fill(ops::Select(args.logits, 1), {-0.0, 0.0, -0.0});
  if (Present(args.bias)) Fill(args.bias, {0.25});
}

// Below the 0 that a dropped group's keys might be masked with.
void MakeKeysNegative(const RouteArgs& args) { Fill(args.bias, {-2, -2.1, -1.9}); }

void AddRouteShapes(Table& table) {
  const std::pair<int64_t, int64_t> shapes[] = {
      {1, 1},    {2, 2},     {8, 2},    {16, 1},   {31, 31},   {32, 4},   {33, 5},
      {40, 8},   {60, 4},    {60, 7},   {64, 6},   {64, 64},   {65, 33},  {128, 1},
      {128, 8},  {160, 6},   {256, 8},  {257, 9},  {384, 8},   {512, 10}, {512, 22},
      {896, 16}, {1024, 32}, {1025, 3}, {2048, 8}, {4095, 63}, {4096, 1}, {4096, 64}};
  for (const auto& [experts, k] : shapes) {
    for (const ExpertdDType dtype : {EXPERTD_F32, EXPERTD_BF16}) {
      table.Add(absl::StrCat("Route/e", experts, "_k", k, "_", ops::DTypeName(dtype)),
                Route{.experts = experts,
                      .k = k,
                      .dtype = dtype,
                      .renormalize = dtype == EXPERTD_BF16,
                      .edit = FavourLast});
    }
  }
  for (const int64_t experts : {40, 60, 160, 512}) {
    for (const int64_t k : {6, 7, 10, 22}) {
      table.Add(absl::StrCat("Route/last_expert_e", experts, "_k", k),
                Route{.tokens = 4, .experts = experts, .k = k, .edit = FavourLast});
    }
  }
  for (const int64_t tokens : {0, 1, 2, 63, 64, 65, 1000}) {
    table.Add(absl::StrCat("Route/t", tokens),
              Route{.tokens = tokens, .dtype = EXPERTD_F16, .renormalize = true, .indices = true});
  }
  // Kernels may give a token fewer lanes once there are many.
  for (const int64_t experts : {8, 60, 128, 512}) {
    table.Add(absl::StrCat("Route/heavy_many_tokens_e", experts),
              Route{.tokens = experts > 128 ? 4099 : 16411,
                    .experts = experts,
                    .k = std::min<int64_t>(experts / 4, 8),
                    .dtype = EXPERTD_BF16,
                    .renormalize = true,
                    .edit = SpoilRows});
  }
  Route grouped = kDeepseek;
  grouped.tokens = 8209;
  table.Add("Route/heavy_many_tokens_grouped", grouped);
  table.Add("Route/heavy_twenty_runs", Route{.tokens = 300, .renormalize = true, .runs = 20});
  table.Add("Route/large_most_tokens",
            Route{.tokens = 1 << 20, .experts = 8, .k = 2, .indices = true});
}

// Each option alone, on the shapes that kernels specialise for.
void AddRouteOptions(Table& table) {
  const std::pair<const char*, Route> options[] = {
      {"sigmoid", {.scoring = EXPERTD_SIGMOID}},
      {"sigmoid_bias", {.scoring = EXPERTD_SIGMOID, .renormalize = true, .bias = true}},
      {"sqrt_softplus", {.scoring = EXPERTD_SQRT_SOFTPLUS, .bias = true, .scale = 1.5}},
      {"prescored", {.scoring = EXPERTD_PRESCORED, .renormalize = true}},
      {"selection_bias", {.bias = true}},
      {"bias_on_logits", {.bias = true, .bias_on_logits = true, .softcap = 3}},
      {"softcap", {.renormalize = true, .softcap = 30}},
      {"rank_by_logits", {.scoring = EXPERTD_SIGMOID, .rank_by_logits = true}},
      {"groups_max", {.n_group = 4, .topk_group = 2}},
      {"groups_top2",
       {.scoring = EXPERTD_SIGMOID,
        .renormalize = true,
        .bias = true,
        .n_group = 4,
        .topk_group = 3,
        .group_top2 = true}},
      {"scale", {.renormalize = true, .scale = 2.5}},
      {"shared_slot", {.renormalize = true, .scale = 2.5, .shared_slots = 1}},
      {"deferred_scale", {.scale = 2.5, .defer_scale = true, .shared_slots = 1}},
      {"expert_scale", {.renormalize = true, .expert_scale = true}},
      {"padding", {.ids = EXPERTD_U32, .padding = true, .indices = true}},
      {"hash", {.scoring = EXPERTD_SQRT_SOFTPLUS, .renormalize = true, .hash = EXPERTD_I64}},
      {"i64_ids", {.ids = EXPERTD_I64, .indices = true}},
      {"column_slice", {.dtype = EXPERTD_BF16, .layout = Layout::kPadded, .indices = true}},
      {"unaligned", {.dtype = EXPERTD_F16, .layout = Layout::kUnaligned, .bias = true}}};
  const std::pair<int64_t, int64_t> shapes[] = {{8, 2}, {60, 6}, {128, 8}, {256, 8}, {512, 10}};
  for (auto [name, route] : options) {
    for (const auto& [experts, k] : shapes) {
      route.experts = experts;
      route.k = k;
      table.Add(absl::StrCat("Route/", name, "_e", experts), route);
    }
  }
}

void AddHardRows(Table& table) {
  for (const auto& [name, scoring] : kScorings) {
    for (const int64_t experts : {8, 40, 128, 256, 512, 1000, 1100}) {
      const std::string suffix = absl::StrCat(name, "_e", experts);
      table.Add("Route/not_finite_" + suffix, Route{.experts = experts,
                                                    .scoring = scoring,
                                                    .renormalize = experts != 40,
                                                    .edit = SpoilRows});
      table.Add("Route/ties_" + suffix, Route{.experts = experts,
                                              .dtype = EXPERTD_BF16,
                                              .scoring = scoring,
                                              .edit = TieKeys,
                                              .exact = true});
    }
  }
  table.Add("Route/not_finite_logit_keys",
            Route{.scoring = EXPERTD_SIGMOID, .rank_by_logits = true, .edit = SpoilRows});
  table.Add("Route/ties_of_logit_keys", Route{.rank_by_logits = true, .edit = TieKeys});
  const auto spoil_bias = [](const RouteArgs& args) {
    Fill(args.bias,
         {kNan, -kInfinity, -kNan, kNan, kInfinity, kNan, -kInfinity, 0, kNan, kNan, kNan});
  };
  for (const int64_t experts : {16, 128}) {
    table.Add(absl::StrCat("Route/bias_not_finite_e", experts), Route{.experts = experts,
                                                                      .k = experts / 2,
                                                                      .scoring = EXPERTD_SIGMOID,
                                                                      .bias = true,
                                                                      .edit = spoil_bias});
  }
  table.Add("Route/bias_not_finite_groups", Route{.experts = 32,
                                                  .scoring = EXPERTD_PRESCORED,
                                                  .bias = true,
                                                  .n_group = 16,
                                                  .topk_group = 12,
                                                  .group_top2 = true,
                                                  .edit = spoil_bias});
  table.Add("Route/bias_all_nan",
            Route{.bias = true, .edit = [](const RouteArgs& args) { Fill(args.bias, {kNan}); }});

  const auto extremes = [](const RouteArgs& args) {
    Fill(args.logits, {-300, 30, -500, 400, 90, -400, 25});
  };
  table.Add("Route/sigmoid_saturates",
            Route{.scoring = EXPERTD_SIGMOID, .edit = extremes, .exact = true});
  table.Add("Route/sigmoid_saturates_ranked_by_logits",
            Route{.scoring = EXPERTD_SIGMOID, .rank_by_logits = true, .edit = extremes});
  table.Add("Route/softmax_underflows", Route{.experts = 16, .edit = extremes, .exact = true});
  table.Add("Route/softplus_of_extremes", Route{.experts = 16,
                                                .k = 14,
                                                .scoring = EXPERTD_SQRT_SOFTPLUS,
                                                .edit = extremes,
                                                .exact = true});
  const auto small = [](const RouteArgs& args) {
    Fill(args.logits, {-20, -25, -18, -30, -16.5, -22, -40});
  };
  table.Add(
      "Route/softplus_of_small",
      Route{.experts = 7, .k = 3, .scoring = EXPERTD_SQRT_SOFTPLUS, .edit = small, .exact = true});
  const auto close = [](const RouteArgs& args) {
    Fill(args.logits, {1, 1 + 0x1p-23F, 1, 1 + 0x1p-22F, 0.5, 1 - 0x1p-24F, 0});
  };
  table.Add("Route/keys_one_ulp_apart",
            Route{.k = 40, .scoring = EXPERTD_PRESCORED, .edit = close});
  table.Add("Route/keys_one_ulp_apart_k8",
            Route{.experts = 32, .scoring = EXPERTD_PRESCORED, .edit = close});
  table.Add(
      "Route/negative_scores",
      Route{.scoring = EXPERTD_PRESCORED, .renormalize = true, .edit = [](const RouteArgs& args) {
              Fill(args.logits, {-3, -1, -2, -0.5, -7});
            }});
  table.Add("Route/one_row_for_all",
            Route{.edit = [](RouteArgs& args) { args.logits.strides[0] = 0; }});
}

void AddGroups(Table& table) {
  const auto variant = [&](const char* name, std::function<void(RouteArgs&)> edit) {
    Route route = kDeepseek;
    route.edit = std::move(edit);
    table.Add(absl::StrCat("Route/deepseek_", name), route);
  };
  variant("v3", FavourLast);
  variant("negative_keys", MakeKeysNegative);
  variant("zero_bias", [](const RouteArgs& args) { Fill(args.bias, {0}); });
  variant("ties", TieKeys);
  variant("not_finite", SpoilRows);
  struct Groups {
    int64_t experts, k;
    int32_t n_group, topk_group;
  };
  for (const Groups groups : {Groups{160, 6, 8, 3},
                              {64, 16, 8, 2},
                              {60, 7, 20, 3},
                              {384, 8, 1, 1},
                              {256, 8, 8, 8},
                              {256, 8, 2, 1},
                              {512, 22, 256, 11},
                              {4096, 64, 2048, 700},
                              {4096, 8, 2, 1}}) {
    for (const bool top2 : {false, true}) {
      table.Add(absl::StrCat("Route/e", groups.experts, "_keeps_", groups.topk_group, "_of_",
                             groups.n_group, top2 ? "_top2" : "_max"),
                Route{.tokens = 9,
                      .experts = groups.experts,
                      .k = groups.k,
                      .scoring = EXPERTD_SIGMOID,
                      .renormalize = true,
                      .bias = top2,
                      .n_group = groups.n_group,
                      .topk_group = groups.topk_group,
                      .group_top2 = top2});
    }
    table.Add(absl::StrCat("Route/negative_keys_e", groups.experts, "_keeps_", groups.topk_group,
                           "_of_", groups.n_group),
              Route{.tokens = 3,
                    .experts = groups.experts,
                    .k = groups.k,
                    .scoring = EXPERTD_SIGMOID,
                    .bias = true,
                    .n_group = groups.n_group,
                    .topk_group = groups.topk_group,
                    .edit = MakeKeysNegative});
  }
  table.Add("Route/groups_of_one", Route{.experts = 64, .n_group = 64, .topk_group = 9});
  table.Add("Route/groups_max_with_bias", Route{.bias = true, .n_group = 8, .topk_group = 2});
  table.Add("Route/groups_top2_without_bias",
            Route{.n_group = 8, .topk_group = 2, .group_top2 = true});
}

// The options that only a model's layer sets, at the sizes of each kernel.
void AddLayerOptions(Table& table) {
  // Sigmoid scores near 1e-21, whose sum is less than the epsilon.
  const auto lower = [](const RouteArgs& args) {
    Fill(args.logits, {-50, -49, -51.5, -48.5, -53});
  };
  for (const int64_t experts : {8, 40, 256, 512, 1100}) {
    const std::string size = absl::StrCat("_e", experts);
    Route tiny = {
        .experts = experts, .k = 4, .scoring = EXPERTD_SIGMOID, .renormalize = true, .edit = lower};
    table.Add("Route/tiny_scores" + size, tiny);
    tiny.epsilon = 1e-20;
    table.AddDirect("Route/tiny_scores_add_epsilon" + size, tiny);
    tiny.epsilon = 1e-6;
    table.AddDirect("Route/tiny_scores_large_epsilon" + size, tiny);
    for (const auto& [name, scoring] : kScorings) {
      table.AddDirect(absl::StrCat("Route/propagate_nan_", name, size),
                      Route{.experts = experts,
                            .k = 4,
                            .scoring = scoring,
                            .renormalize = experts != 40,
                            .propagate_nan = true,
                            .edit = SpoilRows});
    }
  }
  Route grouped = kDeepseek;
  grouped.propagate_nan = grouped.padding = true;
  grouped.edit = SpoilRows;
  table.AddDirect("Route/propagate_nan_groups_and_padding", grouped);
  for (const auto& [name, scoring] : {kScorings[0], kScorings[1]}) {
    table.AddDirect(absl::StrCat("Route/propagate_nan_logit_keys_", name),
                    Route{.k = 1,
                          .scoring = scoring,
                          .rank_by_logits = true,
                          .propagate_nan = true,
                          .edit = SpoilRows});
  }
}

void AddHashRouting(Table& table) {
  table.Add("Route/hash_i32_with_all_options", Route{.k = 7,
                                                     .ids = EXPERTD_I64,
                                                     .layout = Layout::kUnaligned,
                                                     .renormalize = true,
                                                     .bias = true,
                                                     .scale = 1.5,
                                                     .shared_slots = 2,
                                                     .expert_scale = true,
                                                     .padding = true,
                                                     .indices = true,
                                                     .hash = EXPERTD_I32});
  table.Add("Route/bad_input_ids",
            Route{.tokens = 300,
                  .hash = EXPERTD_I64,
                  .edit =
                      [](const RouteArgs& args) {
                        Apply({{299, 50}, {17, int64_t{1} << 32}, {18, -1}}, args.input_ids);
                      },
                  .error = "input_ids[17] is 4294967296, but tid2eid has 50 rows"});
  table.Add("Route/bad_input_id_negative",
            Route{.hash = EXPERTD_I32,
                  .edit = [](const RouteArgs& args) { Apply({{18, -1}}, args.input_ids); },
                  .error = "input_ids[18] is -1, but tid2eid has 50 rows"});
  // Row 1 is no token's, so it may hold anything.
  table.Add("Route/bad_tid2eid", Route{.hash = EXPERTD_I32,
                                       .edit =
                                           [](const RouteArgs& args) {
                                             Apply({{8, 999}, {7 * 8 + 3, 128}, {14 * 8, -1}},
                                                   args.tid2eid);
                                           },
                                       .error = "tid2eid[7,3] is 128, but logits has 128 experts"});
}

Route RandomRoute(Dice dice) {
  Route route = {.tokens = dice.Between(1, 40),
                 .dtype = dice.AnyFloat(),
                 .ids = dice.AnyId(),
                 .layout = dice.AnyLayout(),
                 .scoring = kScorings[dice.Between(0, 3)].second,
                 .renormalize = dice.OneIn(2),
                 .bias = dice.OneIn(2),
                 .bias_on_logits = dice.OneIn(4),
                 .softcap = dice.OneIn(4) ? 5.0F : 0.0F,
                 .scale = dice.OneOf({1.0F, 2.827F}),
                 .defer_scale = dice.OneIn(4),
                 .expert_scale = dice.OneIn(4),
                 .padding = dice.OneIn(4),
                 .indices = dice.OneIn(4)};
  route.rank_by_logits = !route.bias && dice.OneIn(4);
  route.experts = dice.Between(1, dice.OneOf({16, 300, 1500}));
  int64_t candidates = route.experts;
  if (dice.OneIn(3)) {
    const int64_t size = dice.Between(2, 40);
    route.n_group = dice.Between(2, 20);
    route.topk_group = dice.Between(1, route.n_group);
    route.group_top2 = dice.OneIn(2);
    route.experts = size * route.n_group;
    candidates = size * route.topk_group;
  }
  route.shared_slots = dice.OneIn(4) ? dice.Between(1, 2) : 0;
  route.k =
      route.shared_slots + dice.Between(1, std::min(candidates, dice.OneOf<int64_t>({10, 62})));
  return route;
}

// Random options, on logits that have only a few values, of which some may not be finite.
Route HardRoute(int seed) {
  Route route = RandomRoute(Dice(seed));
  route.edit = [seed](const RouteArgs& args) {
    Dice dice(seed);
    const double lowest = args.scoring == EXPERTD_PRESCORED ? 0 : -4;
    std::vector<double> levels(dice.Between(1, 6));
    for (double& level : levels) level = lowest + dice.Between(1, 1 << 20) * (4 - lowest) * 0x1p-20;
    for (int64_t t = 0; t < args.logits.shape[0]; ++t) {
      const int64_t odds = dice.OneOf({2, 50, 1 << 30});
      for (int64_t e = 0; e < args.logits.shape[1]; ++e) {
        ops::StoreFloat(args.logits, {t, e},
                        dice.OneIn(odds) ? dice.OneOf({kNan, kInfinity, -kInfinity})
                                         : levels[dice.Between(0, std::ssize(levels) - 1)]);
      }
    }
  };
  return route;
}

}  // namespace

void AddRouteCases(Table& table) {
  AddRouteShapes(table);
  AddRouteOptions(table);
  AddHardRows(table);
  AddGroups(table);
  AddLayerOptions(table);
  AddHashRouting(table);
  for (int seed = 0; seed < 60; ++seed) {
    table.Add(absl::StrCat("Route/seed_", seed), RandomRoute(Dice(seed)));
  }
  for (int seed = 100; seed < 130; ++seed) {
    table.Add(absl::StrCat("Route/ties_and_not_finite_seed_", seed), HardRoute(seed));
  }
}

}  // namespace expertd::conformance
