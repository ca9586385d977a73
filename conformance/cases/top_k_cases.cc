// The cases of TopKPerRow, which are judged exactly.

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "conformance/indexer_inputs.h"
#include "conformance/table.h"
#include "kernels/ops/limits.h"

namespace expertd::conformance {
namespace {

// The value in column j of n, from 32 random bits.
using Distribution = std::function<float(int64_t j, int64_t n, uint32_t r)>;

float Bits(uint32_t bits) { return std::bit_cast<float>(bits); }

float Bell(int64_t, int64_t, uint32_t r) { return (r % 65536 + (r >> 16) - 65535.0F) / 4099; }

float Clustered(int64_t, int64_t, uint32_t r) { return Bits(0x3f800000 + r % 1024); }

float Equal(int64_t, int64_t, uint32_t) { return 1.5; }

Distribution Listed(const std::vector<float>& values) {
  return [values](int64_t j, int64_t, uint32_t) { return values[j % values.size()]; };
}

// One value in `odds` is random, and the rest are taken from `usual`.
Distribution Mostly(const std::vector<float>& usual, uint32_t odds) {
  return [=](int64_t j, int64_t n, uint32_t r) {
    return r % odds == 0 ? Bell(j, n, r) : usual[r / odds % usual.size()];
  };
}

std::vector<std::pair<const char*, Distribution>> Distributions() {
  return {
      {"random", Bell},
      {"all_equal", Equal},
      {"all_nan", Listed({kNan, -kNan})},
      {"clustered", Clustered},
      {"clustered_negative",
       [](int64_t, int64_t, uint32_t r) { return Bits(0xc2fffe00 + r % 1024); }},
      {"two_neighbours", [](int64_t, int64_t, uint32_t r) { return Bits(0x3f7fffff + r % 2); }},
      {"any_bits", [](int64_t, int64_t, uint32_t r) { return Bits(r); }},
      {"subnormal", [](int64_t, int64_t, uint32_t r) { return Bits(r & 0x8000003f); }},
      {"past_half_range", [](int64_t j, int64_t n, uint32_t r) { return Bell(j, n, r) * 2e37F; }},
      {"ascending", [](int64_t j, int64_t, uint32_t) { return j * 0.37F; }},
      {"descending", [](int64_t j, int64_t, uint32_t) { return j * -0.37F; }},
      {"every_32nd",
       [](int64_t j, int64_t n, uint32_t r) { return Bell(j, n, r) + (j % 32 ? 0 : 99); }},
      {"few_outliers",
       [](int64_t j, int64_t n, uint32_t r) {
         return r % 499 == 0 ? Bell(j, n, r) * 1e30F : Clustered(j, n, r);
       }},
      {"mostly_nan",
       Mostly({kNan, -kNan, Bits(0x7fffffff), Bits(0xffffffff), Bits(0x7f800001)}, 31)},
      {"mostly_minus_infinity", Mostly({-kInfinity, kNan, -kInfinity}, 31)},
      {"many_infinities", Mostly({kInfinity, -kInfinity, Bits(0x7f7fffff), Bits(0xff7fffff)}, 3)},
      {"many_zeros", Mostly({0.0F, -0.0F}, 31)},
      {"one_stretch", [](int64_t j, int64_t n, uint32_t r) {
         return Bell(j, n, r) + (j > n / 3 && j < n / 3 + 2500 ? 99 : 0);
       }}};
}

enum class Ends {
  kRowEnds,
  kLengths,     // 1-D, one for each next_n rows.
  kOwnLengths,  // 2-D.
};

enum class Translation { kNone, kOffsets, kTable, kRaggedTable };

struct TopK {
  Lengths lengths = {700, 0, 1, 63, 64, 65, 333, 1500};
  int64_t k = 64;
  Distribution value = Bell;
  Ends ends = Ends::kRowEnds;
  int64_t next_n = 1;
  int64_t shift = 0;  // Row r starts at (shift + r) % (shift + 1); at 0 there are no row_starts.
  Translation translation = Translation::kNone;
  int64_t block_size = 16;
  bool raw = false;
  Layout layout = Layout::kDense;
  int64_t surplus = 3;   // Columns.
  bool one_row = false;  // All windows lie on one row. Otherwise +inf lies around them.
  int64_t pitch = 0;
  int runs = 1;
  int rivals = 0;
  std::function<void(ExpertdTopKPerRowArgs&)> spoil;
  std::string error;

  int64_t rows() const { return std::ssize(lengths) * (ends == Ends::kLengths ? next_n : 1); }
  int64_t longest() const { return lengths.empty() ? 0 : std::ranges::max(lengths); }
  int64_t Start(int64_t r) const { return (shift + r) % (shift + 1); }
  int64_t Length(int64_t r) const {
    return ends == Ends::kLengths ? lengths[r / next_n] - next_n + r % next_n + 1 : lengths[r];
  }

