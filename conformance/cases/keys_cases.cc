// The cases of PerTokenGroupQuant, IndexerKQuantAndCache and GatherIndexerKQuantCache, which
// are judged to the byte.

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "conformance/indexer_inputs.h"
#include "conformance/table.h"

namespace expertd::conformance {
namespace {

using Floats = std::vector<float>;

// Groups of 128 that lead with the values to test, and are otherwise zero.
Floats Groups(const std::vector<Floats>& leads) {
  Floats values;
  for (const Floats& lead : leads) {
    values.insert(values.end(), lead.begin(), lead.end());
    values.resize(RoundUp(std::ssize(values), EXPERTD_KEY_GROUP));
  }
  return values;
}

Floats Extremes() {
  return Groups({{3, -1, 0.53125, -0x1p-20},
                 {0, -0.0F},
                 {1e-5, -1e-5, -1e-7},
                 {1e-11, -1e-12, 1e-39},
                 {448, -1e-4, -0x1p-10, 0x1p-11, 0x3p-10},
                 {450, -224, 226},
                 {224, -223},
                 {kNan, 1, -kNan},
                 {kInfinity, -1, -kInfinity, 0},
                 {6e4, -6e4},
                 {3e38, -1e38, 1}});
}

// With a scale of 1 or 2, every FP8 number, every tie, and what lies next to both.
Floats EveryTie() {
  std::vector<Floats> groups;
  for (int exponent = -12; exponent <= 8; ++exponent) {
    Floats& group = groups.emplace_back(Floats{448});
    for (int step = 32; step < 64; ++step) {
      const float value = std::fmin(std::ldexp(step, exponent - 5), 448);
      group.insert(group.end(), {value, -value, std::nextafter(value, 448.0F)});
    }
  }
  return Groups(groups);
}

// Every multiple of 1/4 up to 6 and what lies next to it, in groups of 32 with various scales.
Floats EveryE2m1Tie() {
  Floats values;
  for (int quarter = 0; quarter <= 24; ++quarter) {
    const float value = quarter / 4.0F, below = std::nextafter(value, 0.0F),
                above = std::nextafter(value, 7.0F);
    for (const float each : {6.0F, value, -value, below, -below, above}) {
      values.push_back(std::ldexp(each, quarter - 12));
    }
    values.resize(RoundUp(std::ssize(values), 32));
  }
  return Groups({values});
}

ExpertdTensor Input(Arena& arena, ExpertdDType dtype, ops::Dims shape, const Floats& values) {
  const ExpertdTensor tensor = Activations(arena, dtype, shape);
  if (!values.empty()) Fill(tensor, values);
  return tensor;
}

struct Quant {
  int64_t tokens = 23;
  int64_t groups = 3;
  int64_t group_size = 128;
  ExpertdDType dtype = EXPERTD_BF16;
  ExpertdDType format = kFn;
  bool ue8m0 = false;
  bool transposed = false;
  float epsilon = 1e-10;
  Layout layout = Layout::kDense;
  Floats values;

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    arena.set_layout(layout);
    problem.steps.emplace_back(ExpertdPerTokenGroupQuantArgs{
        .x = Input(arena, dtype, {tokens, groups * group_size}, values),
        .values = arena.Blank(format, {tokens, groups * group_size}),
        .scales =
            arena.Blank(EXPERTD_F32, {transposed ? groups : tokens, transposed ? tokens : groups}),
        .group_size = group_size,
        .epsilon = epsilon,
        .ue8m0 = ue8m0,
        .transposed_scales = transposed});
  }
};

struct Store {
  int64_t tokens = 37;
  CacheRecipe cache;
  ExpertdDType dtype = EXPERTD_BF16;
  ExpertdDType slots = EXPERTD_I64;
  bool ue8m0 = true;
  Layout layout = Layout::kDense;
  Floats values;
  int64_t distinct = 0;  // If not 0, the tokens share this many slots.
  int runs = 1;
  Edits edits;
  bool skip_negative_slots = false;
  std::string error;

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    arena.set_layout(layout);
    const int64_t blocks = cache.gap == kLargePitch ? 10 : CeilDiv(tokens, cache.block_size) + 2;
    const std::vector<int64_t> order = Shuffled(arena, blocks * cache.block_size);
    const auto slot = [&](int64_t t) {
      return order[distinct > 0 ? arena.RandomBelow(distinct) : t];
    };
    const ExpertdIndexerKQuantAndCacheArgs args = {
        .k = Input(arena, dtype, {tokens, cache.key_size}, values),
        .slot_mapping = arena.Ints(slots, {tokens}, slot),
        .cache = BlankCache(arena, cache, blocks),
        .ue8m0 = ue8m0,
        .skip_negative_slots = skip_negative_slots};
    Apply(edits, args.slot_mapping);
    problem.steps.emplace_back(args);
    problem.runs = runs;
    problem.error = error;
  }
};

