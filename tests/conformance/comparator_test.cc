// The comparator must notice each kind of fault, or the table's passes mean nothing.

#include "conformance/comparator.h"

#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "conformance/compare.h"
#include "conformance/quantised_weights.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/reference/fused_moe.h"
#include "kernels/reference/route.h"

namespace expertd::conformance {
namespace {

using testing::HasSubstr;
using Spoil = std::function<void(const ExpertdRouteArgs& args, int run)>;

// The verdict on a back end that runs the reference, and then `spoil`.
std::string Verdict(const Spoil& spoil) {
  Problem problem("comparator");
  Arena& arena = problem.memory;
  arena.set_layout(Layout::kPadded);
  const ExpertdRouteArgs args = {.logits = arena.Blank(EXPERTD_F32, {2, 5}),
                                 .topk_weights = arena.Blank(EXPERTD_F32, {2, 4}),
                                 .topk_ids = arena.Blank(EXPERTD_I32, {2, 4}),
                                 .scale = 1};
  // The picks are 0, 1, 2, 3: two equal logits, then two that are an ulp apart.
  Fill(args.logits, {3, 3, 2, std::nextafter(2.0F, 0.0F), 1});
  problem.steps.emplace_back(args);
  problem.runs = 2;
  const Comparator comparator = Comparator::Create(std::move(problem)).value();
  const auto attempt = [&](int run) {
    const Arena& memory = comparator.problem().memory;
    Outcome outcome = {memory.Snapshot(), {absl::OkStatus()}};
    ops::Step step(args);
    for (const ops::Operand& operand : step.operands()) {
      *operand.tensor = memory.Rebase(*operand.tensor, outcome.image.data());
    }
    ops::Reference(std::get<ExpertdRouteArgs>(step.arguments()));
    spoil(std::get<ExpertdRouteArgs>(step.arguments()), run);
    return outcome;
  };
  return std::string(comparator.Try(attempt).message());
}

Spoil Picks(const std::vector<int64_t>& ids) {
  return [ids](const ExpertdRouteArgs& args, int) {
    for (int64_t k = 0; k < 4; ++k) ops::StoreInt(args.topk_ids, {1, k}, ids[k]);
  };
}

TEST(Comparator, ExcusesOnlyNearTiesOfUnequalInputs) {
  EXPECT_EQ(Verdict(Picks({0, 1, 2, 3})), "");
  EXPECT_EQ(Verdict(Picks({0, 1, 3, 2})), "");
  for (const auto& ids :
       {std::vector<int64_t>{1, 0, 2, 3}, {0, 2, 1, 3}, {0, 1, 2, 4}, {0, 1, 2, 2}, {0, 1, 2, 5}}) {
    EXPECT_THAT(Verdict(Picks(ids)), HasSubstr("token 1 has ids"));
  }
}

TEST(Comparator, SeesWrongWeightsAndStrayWrites) {
  EXPECT_THAT(Verdict([](const auto& args, int) {
                ops::StoreFloat(args.topk_weights, {0, 0},
                                1.0001 * ops::LoadFloat(args.topk_weights, {0, 0}));
              }),
              HasSubstr("token 0 has weights"));
  EXPECT_THAT(Verdict([](const auto& args, int) { ops::StoreInt(args.topk_ids, {0, 4}, -1); }),
              HasSubstr("is no output's"));
  EXPECT_THAT(Verdict([](const auto& args, int) { ops::StoreFloat(args.logits, {0, 0}, 0); }),
              HasSubstr("is no output's"));
  EXPECT_THAT(Verdict([](const auto& args, int run) {
                if (run == 1) Picks({0, 1, 3, 2})(args, run);
              }),
              HasSubstr("run 1 differs"));
}

struct Fp8Kernel {
  bool quantises = false;
  bool declares = false;
  bool first_scale_only = false;  // Of each of the down projection's rows.
};

ExpertdQuantising ToFp8If(bool quantises) {
  return quantises ? EXPERTD_QUANTISES_TO_FP8 : EXPERTD_QUANTISES_NOTHING;
}

// The verdict on the reference, made to behave as `kernel`.
std::string Fp8Verdict(const Fp8Kernel& kernel) {
  Problem problem("comparator");
  const Quantisation how = {EXPERTD_WEIGHTS_FP8, 1, 128};
  const QuantisedStack w13 = RandomStack(problem.host, how, {1, 512, 256}, 1);
  const QuantisedStack w2 = RandomStack(problem.host, how, {1, 256, 256}, 1);
  Weights& weights = problem.routed.emplace();
  weights.stacked = {.w13 = w13.matrix,
                     .w2 = w2.matrix,
                     .format = how.format,
                     .w13_scale = w13.scales,
                     .w2_scale = w2.scales};
  weights.spec = ops::MakeSpec(weights.stacked, ops::MakeActivation({}).value()).value();
  ops::HostExperts experts = {weights.spec,
                              {weights.experts.emplace_back(weights.stacked, 0).source()},
                              ToFp8If(kernel.quantises)};
  if (kernel.first_scale_only) experts.sources[0].down.scales.strides[1] = 0;
  Arena& arena = problem.memory;
  ops::Step step(
      ops::FusedMoeCall({nullptr, weights.spec}, {.global_experts = 1},
                        {.x = arena.Uniform(EXPERTD_BF16, {8, 256}, -2, 2),
                         .topk_weights = arena.Uniform(EXPERTD_F32, {8, 1}, 1, 1),
                         .topk_ids = arena.Ints(EXPERTD_I32, {8, 1}, [](int64_t) { return 0; }),
                         .out = arena.Blank(EXPERTD_BF16, {8, 256})}));
  problem.steps.push_back(step);
  const Comparator comparator = Comparator::Create(std::move(problem)).value();
  const auto attempt = [&](int) {
    const Arena& memory = comparator.problem().memory;
    Outcome outcome = {memory.Snapshot(), {absl::OkStatus()}, ToFp8If(kernel.declares)};
    for (const ops::Operand& operand : step.operands()) {
      *operand.tensor = memory.Rebase(*operand.tensor, outcome.image.data());
    }
    ops::Reference(std::get<ops::FusedMoeCall>(step.arguments()).args, experts);
    return outcome;
  };
  return std::string(comparator.Try(attempt).message());
}

TEST(Comparator, HoldsAnFp8KernelToWhatItDeclares) {
  EXPECT_EQ(Fp8Verdict({}), "");
  EXPECT_EQ(Fp8Verdict({.quantises = true, .declares = true}), "");
  EXPECT_THAT(Fp8Verdict({.quantises = true}), HasSubstr("call 0: out: "));
  EXPECT_THAT(Fp8Verdict({.declares = true}), HasSubstr("call 0: out: "));
  EXPECT_THAT(Fp8Verdict({.first_scale_only = true}), HasSubstr("call 0: out: "));
}

TEST(Comparator, SeesOneBadRowOrElementAmongMany) {
  Arena arena("comparator");
  const ExpertdTensor expected = arena.Uniform(EXPERTD_F32, {4000, 8}, 1, 1);
  const ExpertdTensor actual = arena.Blank(EXPERTD_BF16, {4000, 8});
  EXPECT_FALSE(Near(actual, expected, kExpertsTolerance, {}).ok());
  Fill(actual, {1});
  EXPECT_TRUE(RoundedOnce(actual, expected, {}).ok());
  ops::StoreFloat(actual, {7, 7}, 1 + 0x1p-7);
  EXPECT_FALSE(RoundedOnce(actual, expected, {}).ok());
  EXPECT_TRUE(Near(actual, expected, kExpertsTolerance, {}).ok());
  Fill(ops::Select(actual, 3999), {1.1});
  EXPECT_THAT(std::string(Near(actual, expected, kExpertsTolerance, {}).message()),
              HasSubstr("row 3999"));
}

TEST(Comparator, WantsNanInTheExpectedRowsAlone) {
  Arena arena("comparator");
  const ExpertdTensor expected = arena.Blank(EXPERTD_F32, {2, 2});
  const ExpertdTensor actual = arena.Blank(EXPERTD_F32, {2, 2});
  Fill(expected, {NAN, NAN, 1, 1});
  const auto passes = [&](const std::vector<float>& values) {
    Fill(actual, values);
    return Near(actual, expected, kExpertsTolerance, {}).ok();
  };
  EXPECT_TRUE(passes({NAN, NAN, 1, 1}));
  EXPECT_FALSE(passes({NAN, 0, 1, 1}));
  EXPECT_FALSE(passes({NAN, NAN, NAN, NAN}));
  EXPECT_FALSE(passes({NAN, NAN, 1, 2}));
}

}  // namespace
}  // namespace expertd::conformance
