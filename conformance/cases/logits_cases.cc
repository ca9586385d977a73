// The cases of Fp8MqaLogits and Fp8PagedMqaLogits.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "conformance/indexer_inputs.h"
#include "conformance/table.h"
#include "kernels/reference/fp8.h"
#include "kernels/reference/indexer/indexer.h"

namespace expertd::conformance {
namespace {

struct Dense {
  int64_t rows = 11;
  int64_t keys = 300;
  int64_t heads = 64;
  int64_t size = 128;
  ExpertdDType format = kFn;
  bool relative = false;
  bool clean = false;
  Layout layout = Layout::kDense;
  int64_t longest = 0;  // Of a window, and the width of relative logits; 0 for all the keys.
  bool causal = false;  // The windows are those of a prefill's last rows, and not random.
  int64_t pitch = 0;
  int runs = 1;
  Edits starts;
  Edits ends;
  std::string error;

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    arena.set_layout(layout);
    const int64_t most = longest > 0 ? longest : keys;
    Lengths first(rows);
    Lengths end(rows);
    for (int64_t m = 0; m < rows; ++m) {
      const int64_t length = m == 0 ? most : arena.RandomBelow(most + 1);
      first[m] = causal ? 0 : arena.RandomBelow(keys - length + 1);
      end[m] = causal ? keys - rows + m + 1 : first[m] + length;
    }
    const ExpertdFp8MqaLogitsArgs args = {
        .q = Fp8(arena, format, {rows, heads, size}, Values::kFull),
        .keys = Fp8(arena, format, {keys, size}, Values::kFull),
        .key_scales = arena.Uniform(EXPERTD_F32, {keys}, 2e-3, 6e-3),
        .weights = HeadWeights(arena, rows, heads, Values::kFull),
        .row_starts = List(arena, first),
        .row_ends = List(arena, end),
        .logits = Pitched(arena, rows, relative ? most : keys, pitch),
        .relative = relative,
        .clean = clean};
    Apply(starts, args.row_starts);
    Apply(ends, args.row_ends);
    problem.steps.emplace_back(args);
    problem.runs = runs;
    problem.error = error;
  }
};

// The clean row is -inf, -2, -2, 6, 0, 0.5.
struct WorkedExample {
  ExpertdDType format;

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    const auto encode = [&](ops::Dims shape, const std::vector<float>& values) {
      return arena.Ints(format, shape,
                        [&](int64_t i) { return ops::EncodeFp8(format, values[i]); });
    };
    const ExpertdFp8MqaLogitsArgs args = {
        .q = encode({1, 2, 2}, {1, 2, -1, 1}),
        .keys = encode({6, 2}, {2, 0, 0, 1, -2, 0, 1, 1, 0, -1, 4, 0}),
        .key_scales = arena.Blank(EXPERTD_F32, {6}),
        .weights = arena.Blank(EXPERTD_F32, {1, 2}),
        .row_starts = List(arena, {1}),
        .row_ends = List(arena, {6}),
        .logits = arena.Blank(EXPERTD_F32, {1, 6}),
        .clean = 1};
    Fill(args.key_scales, {1, 2, 0.5, 4, 1, 0.25});
    Fill(args.weights, {0.5, -2});
    problem.steps.emplace_back(args);
    problem.twins.push_back({arena.Blank(EXPERTD_F32, {1, 6}), args.logits});
    Fill(problem.twins[0].first, {-kInfinity, -2, -2, 6, 0, 0.5});
  }
};

