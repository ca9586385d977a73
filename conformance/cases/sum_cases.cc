// The cases of MoeUnpermute and MoeSum. What they must leave out holds NaN.

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "conformance/inputs.h"
#include "conformance/table.h"

namespace expertd::conformance {
namespace {

struct Rows {
  int64_t tokens = 21;
  int64_t k = 4;
  int64_t hidden = 136;
  ExpertdDType dtype = EXPERTD_BF16;
  Layout layout = Layout::kDense;
  int runs = 1;

  void Start(Problem& problem) const {
    problem.memory.set_layout(layout);
    problem.runs = runs;
    if (tokens == kLargeTokens) problem.tokens = {0, tokens / 2, tokens - 2, tokens - 1};
  }
};

struct Unpermute {
  Rows rows;
  std::optional<int64_t> valid;   // V, given through the offsets.
  std::optional<int64_t> stored;  // R; by default T * K.
  Edits edits;
  std::string error;

  void Build(Problem& problem) const {
    rows.Start(problem);
    Arena& arena = problem.memory;
    const int64_t count = stored.value_or(rows.tokens * rows.k);
    const std::vector<int64_t> order = Shuffled(arena, std::max(count, rows.tokens * rows.k));
    ExpertdMoeUnpermuteArgs args = {
        .permuted = Activations(arena, rows.dtype, {count, rows.hidden}),
        .topk_weights = arena.Uniform(EXPERTD_F32, {rows.tokens, rows.k}, 0, 1),
        .inv_permuted_idx = arena.Ints(EXPERTD_I32, {rows.tokens, rows.k},
                                       [&](int64_t slot) { return order[slot]; }),
        .out = arena.Blank(rows.dtype, {rows.tokens, rows.hidden})};
    if (valid) {
      args.expert_first_token_offset =
          arena.Ints(EXPERTD_I64, {4}, [&](int64_t i) { return i == 3 ? *valid : 0; });
    }
    for (int64_t slot = 0; slot < rows.tokens * rows.k; ++slot) {
      if (order[slot] < valid.value_or(count)) continue;
      ops::StoreFloat(args.topk_weights, {slot / rows.k, slot % rows.k}, kNan);
      if (order[slot] < count) Fill(ops::Select(args.permuted, order[slot]), {kNan});
    }
    Apply(edits, args.inv_permuted_idx);
    problem.steps.emplace_back(args);
    problem.error = error;
  }
};

struct Sum {
  Rows rows;
  float scale = 1;
  ExpertdDType ids = EXPERTD_ABSENT;
  bool mapped = false;
  Edits edits;
  Edits map_edits;
  std::string error;

  static constexpr int64_t kExperts = 40;

