// The cases of MoeAlignBlockSize and MoePermute, which sort the same slots.

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "conformance/inputs.h"
#include "conformance/table.h"
#include "kernels/ops/sort.h"

namespace expertd::conformance {
namespace {

struct Slots {
  int64_t tokens = 37;
  int64_t k = 4;
  int64_t experts = 40;
  int64_t local = 0;  // If above 0, there is an expert_map to this many.
  ExpertdDType ids = EXPERTD_I32;
  Spread spread = Spread::kEven;
  Layout layout = Layout::kDense;
  Edits id_edits;
  Edits map_edits;
  bool drop_invalid_ids = false;
  int runs = 1;

  // Sets the inputs that both ops have.
  template <typename Args>
  Args Start(Problem& problem) const {
    Arena& arena = problem.memory;
    arena.set_layout(layout);
    problem.runs = runs;
    Args args = {.topk_ids = Ids(arena, {tokens, k, experts, ids, spread}), .num_experts = experts};
    args.drop_invalid_ids = drop_invalid_ids;
    if (local > 0) args.expert_map = ExpertMap(arena, experts, local);
    Apply(id_edits, args.topk_ids);
    Apply(map_edits, args.expert_map);
    return args;
  }
};

struct Align {
  Slots slots;
  int64_t block_size = 16;
  int64_t spare = 0;  // Entries past the least that each output needs.
  std::string error;

  void Build(Problem& problem) const {
    auto args = slots.Start<ExpertdMoeAlignBlockSizeArgs>(problem);
    args.block_size = block_size;
    const int64_t length = ops::SortedLength(args).value() + spare;
    args.sorted_token_ids = problem.memory.Blank(EXPERTD_I32, {length});
    args.expert_ids = problem.memory.Blank(EXPERTD_I32, {CeilDiv(length, block_size) + spare});
    args.num_tokens_post_pad = problem.memory.Blank(EXPERTD_I32, {1});
    problem.steps.emplace_back(args);
    problem.error = error;
  }
};

struct Permute {
  Slots slots;
  int64_t hidden = 24;
  ExpertdDType dtype = EXPERTD_BF16;
  std::string error;