struct Gather {
  Lengths lengths = {70, 0, 1, 64, 0, 129};
  CacheRecipe cache;
  int64_t surplus = 0;
  bool as_bytes = false;
  Layout layout = Layout::kDense;
  Edits sums;
  Edits blocks;
  std::string error;

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    arena.set_layout(layout);
    const Paged paged = RandomPages(arena, cache, lengths, Values::kFull);
    const int64_t rows = PrefixSums(lengths).back() + surplus;
    const ExpertdGatherIndexerKQuantCacheArgs args = {
        .cache = paged.cache,
        .block_table = paged.block_table,
        .cu_seq_lens = List(arena, PrefixSums(lengths)),
        .keys = arena.Blank(as_bytes ? EXPERTD_U8 : cache.format, {rows, cache.key_size}),
        .key_scales = arena.Blank(EXPERTD_F32, {rows, cache.key_size / EXPERTD_KEY_GROUP})};
    Apply(sums, args.cu_seq_lens);
    Apply(blocks, args.block_table);
    problem.steps.emplace_back(args);
    problem.error = error;
  }
};

// What is stored and then gathered has the bytes that quantising alone gives.
struct RoundTrip {
  CacheRecipe cache;

  static constexpr int64_t kKeys = 150;

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    const Paged paged = RandomPages(arena, cache, {kKeys}, Values::kFull);
    const int64_t groups = cache.key_size / EXPERTD_KEY_GROUP;
    const ExpertdIndexerKQuantAndCacheArgs store = {
        .k = Activations(arena, EXPERTD_BF16, {kKeys, cache.key_size}),
        .slot_mapping =
            arena.Ints(EXPERTD_I64, {kKeys}, [&](int64_t t) { return paged.Slot(0, t); }),
        .cache = paged.cache};
    const ExpertdGatherIndexerKQuantCacheArgs gather = {
        .cache = paged.cache,
        .block_table = paged.block_table,
        .cu_seq_lens = List(arena, {0, kKeys}),
        .keys = arena.Blank(cache.format, {kKeys, cache.key_size}),
        .key_scales = arena.Blank(EXPERTD_F32, {kKeys, groups})};
    const ExpertdPerTokenGroupQuantArgs quant = {
        .x = store.k,
        .values = arena.Blank(cache.format, {kKeys, cache.key_size}),
        .scales = arena.Blank(EXPERTD_F32, {kKeys, groups}),
        .group_size = EXPERTD_KEY_GROUP,
        .epsilon = 1e-4};
    problem.steps.emplace_back(store);
    problem.steps.emplace_back(gather);
    problem.steps.emplace_back(quant);
    problem.twins = {{quant.values, gather.keys}, {quant.scales, gather.key_scales}};
  }
};

void AddNumberCases(Table& table, ExpertdDType format, ExpertdDType dtype, bool ue8m0) {
  const std::string mode =
      absl::StrCat(ops::DTypeName(dtype), "_to_", ops::DTypeName(format), ue8m0 ? "_ue8m0" : "");
  const std::pair<const char*, Floats> named[] = {
      {"random_", {}}, {"extremes_", Extremes()}, {"every_tie_", EveryTie()}};
  for (const auto& [name, values] : named) {
    table.Add(absl::StrCat("PerTokenGroupQuant/", name, mode),
              Quant{.dtype = dtype, .format = format, .ue8m0 = ue8m0, .values = values});
    table.Add(absl::StrCat("IndexerKQuantAndCache/", name, mode),
              Store{.cache = {format}, .dtype = dtype, .ue8m0 = ue8m0, .values = values});
  }
  if (dtype != EXPERTD_BF16) return;
  table.Add(absl::StrCat("IndexerKQuantAndCache/worked_example_", mode), Store{.tokens = 1,
                                                                               .cache = {format},
                                                                               .ue8m0 = ue8m0,
                                                                               .values = Extremes(),
                                                                               .edits = {{0, 70}}});
}

