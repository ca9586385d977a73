// The cases of IndexerSelect. With small integers it must give the reference's indices, and
// with other values those of the single ops on the same device.

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "conformance/indexer_inputs.h"
#include "conformance/table.h"
#include "kernels/reference/indexer/indexer.h"
#include "kernels/reference/indexer/indexer_select.h"

namespace expertd::conformance {
namespace {

using Args = ExpertdIndexerSelectArgs;

// Holds a row of any case below, and its table.
constexpr uint64_t kRoomyBudget = 1 << 20;

struct Select {
  Lengths queries = {1, 1, 2, 0, 9, 5};
  Lengths lengths = {300, 0, 65, 40, 9, 140};
  int64_t k = 32;
  int64_t heads = 64;
  CacheRecipe cache;
  ExpertdDType q = EXPERTD_BF16;  // Absent for the cache's format.
  bool translate = false;
  bool ue8m0 = true;
  int64_t tokens_per_key = 1;
  int64_t padding = 0;  // Tokens.
  Layout layout = Layout::kDense;
  uint64_t budget = 256 << 20;
  bool half_weights = false;
  bool stores = true;
  Values values = Values::kFull;
  int64_t chain_step = 1;  // Between the tokens that the single ops are run on.
  int runs = 1;
  // These need Values::kSmall, since the single ops have no such options.
  bool own_ends = false;  // In no order.
  ExpertdDType mask = EXPERTD_ABSENT;
  int64_t sparse_block_size = 0, init_blocks = 0, local_blocks = 0;
  std::function<void(Args&)> spoil;
  std::string error;

  // The request of token t, and the tokens that t sees. Padding sees none.
  std::pair<int64_t, int64_t> Locate(int64_t t) const {
    const Lengths sums = PrefixSums(queries);
    if (t >= sums.back()) return {0, 0};
    const int64_t b = std::ranges::upper_bound(sums, t) - sums.begin() - 1;
    return {b, std::max<int64_t>(lengths[b] - sums[b + 1] + t + 1, 0)};
  }

  void AddNewKeys(Arena& arena, const Paged& paged, Args& args) const {
    const int64_t tokens = args.q.shape[0];
    args.k = Activations(arena, q == EXPERTD_ABSENT ? EXPERTD_F32 : q, {tokens, EXPERTD_KEY_GROUP});
    if (values == Values::kSmall && tokens > 0) {
      std::vector<float> integers(tokens * EXPERTD_KEY_GROUP);
      for (float& value : integers) value = arena.RandomBelow(5) - 2;
      Fill(args.k, integers);
    }
    args.slot_mapping = arena.Ints(EXPERTD_I64, {tokens}, [&](int64_t t) -> int64_t {
      const auto [b, seen] = Locate(t);
      return seen > 0 && seen % tokens_per_key == 0 ? paged.Slot(b, seen / tokens_per_key - 1) : -1;
    });
  }

  void AddEndsAndMask(Arena& arena, Args& args) const {
    const int64_t tokens = args.q.shape[0];
    if (own_ends) {
      args.row_ends = arena.Ints(EXPERTD_I32, {tokens}, [&](int64_t t) {
        return arena.RandomBelow(lengths[Locate(t).first] + 3) - 2;
      });
    }
    if (mask == EXPERTD_BOOL) {
      args.mask =
          arena.Ints(mask, {tokens, args.max_keys}, [&](int64_t) { return arena.RandomBelow(3); });
    } else if (mask != EXPERTD_ABSENT) {
      args.mask = arena.Blank(mask, {tokens, args.max_keys});
      std::vector<float> biases(tokens * args.max_keys);
      for (float& bias : biases)
        bias = arena.RandomBelow(3) == 0 ? -INFINITY : arena.RandomBelow(200);
      Fill(args.mask, biases);
    }
  }

  Args MakeArgs(Arena& arena) const {
    Lengths keys = lengths;
    for (int64_t& count : keys) count /= tokens_per_key;
    const Paged paged = RandomPages(arena, cache, keys, values);
    const int64_t tokens = PrefixSums(queries).back() + padding;
    const int64_t shape[] = {tokens, heads, EXPERTD_KEY_GROUP};
    const bool quantised = q == EXPERTD_ABSENT || values == Values::kSmall;
    Args args = {
        .q = quantised ? Fp8(arena, cache.format, shape, values) : Activations(arena, q, shape),
        .weights = half_weights ? Activations(arena, q, {tokens, heads})
                                : HeadWeights(arena, tokens, heads, values),
        .cache = paged.cache,
        .block_table = paged.block_table,
        .cu_seq_lens = List(arena, PrefixSums(queries)),
        .seq_lens = List(arena, lengths),
        .indices = arena.Blank(EXPERTD_I32, {tokens, k}),
        .tokens_per_key = tokens_per_key,
        .max_keys = std::max<int64_t>(std::ranges::max(keys), 1),
        .sparse_block_size = sparse_block_size,
        .init_blocks = init_blocks,
        .local_blocks = local_blocks,
        .scratch_budget = budget,
        .ue8m0 = ue8m0,
        .translate = translate};
    if (stores) AddNewKeys(arena, paged, args);
    AddEndsAndMask(arena, args);
    return args;
  }