  void Build(Problem& problem) const {
    auto args = slots.Start<ExpertdMoePermuteArgs>(problem);
    Arena& arena = problem.memory;
    const int64_t rows = slots.tokens * slots.k;
    const auto any_bits = [&](int64_t) { return arena.RandomBelow(int64_t{1} << 62); };
    args.x = dtype <= EXPERTD_BF16 ? Activations(arena, dtype, {slots.tokens, hidden})
                                   : arena.Ints(dtype, {slots.tokens, hidden}, any_bits);
    args.permuted = arena.Blank(dtype, {rows, hidden});
    args.expert_first_token_offset =
        arena.Blank(EXPERTD_I64, {(slots.local > 0 ? slots.local : slots.experts) + 1});
    args.inv_permuted_idx = arena.Blank(EXPERTD_I32, {slots.tokens, slots.k});
    args.permuted_idx = arena.Blank(EXPERTD_I32, {rows});
    problem.steps.emplace_back(args);
    problem.error = error;
  }
};

void AddBoth(Table& table, const std::string& name, const Slots& slots,
             const std::string& error = "") {
  table.Add("MoeAlignBlockSize/" + name, Align{.slots = slots, .error = error});
  table.Add("MoePermute/" + name, Permute{.slots = slots, .error = error});
}

void AddSlots(Table& table) {
  for (const int64_t tokens : {0, 1, 2, 8, 9, 64, 65, 256, 257, 1025}) {
    AddBoth(table, absl::StrCat("t", tokens), {.tokens = tokens});
  }
  for (const int64_t experts : {1, 2, 33, 256, 257, 1024, 1025, 4096}) {
    AddBoth(table, absl::StrCat("e", experts), {.tokens = 150, .experts = experts});
  }
  const int64_t wraps = (int64_t{1} << 32) + 3;
  const std::pair<const char*, Slots> named[] = {
      {"k1", {.k = 1}},
      {"k64", {.k = 64, .experts = 100}},
      {"one_expert", {.tokens = 700, .spread = Spread::kOne}},
      {"skewed", {.tokens = 700, .spread = Spread::kSkewed}},
      {"holes_u32", {.ids = EXPERTD_U32, .spread = Spread::kHoles}},
      {"nothing", {.spread = Spread::kNothing}},
      {"drops_invalid_ids",
       {.id_edits = {{0, 40}, {5, -2}, {9, INT32_MAX}, {147, INT32_MIN}},
        .drop_invalid_ids = true}},
      {"drops_invalid_i64_ids",
       {.local = 9,
        .ids = EXPERTD_I64,
        .id_edits = {{3, wraps}, {4, -wraps}, {8, 40}},
        .drop_invalid_ids = true}},
      {"expert_map", {.local = 10, .spread = Spread::kHoles}},
      {"expert_map_reorders", {.local = 40}},
      {"expert_map_merges", {.local = 10, .map_edits = {{0, 3}, {7, 3}, {39, 3}}}},
      {"expert_map_of_4096", {.tokens = 300, .experts = 4096, .local = 4000}},
      {"unused_bad_map_entry", {.local = 10, .spread = Spread::kOne, .map_edits = {{2, 999}}}},
      {"padded", {.layout = Layout::kPadded}},
      {"unaligned", {.local = 20, .ids = EXPERTD_I64, .layout = Layout::kUnaligned}},
      {"heavy_twenty_runs", {.tokens = 600, .k = 8, .spread = Spread::kSkewed, .runs = 20}},
      {"heavy_many_tokens", {.tokens = 9001, .k = 8, .experts = 128}},
      {"heavy_many_experts", {.tokens = 5003, .k = 6, .experts = 4096, .local = 1000}}};
  for (const auto& [name, slots] : named) AddBoth(table, name, slots);
}

void AddBadSortIds(Table& table) {
  AddBoth(table, "bad_id", {.experts = 8, .id_edits = {{2, -1}, {71, 300}}},
          "topk_ids[17,3] is 300, but num_experts is 8");
  AddBoth(table, "bad_id_negative", {.layout = Layout::kPadded, .id_edits = {{147, -2}}},
          "topk_ids[36,3] is -2, but num_experts is 40");
  AddBoth(table, "bad_id_u32", {.ids = EXPERTD_U32, .id_edits = {{0, -1}, {1, UINT32_MAX - 1}}},
          "topk_ids[0,1] is 4294967294, but num_experts is 40");
  AddBoth(table, "bad_id_of_64_bits", {.ids = EXPERTD_I64, .id_edits = {{5, int64_t{1} << 32}}},
          "topk_ids[1,1] is 4294967296, but num_experts is 40");
  // Enough slots for several blocks of a GPU's sort.
  AddBoth(table, "bad_ids_past_map",
          {.tokens = 700, .local = 10, .id_edits = {{2799, INT32_MIN}, {1201, 40}, {1500, 41}}},
          "topk_ids[300,1] is 40, but num_experts is 40");
}

}  // namespace

void AddSortCases(Table& table) {
  AddSlots(table);
  AddBadSortIds(table);
  for (const int64_t block : {1, 3, 64, 128, 4096}) {
    table.Add(absl::StrCat("MoeAlignBlockSize/b", block), Align{.block_size = block});
  }
  table.Add("MoeAlignBlockSize/longer_outputs", Align{.spare = 1001});
  table.Add("MoeAlignBlockSize/longer_outputs_t0", Align{.slots = {.tokens = 0}, .spare = 5});
  table.Add("MoeAlignBlockSize/large_most_tokens",
            Align{.slots = {.tokens = 1 << 20, .k = 8, .experts = 256}});
  for (const int64_t hidden : {1, 7, 704, 2880}) {
    table.Add(absl::StrCat("MoePermute/h", hidden), Permute{.hidden = hidden});
  }
  for (const ExpertdDType dtype : {EXPERTD_U8, EXPERTD_F32, EXPERTD_I64}) {
    table.Add(absl::StrCat("MoePermute/rows_of_", ops::DTypeName(dtype)),
              Permute{.slots = {.layout = Layout::kUnaligned}, .hidden = 33, .dtype = dtype});
  }
  table.Add("MoePermute/large_offsets",
            Permute{.slots = {.tokens = kLargeTokens, .k = kLargeK}, .hidden = kLargeHidden});

  const Slots bad = {.tokens = 300, .local = 10, .map_edits = {{30, -2}, {6, 40}, {7, INT32_MAX}}};
  table.Add("MoeAlignBlockSize/bad_map",
            Align{.slots = bad, .error = "expert_map[6] is 40, but num_experts is 40"});
  table.Add("MoePermute/bad_map",
            Permute{.slots = bad, .error = "expert_map[6] is 40, but num_local_experts is 10"});
  table.Add("MoePermute/bad_map_past_local",
            Permute{.slots = {.tokens = 300, .local = 10, .map_edits = {{39, 10}}},
                    .error = "expert_map[39] is 10, but num_local_experts is 10"});

  for (int seed = 0; seed < 16; ++seed) {
    Dice dice(seed);
    Slots slots = {.tokens = dice.Between(1, 400),
                   .k = dice.Between(1, 12),
                   .experts = dice.Between(1, dice.OneOf({10, 600})),
                   .ids = dice.AnyId(),
                   .spread = dice.AnySpread(),
                   .layout = dice.AnyLayout()};
    if (dice.OneIn(2)) slots.local = dice.Between(1, slots.experts);
    table.Add(absl::StrCat("MoeAlignBlockSize/seed_", seed), Align{slots, dice.Between(1, 70)});
    table.Add(absl::StrCat("MoePermute/seed_", seed),
              Permute{slots, dice.Between(1, 70), dice.AnyFloat()});
  }
}

}  // namespace expertd::conformance