void AddQuantCases(Table& table) {
  const auto add = [&](const std::string& name, const Quant& quant) {
    table.Add("PerTokenGroupQuant/" + name, quant);
  };
  add("t0", {.tokens = 0});
  add("t1_64_heads", {.tokens = 1, .groups = 64, .ue8m0 = true});
  add("transposed", {.transposed = true});
  add("epsilon", {.epsilon = 2.5});
  add("padded", {.transposed = true, .layout = Layout::kPadded});
  add("unaligned", {.layout = Layout::kUnaligned});
  add("heavy_many_tokens", {.tokens = 70001, .groups = 1, .group_size = 8});
  for (const int64_t size : {1, 3, 16, 32, 64, 100, 129, 256, 1023, 1024}) {
    add(absl::StrCat("group_", size), {.tokens = 7, .group_size = size, .ue8m0 = size % 3 == 0});
  }
}

void AddCacheShapes(Table& table) {
  const std::pair<const char*, CacheRecipe> named[] = {
      {"plain", {}},
      {"p1", {.block_size = 1}},
      {"p7", {.block_size = 7}},
      {"p256", {.block_size = 256}},
      {"odd_pitch", {.gap = 1}},
      {"pitch_of_words", {.gap = 4}},
      {"megabyte_pitch", {.block_size = 256, .gap = 1000003}},
      {"preshuffled", {.format = kFnuz, .preshuffled = true}},
      {"preshuffled_p16_odd_pitch", {.block_size = 16, .gap = 7, .preshuffled = true}},
      {"d256", {.key_size = 256}},
      {"d384_p3", {.block_size = 3, .key_size = 384}},
      {"d512_preshuffled", {.block_size = 48, .preshuffled = true, .key_size = 512}},
      {"large_pitch", {.gap = kLargePitch}}};
  for (const auto& [name, cache] : named) {
    table.Add(absl::StrCat("IndexerKQuantAndCache/", name), Store{.cache = cache});
    table.Add(absl::StrCat("GatherIndexerKQuantCache/", name),
              Gather{.lengths = {70, 0, 1, 64, 0, 257}, .cache = cache});
    if (cache.gap % 16 == 0) continue;
    table.Add(absl::StrCat("GatherIndexerKQuantCache/after_store_", name), RoundTrip{cache});
  }
}

void AddStoreCases(Table& table) {
  const auto add = [&](const std::string& name, const Store& store) {
    table.Add("IndexerKQuantAndCache/" + name, store);
  };
  add("t0", {.tokens = 0});
  add("unaligned", {.slots = EXPERTD_I32, .layout = Layout::kUnaligned});
  const Edits negative = {{0, -1}, {5, -2}, {36, INT64_MIN}, {7, -(int64_t{1} << 32)}};
  for (const auto& [name, format] : kOtherFormats) {
    const ExpertdDType dtype = IsUnquantised(format) ? format : EXPERTD_BF16;
    add(absl::StrCat("keys_", name),
        {.cache = {format}, .dtype = dtype, .values = Extremes(), .edits = {{30, -1}}});
    add(absl::StrCat("keys_", name, "_d256_unaligned"),
        {.cache = {.format = format, .block_size = 7, .gap = 1, .key_size = 256},
         .dtype = dtype,
         .layout = Layout::kUnaligned});
  }
  add("keys_mxfp4_every_tie",
      {.cache = {kMxfp4Keys}, .dtype = EXPERTD_F32, .values = EveryE2m1Tie()});
  add("keys_bf16_duplicate_slots", {.tokens = 1100, .cache = {EXPERTD_BF16}, .distinct = 200});
  add("skipped_slots", {.edits = {{0, -1}, {36, -1}}});
  add("skips_negative_slots", {.edits = negative, .skip_negative_slots = true});
  add("bad_slots_negative",
      {.edits = negative, .error = "slot_mapping[5] is -2, but the cache has 192 slots"});
  add("one_slot", {.distinct = 1, .runs = 3});
  add("duplicate_slots", {.tokens = 1500, .distinct = 200, .runs = 3});
  add("duplicates_far_apart", {.tokens = 2100, .edits = {{0, 5}, {2099, 5}, {1, 9}, {1025, 9}}});
  add("heavy_many_tokens", {.tokens = 33001, .distinct = 30000});
  add("bad_slots", {.edits = {{30, INT64_MAX}, {4, 192}, {9, (int64_t{1} << 32) + 1}},
                    .error = "slot_mapping[4] is 192, but the cache has 192 slots"});
  add("bad_slot_of_64_bits",
      {.edits = {{36, int64_t{1} << 32}},
       .error = "slot_mapping[36] is 4294967296, but the cache has 192 slots"});
}