struct Decode {
  Lengths lengths = {200, 0, 1, 64, 129};
  int64_t next_n = 1;
  int64_t heads = 64;
  CacheRecipe cache;
  bool own_lengths = false;  // 2-D, and in no order.
  bool clean = false;
  Layout layout = Layout::kDense;
  int64_t surplus = 3;  // Columns.
  int64_t pitch = 0;
  int runs = 1;
  Edits edits;
  Edits blocks;
  std::string error;

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    arena.set_layout(layout);
    const int64_t requests = std::ssize(lengths);
    const int64_t rows = requests * next_n;
    const int64_t longest = lengths.empty() ? 0 : std::ranges::max(lengths);
    const Paged paged = RandomPages(arena, cache, lengths, Values::kFull);
    const int64_t shape[] = {requests, next_n, heads, EXPERTD_KEY_GROUP};
    const auto own = [&](int64_t r) {
      return lengths[r / next_n] - (r % next_n == 1 % next_n ? 0 : arena.RandomBelow(100));
    };
    const ExpertdFp8PagedMqaLogitsArgs args = {
        .q = IsFp8(cache.format) ? Fp8(arena, cache.format, shape, Values::kFull)
                                 : Activations(arena, ScoringDType(cache.format), shape),
        .cache = paged.cache,
        .weights = HeadWeights(arena, rows, heads, Values::kFull),
        .seq_lens =
            own_lengths ? arena.Ints(EXPERTD_I32, {requests, next_n}, own) : List(arena, lengths),
        .block_table = paged.block_table,
        .logits = Pitched(arena, rows, longest + surplus, pitch),
        .clean = clean};
    Apply(edits, args.seq_lens);
    Apply(blocks, args.block_table);
    problem.steps.emplace_back(args);
    problem.runs = runs;
    problem.error = error;
  }
};

// The same queries and keys in the cache, gathered, and from a later start.
struct PagedAndDense {
  int64_t heads;
  CacheRecipe cache;

  static constexpr int64_t kRows = 5;
  static constexpr int64_t kKeys = 290;
  static constexpr int64_t kStart = 37;

  void Build(Problem& problem) const {
    Decode{.lengths = {kKeys}, .next_n = kRows, .heads = heads, .cache = cache, .surplus = 0}.Build(
        problem);
    const auto paged = std::get<ExpertdFp8PagedMqaLogitsArgs>(problem.steps[0].arguments());
    Arena& arena = problem.memory;
    const ExpertdGatherIndexerKQuantCacheArgs gather = {
        .cache = paged.cache,
        .block_table = paged.block_table,
        .cu_seq_lens = List(arena, {0, kKeys}),
        .keys = arena.Blank(cache.format, {kKeys, EXPERTD_KEY_GROUP}),
        .key_scales = arena.Blank(EXPERTD_F32, {kKeys, 1})};
    ops::Reference(gather);
    ExpertdFp8MqaLogitsArgs dense = {
        .q = ops::Select(paged.q, 0),
        .keys = gather.keys,
        .key_scales = ops::DenseView(gather.key_scales.data, EXPERTD_F32, {kKeys}),
        .weights = paged.weights,
        .row_starts = List(arena, Lengths(kRows, 0)),
        .row_ends =
            arena.Ints(EXPERTD_I32, {kRows}, [](int64_t m) { return kKeys - kRows + m + 1; }),
        .logits = arena.Blank(EXPERTD_F32, {kRows, kKeys})};
    problem.steps.emplace_back(dense);
    problem.twins.push_back({paged.logits, dense.logits});

    for (ExpertdTensor* tensor : {&dense.q, &dense.weights, &dense.row_ends}) {
      *tensor = ops::Slice(*tensor, kRows - 1, 1);
    }
    dense.row_starts = List(arena, {kStart});
    dense.logits = arena.Blank(EXPERTD_F32, {1, kKeys - kStart});
    dense.relative = 1;
    problem.steps.emplace_back(dense);
    void* const tail = ops::Address(paged.logits, {kRows - 1, kStart});
    problem.twins.push_back({ops::DenseView(tail, EXPERTD_F32, {1, kKeys - kStart}), dense.logits});
  }
};

