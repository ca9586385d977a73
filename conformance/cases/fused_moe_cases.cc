// The cases of FusedMoe.

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "conformance/cases/fused_moe_recipe.h"
#include "conformance/table.h"

namespace expertd::conformance {
namespace {

using ops::GateLayout;

// Kernels differ most between a few rows for each expert and many.
void AddFewAndMany(Table& table, const std::string& name, FusedMoe moe) {
  for (const auto& [suffix, tokens] : {std::pair{"_few", 5}, std::pair{"_many", 300}}) {
    moe.tokens = {tokens};
    const std::string full = absl::StrCat("FusedMoe/", name, suffix);
    moe.addend ? table.AddDirect(full, moe) : table.Add(full, moe);
  }
}

struct Activation {
  const char* name;
  ops::ActivationOptions options;
  double gain = 1;
};

const Activation kActivations[] = {
    {"silu", {EXPERTD_SILU}},
    {"gelu", {EXPERTD_GELU}},
    {"gelu_tanh", {EXPERTD_GELU_TANH}},
    {"relu2", {EXPERTD_RELU2}},
    {"silu_limit", {.kind = EXPERTD_SILU, .limit = 10}, 8},
    {"gelu_limit", {.kind = EXPERTD_GELU, .limit = 0.75}},
    {"gelu_tanh_limit", {.kind = EXPERTD_GELU_TANH, .limit = 0.75}},
    {"relu2_limit", {.kind = EXPERTD_RELU2, .limit = 0.75}},
    {"swigluoai", {EXPERTD_SWIGLUOAI}, 5},
    {"swigluoai_tuned", {.kind = EXPERTD_SWIGLUOAI, .limit = 1, .alpha = 0.5, .beta = -0.25}},
    {"swiglustep", {EXPERTD_SWIGLUSTEP}, 5},
    {"swiglustep_tuned", {.kind = EXPERTD_SWIGLUSTEP, .limit = 0.5}},
    {"situ", {EXPERTD_SITU}, 12},
    {"situ_plain_up", {.kind = EXPERTD_SITU, .beta = 0.5, .linear_beta = 0}}};

void AddActivations(Table& table) {
  for (const Activation& activation : kActivations) {
    AddFewAndMany(
        table, activation.name,
        {.weights = {.experts = 4, .activation = activation.options, .gain = activation.gain}});
  }
  for (const Activation& activation : absl::MakeSpan(kActivations, 4)) {
    AddFewAndMany(
        table, absl::StrCat(activation.name, "_no_gate"),
        {.weights = {.experts = 4, .gate = GateLayout::kNoGate, .activation = activation.options}});
  }
  // exp(-g) overflows f32.
  for (const Activation& activation : absl::MakeSpan(kActivations, 3)) {
    table.Add(absl::StrCat("FusedMoe/", activation.name, "_of_large_values"),
              FusedMoe{.weights = {.activation = activation.options, .gain = 100}});
  }
}

void AddOptions(Table& table) {
  const std::pair<const char*, FusedMoe> named[] = {
      {"f16", {.weights = {.dtype = EXPERTD_F16}}},
      {"up_first", {.weights = {.gate = GateLayout::kUpFirst, .b13 = EXPERTD_F32}}},
      {"gpt_oss",
       {.weights = {.gate = GateLayout::kInterleaved,
                    .activation = {EXPERTD_SWIGLUOAI},
                    .b13 = EXPERTD_BF16,
                    .b2 = EXPERTD_BF16,
                    .gain = 4},
        .k = 4}},
      {"b2_alone", {.weights = {.b2 = EXPERTD_F16}, .spread = Spread::kHoles}},
      {"biases_no_gate",
       {.weights = {.dtype = EXPERTD_F16,
                    .gate = GateLayout::kNoGate,
                    .b13 = EXPERTD_F32,
                    .b2 = EXPERTD_F32}}},
      {"k1", {.k = 1}},
      {"k7", {.k = 7, .ids = EXPERTD_I64}},
      {"holes", {.k = 3, .spread = Spread::kHoles}},
      {"holes_u32", {.ids = EXPERTD_U32, .spread = Spread::kHoles}},
      {"nothing", {.spread = Spread::kNothing}},
      {"nothing_with_addend", {.spread = Spread::kNothing, .addend = true}},
      {"one_expert_twice", {.spread = Spread::kOne}},
      {"skewed", {.k = 4, .spread = Spread::kSkewed}},
      {"first_expert", {.k = 4, .first_expert = 8, .global_experts = 20}},
      {"expert_map", {.k = 4, .spread = Spread::kHoles, .global_experts = 20, .mapped = true}},
      {"weight_on_input", {.k = 1, .weight_on_input = true}},
      {"weight_on_input_biased",
       {.weights = {.dtype = EXPERTD_F16, .b13 = EXPERTD_F32, .b2 = EXPERTD_F32},
        .k = 1,
        .spread = Spread::kHoles,
        .weight_on_input = true}},
      {"f32_out", {.f32_out = true}},
      {"addend", {.spread = Spread::kHoles, .addend = true}},
      {"padded", {.layout = Layout::kPadded}},
      {"unaligned", {.weights = {.b13 = EXPERTD_BF16}, .layout = Layout::kUnaligned}},
      {"unaligned_f32", {.layout = Layout::kUnaligned, .f32_out = true, .addend = true}},
      {"heavy_twenty_runs", {.k = 4, .spread = Spread::kSkewed, .runs = 20}}};
  for (const auto& [name, moe] : named) AddFewAndMany(table, name, moe);
}

// Their tolerance is tight enough to tell the two GELUs apart.
void AddF32(Table& table) {
  const auto add = [&](const std::string& name, FusedMoe moe) {
    moe.weights.dtype = EXPERTD_F32;
    for (const int64_t tokens : {3, 70}) {
      moe.tokens = {tokens};
      table.AddDirect(absl::StrCat("FusedMoe/f32_experts_", name, "_t", tokens), moe);
    }
  };
  for (const Activation& activation : kActivations) {
    add(activation.name,
        {.weights = {.experts = 4, .activation = activation.options, .gain = activation.gain}});
  }
  add("h601_i37", {.weights = {.experts = 3, .hidden = 601, .intermediate = 37}});
  add("biases_no_gate",
      {.weights = {.gate = GateLayout::kNoGate, .b13 = EXPERTD_F32, .b2 = EXPERTD_BF16}});
  add("weight_on_input", {.k = 1, .weight_on_input = true});
  add("unaligned_addend", {.spread = Spread::kHoles, .layout = Layout::kUnaligned, .addend = true});
}

void AddShapes(Table& table) {
  for (const int64_t tokens : {0, 1, 2, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257}) {
    table.Add(
        absl::StrCat("FusedMoe/t", tokens, "_on_one_expert"),
        FusedMoe{.weights = {.experts = 2}, .tokens = {tokens}, .k = 1, .spread = Spread::kOne});
  }
  const std::pair<int64_t, int64_t> widths[] = {{8, 8},     {37, 19},  {100, 36},  {72, 200},
                                                {257, 129}, {64, 704}, {64, 1856}, {64, 2880},
                                                {704, 64},  {2880, 64}};
  for (const auto& [hidden, intermediate] : widths) {
    AddFewAndMany(
        table, absl::StrCat("h", hidden, "_i", intermediate),
        {.weights = {.experts = 3, .hidden = hidden, .intermediate = intermediate}, .k = 1});
  }
  const WeightsRecipe narrow = {.hidden = 32, .intermediate = 16};
  const auto many = [&](int64_t experts) {
    WeightsRecipe recipe = narrow;
    recipe.experts = experts;
    return recipe;
  };
  const std::pair<const char*, FusedMoe> named[] = {
      {"h1_i1", {.weights = {.hidden = 1, .intermediate = 1}, .tokens = {200}}},
      {"e1", {.weights = {.experts = 1}, .k = 1}},
      {"e60_k6", {.weights = many(60), .k = 6}},
      {"e160_k10", {.weights = many(160), .tokens = {1}, .k = 10}},
      {"e512_k22", {.weights = many(512), .k = 22}},
      {"e64_k64", {.weights = many(64), .k = 64}},
      {"map_of_4096", {.weights = many(300), .k = 64, .global_experts = 4096, .mapped = true}},
      {"heavy_e4096_k64", {.weights = many(4096), .tokens = {130}, .k = 64}},
      {"heavy_qwen3_t1",
       {.weights = {.experts = 4, .hidden = 2048, .intermediate = 768}, .tokens = {1}, .k = 4}},
      {"heavy_qwen3_t520",
       {.weights = {.experts = 2, .hidden = 2048, .intermediate = 768},
        .tokens = {520},
        .k = 1,
        .judged = {0, 63, 64, 127, 128, 255, 256, 300, 511, 512, 519}}},
      {"heavy_t2500",
       {.weights = {.hidden = 256, .intermediate = 128},
        .tokens = {2500},
        .spread = Spread::kSkewed}},
      {"heavy_t4100_on_one_expert", {.tokens = {4100}, .k = 1, .spread = Spread::kOne}},
      {"heavy_t9000",
       {.weights = {.experts = 128, .hidden = 64, .intermediate = 32},
        .tokens = {9000},
        .k = 8,
        .spread = Spread::kHoles}}};
  for (const auto& [name, moe] : named) table.Add(absl::StrCat("FusedMoe/", name), moe);

  table.AddDirect("FusedMoe/large_slots",
                  FusedMoe{.weights = {.hidden = kLargeHidden},
                           .tokens = {kLargeTokens},
                           .k = kLargeK,
                           .judged = {0, kLargeTokens / 2, kLargeTokens - 1},
                           .scratch_limit = uint64_t{2} << 30});
  table.AddDirect(
      "FusedMoe/large_weights",
      FusedMoe{.weights = {.experts = 160, .hidden = kLargeHidden, .intermediate = 2048},
               .tokens = {2},
               .id_edits = {{0, 0}, {1, 80}, {3, 159}}});
}

void AddSegments(Table& table) {
  const std::pair<const char*, FusedMoe> named[] = {
      {"few", {.tokens = {1, 3, 2}, .varied = true}},
      {"many", {.tokens = {130, 1, 400, 77}, .varied = true}},
      {"empty", {.tokens = {0, 4, 0, 0, 9, 0}}},
      {"sixteen", {.tokens = std::vector<int64_t>(EXPERTD_MAX_SEGMENTS, 3), .varied = true}},
      {"with_own_maps", {.tokens = {7, 90, 5}, .k = 4, .global_experts = 12, .mapped = true}},
      {"weighted_on_input",
       {.tokens = {7, 90}, .k = 1, .layout = Layout::kUnaligned, .weight_on_input = true}},
      {"one_bad",
       {.tokens = {5, 40, 6},
        .id_edits = {{7, 8}, {11, -5}},
        .error = "topk_ids[3,1] is 8, but these weights have 8 experts"}}};
  for (const auto& [name, moe] : named)
    table.AddDirect(absl::StrCat("FusedMoe/segments_", name), moe);
}

void AddBadIds(Table& table) {
  const std::pair<const char*, FusedMoe> named[] = {
      {"bad_ids",
       {.tokens = {600},
        .k = 4,
        .id_edits = {{2399, 8}, {71, 300}, {72, -7}, {900, INT32_MAX}},
        .runs = 3,
        .error = "topk_ids[17,3] is 300, but these weights have 8 experts"}},
      {"bad_id_negative",
       {.tokens = {1},
        .id_edits = {{1, -2}},
        .error = "topk_ids[0,1] is -2, but these weights have 8 experts"}},
      {"bad_id_u32",
       {.ids = EXPERTD_U32,
        .id_edits = {{41, 0xfffffffe}},
        .error = "topk_ids[20,1] is 4294967294, but these weights have 8 experts"}},
      {"bad_id_wraps_to_good",
       {.ids = EXPERTD_I64,
        .layout = Layout::kPadded,
        .id_edits = {{6, (int64_t{1} << 48) + 1}, {7, 0xffffffff}},
        .error = "topk_ids[3,0] is 281474976710657, but these weights have 8 experts"}},
      {"bad_id_of_shard",
       {.first_expert = 4,
        .global_experts = 16,
        .id_edits = {{2, 16}},
        .error = "topk_ids[1,0] is 16, but these weights are part of 16 experts"}},
      {"bad_id_past_map",
       {.global_experts = 12,
        .mapped = true,
        .id_edits = {{2, 12}},
        .error = "topk_ids[1,0] is 12, but expert_map has 12 experts"}},
      {"bad_map",
       {.tokens = {100},
        .global_experts = 12,
        .mapped = true,
        .map_edits = {{5, 8}, {9, -2}},
        .error = "expert_map[5] is 8, but these weights have 8 experts"}},
      {"unused_bad_map_entry", {.spread = Spread::kOne, .mapped = true, .map_edits = {{0, 99}}}}};
  for (const auto& [name, moe] : named) table.Add(absl::StrCat("FusedMoe/", name), moe);
}

FusedMoe RandomFusedMoe(Dice dice) {
  const Activation& activation = kActivations[dice.Between(0, std::size(kActivations) - 1)];
  const int64_t unit = dice.OneOf({1, 8, 32});
  FusedMoe moe = {.weights = {.experts = dice.Between(1, 20),
                              .hidden = unit * dice.Between(1, 256 / unit),
                              .intermediate = unit * dice.Between(1, 128 / unit),
                              .dtype = dice.AnyHalf(),
                              .gate = static_cast<GateLayout>(dice.Between(0, 2)),
                              .activation = activation.options,
                              .b13 = dice.OneOf({EXPERTD_ABSENT, EXPERTD_F32}),
                              .b2 = dice.OneOf({EXPERTD_ABSENT, EXPERTD_BF16}),
                              .gain = activation.gain},
                  .tokens = {dice.Between(4, dice.OneOf({12, 200}))},
                  .k = dice.Between(1, 6),
                  .ids = dice.AnyId(),
                  .spread = dice.AnySpread(),
                  .layout = dice.AnyLayout(),
                  .mapped = dice.OneIn(3),
                  .f32_out = dice.OneIn(3)};
  moe.global_experts = moe.weights.experts + dice.Between(0, 3);
  moe.weight_on_input = moe.k == 1 && dice.OneIn(2);
  return moe;
}

}  // namespace

void AddFusedMoeCases(Table& table) {
  AddActivations(table);
  AddOptions(table);
  AddF32(table);
  AddShapes(table);
  AddSegments(table);
  AddBadIds(table);
  for (int seed = 0; seed < 24; ++seed) {
    table.Add(absl::StrCat("FusedMoe/seed_", seed), RandomFusedMoe(Dice(seed)));
  }
}

}  // namespace expertd::conformance