  void Build(Problem& problem) const {
    rows.Start(problem);
    Arena& arena = problem.memory;
    ExpertdMoeSumArgs args = {
        .x = Activations(arena, rows.dtype, {rows.tokens, rows.k, rows.hidden}),
        .out = arena.Blank(rows.dtype, {rows.tokens, rows.hidden}),
        .scale = scale};
    if (ids != EXPERTD_ABSENT) {
      args.topk_ids = Ids(arena, {rows.tokens, rows.k, kExperts, ids, Spread::kHoles});
      if (mapped) args.expert_map = ExpertMap(arena, kExperts, kExperts / 2);
    }
    for (int64_t slot = 0; slot < ops::ElementCount(args.topk_ids); ++slot) {
      const int64_t t = slot / rows.k;
      const int64_t id = ops::LoadInt(args.topk_ids, {t, slot % rows.k});
      if (id >= 0 && (!mapped || ops::LoadInt(args.expert_map, {id}) >= 0)) continue;
      Fill(ops::Select(ops::Select(args.x, t), slot % rows.k), {kNan});
    }
    Apply(edits, args.topk_ids);
    Apply(map_edits, args.expert_map);
    problem.steps.emplace_back(args);
    problem.error = error;
  }
};

void AddSumShapes(Table& table) {
  const std::pair<const char*, Rows> named[] = {
      {"t0", {.tokens = 0}},
      {"t1", {.tokens = 1, .k = 8, .hidden = 7168}},
      {"k1", {.k = 1}},
      {"k22", {.k = 22}},
      {"k64", {.k = 64}},
      {"h1", {.hidden = 1}},
      {"h77", {.hidden = 77}},
      {"h2880", {.hidden = 2880}},
      {"f16", {.dtype = EXPERTD_F16}},
      {"f32", {.dtype = EXPERTD_F32}},
      {"padded", {.layout = Layout::kPadded}},
      {"unaligned", {.layout = Layout::kUnaligned}},
      {"twenty_runs", {.k = 8, .runs = 20}},
      {"heavy_many_tokens", {.tokens = 70001, .k = 2, .hidden = 8}},
      {"large_offsets", {.tokens = kLargeTokens, .k = kLargeK, .hidden = kLargeHidden}}};
  for (const auto& [name, rows] : named) {
    table.Add(absl::StrCat("MoeUnpermute/", name), Unpermute{rows});
    table.Add(absl::StrCat("MoeSum/", name), Sum{rows});
  }
}

}  // namespace

void AddSumCases(Table& table) {
  AddSumShapes(table);
  table.Add("MoeUnpermute/some_rows_valid", Unpermute{.valid = 30});
  table.Add("MoeUnpermute/no_row_valid", Unpermute{.valid = 0});
  table.Add("MoeUnpermute/only_valid_rows_stored", Unpermute{.stored = 30});
  table.Add("MoeUnpermute/no_row_stored", Unpermute{.stored = 0});
  table.Add("MoeUnpermute/more_rows_than_slots", Unpermute{.valid = 150, .stored = 200});
  table.Add("MoeUnpermute/bad_rows",
            Unpermute{.edits = {{80, -1}, {9, 84}, {10, INT32_MAX}},
                      .error = "inv_permuted_idx[2,1] is 84, but permuted has 84 rows"});
  table.Add("MoeUnpermute/bad_row_negative",
            Unpermute{.stored = 30,
                      .edits = {{83, -1}},
                      .error = "inv_permuted_idx[20,3] is -1, but there are 84 slots"});
  table.Add("MoeUnpermute/bad_offset",
            Unpermute{.valid = 31,
                      .stored = 30,
                      .error = "expert_first_token_offset[3] is 31, but permuted has 30 rows"});
  table.Add(
      "MoeUnpermute/bad_offset_negative",
      Unpermute{.valid = -(int64_t{1} << 32),
                .error = "expert_first_token_offset[3] is -4294967296, but permuted has 84 rows"});

  table.Add("MoeSum/scale", Sum{.scale = 2.5});
  table.Add("MoeSum/holes", Sum{.ids = EXPERTD_I32});
  table.Add("MoeSum/holes_u32", Sum{.ids = EXPERTD_U32});
  table.Add("MoeSum/expert_map", Sum{.ids = EXPERTD_I64, .mapped = true});
  table.Add("MoeSum/bad_ids", Sum{.ids = EXPERTD_I64,
                                  .mapped = true,
                                  .edits = {{83, -2}, {13, 40}, {14, int64_t{1} << 40}},
                                  .error = "topk_ids[3,1] is 40, but expert_map has 40 experts"});
  table.Add("MoeSum/bad_id_negative",
            Sum{.ids = EXPERTD_I32,
                .edits = {{83, -2}},
                .error = "topk_ids[20,3] is -2, but the only negative id is -1"});
  table.Add("MoeSum/bad_map", Sum{.ids = EXPERTD_I32,
                                  .mapped = true,
                                  .edits = {{0, 7}},
                                  .map_edits = {{7, -2}},
                                  .error = "expert_map[7] is -2, but the only negative id is -1"});

  for (int seed = 0; seed < 12; ++seed) {
    Dice dice(seed);
    const Rows rows = {.tokens = dice.Between(1, 90),
                       .k = dice.Between(1, 12),
                       .hidden = dice.Between(1, 60) * dice.OneOf({1, 8}),
                       .dtype = dice.AnyFloat(),
                       .layout = dice.AnyLayout()};
    table.Add(absl::StrCat("MoeUnpermute/seed_", seed),
              Unpermute{rows, dice.Between(0, rows.tokens * rows.k)});
    table.Add(absl::StrCat("MoeSum/seed_", seed),
              Sum{rows, dice.OneOf({1.0F, -0.3F}), dice.AnyId(), dice.OneIn(2)});
  }
}

}  // namespace expertd::conformance