void AddDenseCases(Table& table) {
  const auto add = [&](const std::string& name, const Dense& dense) {
    table.Add("Fp8MqaLogits/" + name, dense);
  };
  table.Add("Fp8MqaLogits/worked_example", WorkedExample{kFn});
  table.Add("Fp8MqaLogits/worked_example_fnuz", WorkedExample{kFnuz});
  add("t0", {.rows = 0});
  add("no_keys", {.keys = 0});
  add("t1", {.rows = 1, .keys = 1025});
  add("causal", {.rows = 67, .keys = 70, .heads = 32, .causal = true});
  add("causal_with_context", {.rows = 9, .keys = 520, .clean = true, .causal = true});
  add("short_windows_far_apart", {.rows = 30, .keys = 3000, .longest = 40});
  add("clean", {.clean = true});
  add("relative", {.relative = true, .longest = 131});
  add("relative_clean", {.heads = 32, .relative = true, .clean = true, .longest = 257});
  add("empty_windows", {.clean = true,
                        .starts = {{1, 300}, {2, 40}, {3, 0}, {4, 7}},
                        .ends = {{1, 300}, {2, 39}, {3, 0}, {4, INT32_MIN}}});
  add("fnuz", {.format = kFnuz});
  add("padded", {.clean = true, .layout = Layout::kPadded});
  add("unaligned", {.layout = Layout::kUnaligned});
  add("twenty_runs", {.rows = 3, .heads = 32, .runs = 20});
  add("heavy_many_rows", {.rows = 66001, .keys = 3, .heads = 1, .size = 8});
  add("large_gpu_relative", {.rows = 9, .keys = 160001, .heads = 33, .relative = true});
  add("large_pitch", {.rows = 10, .pitch = kLargePitch});
  for (const int64_t size : {1, 17, 32, 64, 127, 129, 256}) {
    add(absl::StrCat("d", size), {.keys = 140, .heads = 32, .size = size});
  }
  add("bad_starts", {.starts = {{9, -1}, {2, 301}, {5, INT32_MAX}},
                     .error = "row_starts[2] is 301, but there are 300 keys"});
  add("bad_start_negative", {.clean = true,
                             .starts = {{10, INT32_MIN}},
                             .error = "row_starts[10] is -2147483648, but there are 300 keys"});
  add("bad_ends",
      {.ends = {{7, INT32_MAX}, {3, 301}}, .error = "row_ends[3] is 301, but there are 300 keys"});
  add("bad_relative_window",
      {.relative = true,
       .longest = 100,
       .starts = {{10, 5}},
       .ends = {{10, 106}},
       .error = "row_ends[10] is 106, but there are 300 keys and a window may span 100"});
}