void AddGatherCases(Table& table) {
  const auto add = [&](const std::string& name, const Gather& gather) {
    table.Add("GatherIndexerKQuantCache/" + name, gather);
  };
  const auto bad_sum = [&](const std::string& name, int64_t b, int64_t sum) {
    add(name, {.sums = {{b, sum}},
               .error = absl::StrCat("cu_seq_lens[", b, "] is ", sum,
                                     ", but it must rise from 0 "
                                     "to at most 264, by at most 256 a request")});
  };
  add("no_requests", {.lengths = {}});
  add("only_surplus_rows", {.lengths = {0, 0}, .surplus = 9});
  add("surplus_rows", {.surplus = 50});
  add("as_bytes", {.as_bytes = true});
  add("unaligned", {.surplus = 1, .layout = Layout::kUnaligned});
  add("many_requests", {.lengths = Lengths(1100, 2), .cache = {.block_size = 2}});
  add("shared_blocks", {.blocks = {{0, 0}, {1, 0}, {8, 0}}});
  bad_sum("bad_first_sum", 0, 1);
  bad_sum("bad_falling_sum", 3, 69);
  bad_sum("bad_negative_sum", 1, INT32_MIN);
  bad_sum("bad_sum_past_rows", 6, 265);
  bad_sum("bad_sum_past_table", 1, 257);
  add("bad_blocks", {.blocks = {{22, INT32_MAX}, {1, 9}, {12, -1}},
                     .error = "block_table[0,1] is 9, but the cache has 9 blocks"});
  add("bad_block_negative",
      {.blocks = {{22, -1}}, .error = "block_table[5,2] is -1, but the cache has 9 blocks"});
}

}  // namespace

void AddKeysCases(Table& table) {
  for (const ExpertdDType format : {kFn, kFnuz}) {
    for (const ExpertdDType dtype : {EXPERTD_F32, EXPERTD_F16, EXPERTD_BF16}) {
      for (const bool ue8m0 : {false, true}) AddNumberCases(table, format, dtype, ue8m0);
    }
  }
  AddQuantCases(table);
  AddCacheShapes(table);
  AddStoreCases(table);
  AddGatherCases(table);
  for (int seed = 0; seed < 8; ++seed) {
    Dice dice(seed);
    CacheRecipe cache = AnyCache(dice);
    cache.key_size *= dice.Between(1, 4);
    table.Add(absl::StrCat("PerTokenGroupQuant/seed_", seed),
              Quant{dice.Between(1, 40), dice.Between(1, 9),
                    dice.Between(1, 40) * dice.OneOf({1, 8}), dice.AnyFloat(), cache.format,
                    dice.OneIn(2), dice.OneIn(2), 1e-10, dice.AnyLayout()});
    table.Add(absl::StrCat("IndexerKQuantAndCache/seed_", seed),
              Store{dice.Between(1, 90), cache, dice.AnyFloat(),
                    dice.OneOf({EXPERTD_I32, EXPERTD_I64}), dice.OneIn(2), dice.AnyLayout()});
    table.Add(absl::StrCat("GatherIndexerKQuantCache/seed_", seed),
              Gather{AnyLengths(dice, dice.Between(1, 5), 150), cache, dice.Between(0, 3),
                     dice.OneIn(2), dice.AnyLayout()});
  }
}

}  // namespace expertd::conformance
