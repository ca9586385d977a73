// The cases of Project, which has no RPC.

#include <vector>

#include "absl/strings/str_cat.h"
#include "conformance/inputs.h"
#include "conformance/table.h"

namespace expertd::conformance {
namespace {

struct Project {
  int64_t tokens = 19;
  int64_t hidden = 256;
  int64_t outputs = 40;
  ExpertdDType dtype = EXPERTD_BF16;
  Layout layout = Layout::kDense;
  bool f32_weight = false;
  bool rounded = false;  // `out` has x's dtype.
  bool bias = false;
  bool addend = false;
  float rms_epsilon = 0;
  std::vector<int64_t> batches;  // Sizes of further calls on rows of the same x.
  int runs = 1;

  void Build(Problem& problem) const {
    Arena& arena = problem.memory;
    arena.set_layout(layout);
    const ExpertdDType out = rounded ? dtype : EXPERTD_F32;
    ExpertdProjectArgs whole = {
        // Not of variance 1, which would hide the norm.
        .x = arena.Uniform(dtype, {tokens, hidden}, -3, 3),
        .weight = Matrix(arena, f32_weight ? EXPERTD_F32 : dtype, {outputs, hidden}),
        .out = arena.Blank(out, {tokens, outputs}),
        .rms_epsilon = rms_epsilon};
    if (bias) whole.bias = Activations(arena, EXPERTD_F32, {outputs});
    if (addend) whole.addend = Activations(arena, EXPERTD_F32, {tokens, outputs});
    if (rms_epsilon > 0 && tokens > 1) Fill(ops::Select(whole.x, 1), {0});
    problem.steps.emplace_back(whole);
    for (const int64_t count : batches) {
      const int64_t first = arena.RandomBelow(tokens - count + 1);
      ExpertdProjectArgs part = whole;
      part.x = ops::Slice(whole.x, first, count);
      part.addend = ops::Slice(whole.addend, first, count);
      part.out = arena.Blank(out, {count, outputs});
      problem.steps.emplace_back(part);
      problem.twins.push_back({ops::Slice(whole.out, first, count), part.out});
    }
    problem.runs = runs;
  }
};

}  // namespace

void AddProjectCases(Table& table) {
  const auto add = [&](const auto& name, const Project& project) {
    table.AddDirect(absl::StrCat("Project/", name), project);
  };
  for (const int64_t tokens : {0, 1, 2, 16, 17, 129})
    add(absl::StrCat("t", tokens), {.tokens = tokens});
  for (const int64_t hidden : {1, 7, 100, 2048, 2880, 7168}) {
    add(absl::StrCat("h", hidden), {.hidden = hidden});
  }
  for (const int64_t outputs : {1, 8, 60, 128, 257, 4096}) {
    add(absl::StrCat("n", outputs), {.hidden = 128, .outputs = outputs});
  }
  add("f16", {.dtype = EXPERTD_F16});
  add("f32_weight", {.f32_weight = true, .bias = true});
  add("rms_norm", {.f32_weight = true, .bias = true, .addend = true, .rms_epsilon = 1e-6});
  add("rms_norm_bf16_weight", {.rms_epsilon = 0.5});
  add("latent_out", {.outputs = 520, .rounded = true, .addend = true});
  add("padded", {.layout = Layout::kPadded, .addend = true});
  add("unaligned", {.layout = Layout::kUnaligned, .rounded = true, .bias = true, .addend = true});
  add("twenty_runs", {.hidden = 1024, .runs = 20});

  const std::vector<int64_t> batches = {1, 1, 2, 3, 8, 16, 17, 33, 64, 65, 130};
  add("any_batch", {.tokens = 150, .hidden = 1024, .outputs = 64, .batches = batches});
  add("any_batch_odd_width", {.tokens = 150, .hidden = 333, .outputs = 9, .batches = batches});
  add("any_batch_f32_weight",
      {.tokens = 150, .hidden = 704, .f32_weight = true, .rms_epsilon = 1e-6, .batches = batches});
  add("heavy_any_batch",
      {.tokens = 4200, .hidden = 512, .outputs = 128, .batches = {1, 16, 128, 300, 1100}});
  for (int seed = 0; seed < 16; ++seed) {
    Dice dice(seed);
    add(absl::StrCat("seed_", seed), {.tokens = dice.Between(5, 70),
                                      .hidden = dice.Between(1, 90) * dice.OneOf({1, 8}),
                                      .outputs = dice.Between(1, 150),
                                      .dtype = dice.AnyHalf(),
                                      .layout = dice.AnyLayout(),
                                      .f32_weight = dice.OneIn(3),
                                      .rounded = dice.OneIn(3),
                                      .bias = dice.OneIn(2),
                                      .addend = dice.OneIn(2),
                                      .rms_epsilon = dice.OneOf({0.0F, 0.0F, 1e-5F}),
                                      .batches = {1, 5}});
  }
}

}  // namespace expertd::conformance