void AddDecodeCases(Table& table) {
  const auto add = [&](const std::string& name, const Decode& decode) {
    table.Add("Fp8PagedMqaLogits/" + name, decode);
  };
  add("t0", {.lengths = {}});
  add("no_keys", {.lengths = {0, 0}, .surplus = 0});
  add("clean", {.clean = true});
  add("negative_lengths", {.lengths = {-1, 70, INT32_MIN}, .next_n = 3, .clean = true});
  add("one_long_request", {.lengths = {3, 4100, 0}, .heads = 32, .surplus = 0});
  add("many_requests", {.lengths = Lengths(300, 3), .heads = 32});
  add("wider_than_table", {.clean = true, .surplus = 1000});
  add("fnuz_preshuffled", {.cache = {.format = kFnuz, .preshuffled = true}});
  add("preshuffled", {.cache = {.block_size = 16, .preshuffled = true}});
  add("odd_pitch", {.cache = {.gap = 1}});
  add("padded", {.layout = Layout::kPadded});
  add("unaligned", {.next_n = 2, .own_lengths = true, .layout = Layout::kUnaligned});
  add("twenty_runs", {.heads = 32, .runs = 20});
  add("large_pitch", {.next_n = 2, .pitch = kLargePitch});
  // Long enough for each block of a GPU to go round its ring of keys, at each size of group.
  for (const auto& [heads, n] :
       Edits{{33, 1}, {33, 2}, {33, 3}, {33, 8}, {3, 3}, {3, 6}, {3, 16}}) {
    add(absl::StrCat("large_gpu_h", heads, "_next_", n),
        {.lengths = {160001}, .next_n = n, .heads = heads, .runs = 3});
  }
  add("large_gpu_p7", {.lengths = {160001}, .next_n = 5, .heads = 3, .cache = {.block_size = 7}});
  add("large_cache_pitch", {.cache = {.gap = kLargePitch}});
  for (const int64_t size : {1, 7, 32, 100, 256}) {
    add(absl::StrCat("p", size), {.cache = {.block_size = size}});
  }
  for (int64_t n = 1; n <= 6; ++n) {
    add(absl::StrCat("next_", n), {.next_n = n, .heads = 32 << n % 2});
    add(absl::StrCat("own_lengths_next_", n),
        {.next_n = n, .heads = 64 >> n % 2, .own_lengths = true, .clean = n > 3});
  }
  for (const auto& [name, format] : kOtherFormats) {
    const std::string keys = absl::StrCat("keys_", name);
    add(keys, {.next_n = 3, .cache = {format}, .own_lengths = true, .clean = true});
    add(keys + "_h128_unaligned",
        {.lengths = {70}, .heads = 128, .cache = {format, 7, 1}, .layout = Layout::kUnaligned});
    add("large_gpu_" + keys, {.lengths = {160001}, .next_n = 2, .heads = 9, .cache = {format}});
    // Few enough for a model of the matrix instruction.
    if (format != EXPERTD_F32)
      add("few_" + keys, {.lengths = {83, 2}, .heads = 43, .cache = {format, 7}});
  }
  add("bad_lengths", {.next_n = 2,
                      .edits = {{4, INT32_MAX}, {0, 204}},
                      .error = "seq_lens[0] is 204, but logits has 203 columns"});
  add("bad_length_past_table",
      {.next_n = 2,
       .own_lengths = true,
       .surplus = 200,
       .edits = {{8, 321}},
       .error = "seq_lens[4,0] is 321, but logits has 400 columns and a row of block_table holds "
                "320 keys"});
  add("bad_blocks", {.blocks = {{22, INT32_MAX}, {3, 11}, {10, -1}},
                     .error = "block_table[0,3] is 11, but the cache has 11 blocks"});
  add("bad_block_negative",
      {.blocks = {{22, -1}}, .error = "block_table[4,2] is -1, but the cache has 11 blocks"});
}

}  // namespace

void AddLogitsCases(Table& table) {
  AddDenseCases(table);
  AddDecodeCases(table);
  for (const int64_t heads : {1, 7, 16, 32, 33, 64, 96, 128}) {
    table.Add(absl::StrCat("Fp8MqaLogits/h", heads), Dense{.rows = 7, .heads = heads});
    table.Add(absl::StrCat("Fp8PagedMqaLogits/h", heads), Decode{.heads = heads});
  }
  const std::pair<const char*, PagedAndDense> named[] = {{"h64", {64}},
                                                         {"h32", {32}},
                                                         {"h5", {5}},
                                                         {"p7_odd_pitch", {64, {kFn, 7, 1}}},
                                                         {"fnuz", {32, {kFnuz, 16, 0, true}}}};
  for (const auto& [name, recipe] : named) {
    table.Add(absl::StrCat("Fp8PagedMqaLogits/same_bits_as_dense_", name), recipe);
  }
  for (int seed = 0; seed < 8; ++seed) {
    Dice dice(seed);
    const CacheRecipe cache = AnyCache(dice);
    const int64_t heads = dice.OneOf<int64_t>({32, 64, dice.Between(1, 70)});
    table.Add(absl::StrCat("Fp8MqaLogits/seed_", seed),
              Dense{dice.Between(1, 12), dice.Between(50, 400), heads, 128, cache.format,
                    dice.OneIn(2), dice.OneIn(2), dice.AnyLayout()});
    Lengths lengths = AnyLengths(dice, dice.Between(1, 4), 200);
    lengths.push_back(dice.Between(50, 200));
    table.Add(absl::StrCat("Fp8PagedMqaLogits/seed_", seed),
              Decode{lengths, dice.Between(1, 4), heads, cache, dice.OneIn(2), dice.OneIn(2),
                     dice.AnyLayout()});
  }
}

}  // namespace expertd::conformance