  ExpertdTensor Logits(Arena& arena) const {
    const int64_t width = shift + longest() + surplus;
    ExpertdTensor logits = Pitched(arena, one_row ? 1 : rows(), width, pitch);
    for (int64_t r = 0; r < logits.shape[0]; ++r) {
      auto* const row = static_cast<float*>(ops::Address(logits, {r}));
      std::fill_n(row, width, kInfinity);
      const int64_t length = one_row ? width : Length(r);
      for (int64_t j = 0; j < length; ++j) {
        row[(one_row ? 0 : Start(r)) + j] = value(j, length, arena.RandomBelow(int64_t{1} << 32));
      }
    }
    logits.shape[0] = rows();
    if (one_row) logits.strides[0] = 0;
    return logits;
  }

  void Translate(Arena& arena, ExpertdTopKPerRowArgs& args) const {
    if (translation == Translation::kNone) return;
    if (translation == Translation::kOffsets) {
      args.index_offsets = arena.Ints(EXPERTD_I32, {rows()}, [&](int64_t r) {
        return r == 0 ? INT32_MAX - longest() : arena.RandomBelow(1 << 20) - 1000;
      });
      return;
    }
    int64_t requests = rows() / next_n;
    if (translation == Translation::kRaggedTable) {
      args.cu_seq_lens = List(arena, {0, 0, 1, rows() / 2, rows() / 2, rows(), rows()});
      requests = 6;
    }
    args.block_size = block_size;
    args.block_table =
        arena.Ints(EXPERTD_I32, {requests, CeilDiv(longest(), block_size)}, [&](int64_t i) {
          const int64_t blocks = ops::kMaxCacheSlots / block_size;
          return i == 0 ? blocks - 1 : arena.RandomBelow(blocks);
        });
  }

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    arena.set_layout(layout);
    ExpertdTopKPerRowArgs args = {.logits = Logits(arena),
                                  .indices = arena.Blank(EXPERTD_I32, {rows(), k}),
                                  .next_n = next_n};
    if (shift > 0) {
      args.row_starts = arena.Ints(EXPERTD_I32, {rows()}, [&](int64_t r) { return Start(r); });
    }
    if (ends == Ends::kRowEnds) {
      args.row_ends =
          arena.Ints(EXPERTD_I32, {rows()}, [&](int64_t r) { return Start(r) + lengths[r]; });
    } else {
      args.seq_lens = ends == Ends::kLengths ? List(arena, lengths)
                                             : List(arena, lengths, {rows() / next_n, next_n});
    }
    if (raw) args.raw_indices = arena.Blank(EXPERTD_I32, {rows(), k});
    Translate(arena, args);
    if (spoil) spoil(args);
    problem.steps.emplace_back(args);
    problem.runs = runs;
    problem.rivals = rivals;
    problem.error = error;
  }
};

auto Edit(ExpertdTensor ExpertdTopKPerRowArgs::* tensor, const Edits& edits) {
  return [=](ExpertdTopKPerRowArgs& args) { Apply(edits, args.*tensor); };
}

void Add(Table& table, const std::string& name, const TopK& top_k) {
  table.Add("TopKPerRow/" + name, top_k);
}

// At, and one past, the sizes that a kernel might buffer by.
void AddBufferSizes(Table& table) {
  const auto around = [](int64_t first, int64_t last, int64_t times, int64_t plus) {
    Lengths lengths;
    for (int64_t n = first; n <= last; n = n * times + plus)
      lengths.insert(lengths.end(), {n, n + 1});
    return lengths;
  };
  const std::pair<std::string, Distribution> named[] = {{"random", Bell}, {"clustered", Clustered}};
  for (const auto& [name, value] : named) {
    const auto add = [&, value = value](const std::string& what, const Lengths& lengths, int64_t k,
                                        int64_t shift) {
      Add(table, what,
          {.lengths = lengths, .k = k, .value = value, .shift = shift, .one_row = true});
    };
    add("powers_of_two_" + name, around(1, 1 << 15, 2, 0), 5, 0);
    add("multiples_of_1024_" + name, around(1024, 15 << 10, 1, 1024), 2048,
        name == "random" ? 0 : 4);
    add("heavy_powers_of_two_" + name, around(1 << 16, 1 << 18, 2, 0), 2048, 0);
    add("heavy_multiples_of_1024_" + name, around(16 << 10, 57 << 10, 1, 1024), 512, 0);
  }
  Add(table, "heavy_longest_row",
      {.lengths = {1 << 21}, .k = 8192, .value = Clustered, .surplus = 0});
  for (const Translation translation : {Translation::kOffsets, Translation::kTable}) {
    Add(table, absl::StrCat("large_gpu_two_chunks_", static_cast<int>(translation)),
        {.lengths = Lengths(23, 1 << 21),
         .k = 8192,
         .translation = translation,
         .block_size = 4096,
         .raw = true,
         .surplus = 0,
         .one_row = true});
  }
  Add(table, "large_long_rows",
      {.lengths = around(1 << 19, 1 << 20, 1, 1 << 16), .k = 2048, .shift = 3});
}

void AddWindowCases(Table& table) {
  for (const int64_t k : {3, 4, 6}) {
    Add(table, absl::StrCat("worked_example_k", k),
        {.lengths = {5}, .k = k, .value = Listed({-2, -2, 6, 0, 0.5}), .shift = 1, .surplus = 0});
  }
  Add(table, "t0", {.lengths = {}});
  Add(table, "no_columns", {.lengths = {0, 0}, .surplus = 0});
  Add(table, "huge_value_past_window", {.lengths = {5}, .k = 4});
  Add(table, "length_1_next_6", {.lengths = {90, 1, 90}, .ends = Ends::kLengths, .next_n = 6});
  Add(table, "negative_windows", {.lengths = {-1, 100, INT32_MIN, -3}, .shift = 5});
  Add(table, "negative_lengths",
      {.lengths = {-1, 100, INT32_MIN}, .ends = Ends::kLengths, .next_n = 3});
  Add(table, "unaligned_starts", {.lengths = Lengths(9, 1027), .shift = 8});
  Add(table, "lengths_from_starts", {.ends = Ends::kLengths, .shift = 1000});
  Add(table, "padded", {.raw = true, .layout = Layout::kPadded});
  Add(table, "unaligned", {.shift = 2, .raw = true, .layout = Layout::kUnaligned});
  Add(table, "many_rows", {.lengths = Lengths(300, 40), .k = 7});
  Add(table, "heavy_many_rows", {.lengths = Lengths(66001, 3), .k = 2});
  Add(table, "large_pitch", {.lengths = Lengths(10, 5000), .pitch = kLargePitch});
  Add(table, "twenty_runs",
      {.lengths = {3000, 5000}, .k = 2048, .value = Mostly({0.0F}, 31), .runs = 20});
  // Kernels split a row differently as the batch grows.
  for (const int64_t rows : {1, 20, 150}) {
    Add(table, absl::StrCat("heavy_many_zeros_in_a_batch_of_", rows),
        {.lengths = Lengths(rows, 20000),
         .k = 2048,
         .value = Mostly({0.0F, -0.0F}, 31),
         .one_row = true,
         .runs = 2});
  }
  Add(table, "heavy_beside_other_streams", {.lengths = {70000, 70001}, .k = 2048, .rivals = 3});
  for (int64_t n = 1; n <= 6; ++n) {
    Add(table, absl::StrCat("next_", n),
        {.lengths = {66, 0, 3, 500}, .ends = Ends::kLengths, .next_n = n});
    Dice dice(n);
    Add(table, absl::StrCat("own_lengths_next_", n),
        {.lengths = AnyLengths(dice, 3 * n, 300), .ends = Ends::kOwnLengths, .next_n = n});
  }
}

void AddTranslations(Table& table) {
  Add(table, "offsets", {.shift = 3, .translation = Translation::kOffsets, .raw = true});
  for (const int64_t size : {1, 7, 64, 4096}) {
    Add(table, absl::StrCat("table_p", size),
        {.shift = size % 2,
         .translation = Translation::kTable,
         .block_size = size,
         .raw = size > 7});
  }
  Add(table, "table_next_3",
      {.ends = Ends::kLengths, .next_n = 3, .translation = Translation::kTable});
  Add(table, "ragged_table",
      {.ends = Ends::kLengths,
       .shift = 9,
       .translation = Translation::kRaggedTable,
       .block_size = 1});
  Add(table, "table_long_rows",
      {.lengths = {40000, 17}, .k = 2048, .translation = Translation::kTable, .raw = true});
  Add(table, "bad_blocks_of_losers_pass",
      {.lengths = {200},
       .value = Equal,
       .translation = Translation::kTable,
       .spoil = Edit(&ExpertdTopKPerRowArgs::block_table, {{4, -1}, {12, INT32_MAX}})});
}

void AddTopKFaults(Table& table) {
  using Args = ExpertdTopKPerRowArgs;
  Add(table, "bad_starts",
      {.shift = 2,
       .spoil = Edit(&Args::row_starts, {{6, INT32_MIN}, {3, 1506}, {7, -1}}),
       .error = "row_starts[3] is 1506, but logits has 1505 columns"});
  Add(table, "bad_start_negative",
      {.shift = 2,
       .spoil = Edit(&Args::row_starts, {{7, -1}}),
       .error = "row_starts[7] is -1, but logits has 1505 columns"});
  Add(table, "bad_ends",
      {.spoil = Edit(&Args::row_ends, {{7, INT32_MAX}, {2, 1504}}),
       .error = "row_ends[2] is 1504, but logits has 1503 columns"});
  Add(table, "bad_length",
      {.ends = Ends::kLengths,
       .next_n = 3,
       .spoil = Edit(&Args::seq_lens, {{7, INT32_MAX}, {5, 1504}}),
       .error = "seq_lens[5] is 1504, but logits has 1503 columns"});
  Add(table, "bad_length_from_start",
      {.ends = Ends::kOwnLengths,
       .next_n = 2,
       .shift = 9,
       .spoil = Edit(&Args::seq_lens, {{7, 1507}}),
       .error =
           "seq_lens[3,1] is 1507, but it counts from row_starts, and logits has 1512 columns"});
  Add(table, "bad_end_past_table",
      {.translation = Translation::kTable,
       .surplus = 100,
       .spoil = Edit(&Args::row_ends, {{7, 1505}}),
       .error = "row_ends[7] is 1505, but logits has 1600 columns and a row of block_table holds "
                "1504 keys"});
  for (const auto& [b, sum] : Edits{{0, 1}, {3, 0}, {5, 9}}) {
    Add(table, absl::StrCat("bad_sum_", b),
        {.translation = Translation::kRaggedTable,
         .spoil = Edit(&Args::cu_seq_lens, {{b, sum}}),
         .error = absl::StrCat("cu_seq_lens[", b, "] is ", sum, ", but it must rise from 0 to 8")});
  }
  Add(table, "bad_sum_short_of_rows",
      {.translation = Translation::kRaggedTable,
       .spoil = Edit(&Args::cu_seq_lens, {{5, 7}, {6, 7}}),
       .error = "cu_seq_lens[6] is 7, but it must rise from 0 to 8"});
  // Equal values, so that the winners are the first K places.
  Add(table, "bad_offset",
      {.lengths = {20, 0, 200},
       .k = 8,
       .value = Equal,
       .translation = Translation::kOffsets,
       .spoil =
           Edit(&Args::index_offsets, {{0, INT32_MAX - 7}, {1, INT32_MAX}, {2, INT32_MAX - 6}}),
       .error = "index_offsets[2] is 2147483641, but an index plus its offset must be at most "
                "2147483647"});
  for (const auto& [name, block] : {std::pair{"negative", -1}, {"past_2_31", 1 << 27}}) {
    Add(table, absl::StrCat("bad_block_", name),
        {.lengths = {20, 200},
         .value = Equal,
         .translation = Translation::kTable,
         .spoil = Edit(&Args::block_table, {{16, block}}),
         .error = absl::StrCat("block_table[1,3] is ", block,
                               ", but a block must be from 0 to 134217727")});
  }
}

}  // namespace