  // A row for each token, on a cache of its own that already holds the new keys.
  ExpertdFp8PagedMqaLogitsArgs Scoring(Arena& arena, const Args& args,
                                       const std::vector<int64_t>& tokens) const {
    const int64_t rows = std::ssize(tokens);
    const ExpertdFp8PagedMqaLogitsArgs scoring = {
        .q = arena.Blank(ScoringDType(cache.format), {rows, 1, heads, EXPERTD_KEY_GROUP}),
        .cache = BlankCache(arena, cache, args.cache.blocks.shape[0]),
        .weights = arena.Blank(EXPERTD_F32, {rows, heads}),
        .seq_lens = arena.Blank(EXPERTD_I32, {rows}),
        .block_table = arena.Blank(EXPERTD_I32, {rows, args.block_table.shape[1]}),
        .logits = arena.Blank(EXPERTD_F32, {rows, args.max_keys})};
    Copy(scoring.cache.blocks, args.cache.blocks);
    ops::Reference(ExpertdIndexerKQuantAndCacheArgs{
        .k = args.k, .slot_mapping = args.slot_mapping, .cache = scoring.cache, .ue8m0 = ue8m0});
    for (int64_t r = 0; r < rows; ++r) {
      const auto [b, seen] = Locate(tokens[r]);
      ops::StoreInt(scoring.seq_lens, {r}, seen / tokens_per_key);
      Copy(ops::Select(scoring.block_table, r), ops::Select(args.block_table, b));
      const ExpertdTensor query = ops::Select(ops::Select(scoring.q, r), 0);
      if (IsFp8(args.q.dtype)) {
        Copy(query, ops::Select(args.q, tokens[r]));
        Copy(ops::Select(scoring.weights, r), ops::Select(args.weights, tokens[r]));
      } else {
        ops::QuantizeQuery(args, tokens[r], query, ops::Select(scoring.weights, r));
      }
    }
    return scoring;
  }

  void AddChain(Problem& problem, const Args& args) const {
    for (int64_t t = 0; t < args.q.shape[0]; t += chain_step) problem.tokens.push_back(t);
    const int64_t rows = std::ssize(problem.tokens);
    const ExpertdFp8PagedMqaLogitsArgs scoring = Scoring(problem.memory, args, problem.tokens);
    const ExpertdTopKPerRowArgs top_k = {
        .logits = scoring.logits,
        .seq_lens = scoring.seq_lens,
        .block_table = translate ? scoring.block_table : ExpertdTensor{},
        .indices = problem.memory.Blank(EXPERTD_I32, {rows, k}),
        .next_n = 1,
        .block_size = cache.block_size};
    problem.steps.emplace_back(scoring);
    problem.steps.emplace_back(top_k);
    problem.twins.push_back({top_k.indices, ops::Slice(args.indices, 0, rows, chain_step)});
  }