void AddTopKCases(Table& table) {
  const auto distributions = Distributions();
  for (const auto& [name, value] : distributions) {
    Add(table, name, {.lengths = {2049, 4100, 12000, 700}, .k = 2048, .value = value, .shift = 3});
    Add(table, absl::StrCat("heavy_long_", name), {.lengths = {140001}, .k = 512, .value = value});
  }
  for (const int64_t k : {1, 2, 31, 33, 512, 1000, 1024, 2048, 3000, 4097, 8191, 8192}) {
    Add(table, absl::StrCat("k", k), {.lengths = {k - 1, k, k + 1, 2 * k + 900}, .k = k});
  }
  AddBufferSizes(table);
  AddWindowCases(table);
  AddTranslations(table);
  AddTopKFaults(table);
  for (int seed = 0; seed < 12; ++seed) {
    Dice dice(seed);
    const int64_t next_n = dice.Between(1, 3);
    Lengths lengths = AnyLengths(dice, 2 * next_n, dice.OneOf({200, 6000}));
    lengths[0] += 1;
    Add(table, absl::StrCat("seed_", seed),
        {lengths, dice.Between(1, dice.OneOf({50, 2500})),
         distributions[dice.Between(0, std::ssize(distributions) - 1)].second,
         next_n == 1 ? Ends::kRowEnds : dice.OneOf({Ends::kLengths, Ends::kOwnLengths}), next_n,
         dice.OneOf({0, 7}), static_cast<Translation>(dice.Between(0, 3)), dice.Between(1, 70),
         dice.OneIn(2), dice.AnyLayout()});
  }
}

}  // namespace expertd::conformance