  void Build(Problem& problem) const {
    problem.memory.set_layout(layout);
    Args args = MakeArgs(problem.memory);
    if (spoil) spoil(args);
    problem.steps.emplace_back(args);
    if (values == Values::kFull && error.empty()) AddChain(problem, args);
    if (budget >= kRoomyBudget) problem.scratch_limit = budget;
    problem.runs = runs;
    problem.error = error;
  }
};

void AddFormatCases(Table& table) {
  for (const auto& [name, format] : kOtherFormats) {
    const auto add = [&](const char* suffix, Select select) {
      select.cache.format = format;
      if (IsUnquantised(format)) select.q = format;
      table.Add(absl::StrCat("IndexerSelect/keys_", name, suffix), select);
    };
    add("", {.heads = 35, .half_weights = true});
    add("_unaligned", {.heads = 5,
                       .cache = {.block_size = 7, .gap = 1},
                       .q = EXPERTD_F16,
                       .translate = true,
                       .tokens_per_key = 4,
                       .padding = 1,
                       .layout = Layout::kUnaligned,
                       .budget = 4000});
  }
  table.Add("IndexerSelect/large_gpu_keys_bf16_prefill", Select{.queries = {4096},
                                                                .lengths = {16384},
                                                                .k = 2048,
                                                                .cache = {EXPERTD_BF16},
                                                                .chain_step = 819});
}

void AddOptionCases(Table& table) {
  const std::pair<const char*, Select> named[] = {
      {"own_ends", {.heads = 64, .padding = 2, .own_ends = true}},
      {"own_ends_four_tokens_a_key", {.k = 8, .heads = 3, .tokens_per_key = 4, .own_ends = true}},
      {"mask_bool", {.heads = 3, .translate = true, .padding = 1, .mask = EXPERTD_BOOL}},
      {"mask_f32", {.heads = 3, .layout = Layout::kUnaligned, .mask = EXPERTD_F32}},
      {"mask_bf16_small_budget",
       {.heads = 3, .budget = 9000, .own_ends = true, .mask = EXPERTD_BF16}},
      {"mask_f16", {.heads = 3, .layout = Layout::kPadded, .mask = EXPERTD_F16}},
      {"blocks_of_1", {.heads = 3, .sparse_block_size = 1, .local_blocks = 5}},
      {"blocks_of_7",
       {.k = 6,
        .heads = 3,
        .padding = 1,
        .sparse_block_size = 7,
        .init_blocks = 1,
        .local_blocks = 2}},
      {"blocks_of_128",
       {.queries = {3, 1},
        .lengths = {1025, 640},
        .k = 3,
        .heads = 2,
        .sparse_block_size = 128,
        .local_blocks = 1}},
      {"more_forced_blocks_than_k",
       {.k = 2, .heads = 3, .sparse_block_size = 8, .local_blocks = 4}},
      {"masked_blocks_small_budget",
       {.k = 9,
        .heads = 3,
        .budget = 9000,
        .own_ends = true,
        .mask = EXPERTD_BOOL,
        .sparse_block_size = 3}}};
  for (auto [name, select] : named) {
    select.values = Values::kSmall;
    table.Add(absl::StrCat("IndexerSelect/exact_", name), select);
  }
  table.Add(
      "IndexerSelect/bad_ends",
      Select{.heads = 3,
             .own_ends = true,
             .spoil = [](Args& args) { Apply({{2, 66}, {17, INT32_MAX}}, args.row_ends); },
             .error = "row_ends[2] is 66, but it must not pass its request's entry in seq_lens"});
}

void AddFaults(Table& table) {
  const auto add = [&](const std::string& name, ExpertdTensor Args::* tensor, const Edits& edits,
                       const std::string& error) {
    const auto spoil = [=](Args& args) { Apply(edits, args.*tensor); };
    table.Add("IndexerSelect/" + name, Select{.translate = true, .spoil = spoil, .error = error});
  };
  add("bad_slots", &Args::slot_mapping, {{17, INT64_MAX}, {3, 896}},
      "slot_mapping[3] is 896, but the cache has 896 slots");
  add("bad_slot_negative", &Args::slot_mapping, {{2, -1}, {3, -2}},
      "slot_mapping[3] is -2, but the cache has 896 slots");
  add("bad_blocks", &Args::block_table, {{32, INT32_MAX}, {4, 14}},
      "block_table[0,4] is 14, but the cache has 14 blocks");
  add("bad_block_negative", &Args::block_table, {{32, -1}},
      "block_table[5,2] is -1, but the cache has 14 blocks");
  add("bad_lengths", &Args::seq_lens, {{5, INT32_MAX}, {0, 301}},
      "seq_lens[0] is 301, but a request may have 300 tokens");
  for (const auto& [b, sum] : Edits{{0, 1}, {3, 1}, {5, INT32_MIN}, {6, 19}}) {
    add(absl::StrCat("bad_sum_", b), &Args::cu_seq_lens, {{b, sum}},
        absl::StrCat("cu_seq_lens[", b, "] is ", sum, ", but it must rise from 0 to at most 18"));
  }
}

}  // namespace

void AddIndexerSelectCases(Table& table) {
  const std::pair<const char*, Select> named[] = {
      {"mixed", {}},
      {"decode", {.queries = {1, 1, 1, 1}, .lengths = {500, 33, 0, 1025}}},
      {"next_6", {.queries = {6, 6, 6}, .lengths = {130, 1, 66}, .heads = 32}},
      {"prefill", {.queries = {70}, .lengths = {70}, .k = 8, .heads = 32}},
      {"k2048", {.queries = {3, 1}, .lengths = {2050, 2600}, .k = 2048, .heads = 32}},
      {"k1", {.k = 1}},
      {"k8192_short_rows", {.k = 8192, .translate = true}},
      {"h7", {.heads = 7}},
      {"h128", {.heads = 128}},
      {"translated", {.translate = true}},
      {"four_tokens_a_key", {.k = 8, .translate = true, .tokens_per_key = 4}},
      {"padding", {.padding = 5}},
      {"negative_length", {.lengths = {300, -4, INT32_MIN, 40, 9, 140}}},
      {"fnuz_preshuffled", {.cache = {.format = kFnuz, .preshuffled = true}}},
      {"p7_odd_pitch", {.cache = {.block_size = 7, .gap = 1}, .translate = true}},
      {"unaligned", {.layout = Layout::kUnaligned}},
      {"no_new_keys", {.stores = false}},
      {"no_budget", {.translate = true, .padding = 1, .budget = 1}},
      {"small_budget", {.translate = true, .padding = 1, .budget = 50000}},
      {"three_runs", {.runs = 3}}};
  for (auto [name, select] : named) {
    table.Add(absl::StrCat("IndexerSelect/", name), select);
    select.values = Values::kSmall;
    table.Add(absl::StrCat("IndexerSelect/exact_", name), select);
  }
  const auto add = [&](const std::string& name, const Select& select) {
    table.Add("IndexerSelect/" + name, select);
  };
  add("t0", {.queries = {0}, .lengths = {5}, .values = Values::kSmall});
  add("only_padding", {.queries = {0}, .lengths = {5}, .padding = 3, .values = Values::kSmall});
  add("many_requests", {.queries = Lengths(1100, 1),
                        .lengths = Lengths(1100, 3),
                        .k = 2,
                        .heads = 2,
                        .cache = {.block_size = 2},
                        .values = Values::kSmall});
  add("idle_request_with_a_stale_length",
      {.spoil = [](Args& args) { Apply({{3, 301}}, args.seq_lens); }});
  add("requests_across_waves",
      {.queries = {15, 3, 17, 30, 2}, .lengths = {70, 90, 17, 100, 66}, .heads = 3});
  for (const int64_t keys : {20000, 40000}) {
    add(absl::StrCat("heavy_translated_", keys),
        {.queries = {2, 1}, .lengths = {keys, 9}, .k = 2048, .heads = 3, .translate = true});
  }
  Lengths queries, lengths;
  for (int b = 0; b < 400; ++b) {
    queries.push_back(Lengths{1, 8, 3, 2}[b % 4]);
    lengths.push_back(64 * (b % 13) + 50);
  }
  add("large_gpu_groups_of_every_size",
      {.queries = queries, .lengths = lengths, .heads = 33, .chain_step = 7, .runs = 3});
  add("fp8_q", {.q = EXPERTD_ABSENT});
  add("f16_weights", {.q = EXPERTD_F16, .half_weights = true});
  add("bf16_weights_plain_scales", {.heads = 32, .ue8m0 = false, .half_weights = true});
  add("heavy_budget_splits_a_request", {.queries = {1, 130, 2},
                                        .lengths = {700, 3000, 90},
                                        .k = 512,
                                        .heads = 32,
                                        .budget = kRoomyBudget,
                                        .chain_step = 11});
  add("large_gpu_8192_queries_over_300000_keys",
      {.queries = {8192}, .lengths = {300000}, .k = 2048, .heads = 32, .chain_step = 1638});
  AddFormatCases(table);
  AddOptionCases(table);
  AddFaults(table);
  for (int seed = 0; seed < 8; ++seed) {
    Dice dice(seed);
    Lengths queries = AnyLengths(dice, 4, dice.OneOf({2, 9}));
    Lengths lengths = AnyLengths(dice, 4, 250);
    queries.push_back(1);
    lengths.push_back(200);
    add(absl::StrCat("seed_", seed),
        {queries, lengths, dice.Between(1, 60), dice.OneOf({3, 32, 64}), AnyCache(dice),
         dice.OneOf({EXPERTD_BF16, EXPERTD_F16, EXPERTD_ABSENT}), dice.OneIn(2), dice.OneIn(2),
         dice.OneOf({1, 1, 2, 3}), dice.Between(0, 2), dice.AnyLayout(),
         uint64_t{1} << dice.Between(12, 20)});
  }
}

}  // namespace expertd::conformance
