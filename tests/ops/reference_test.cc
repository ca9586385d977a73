// The references against the worked examples of docs/ops.md.

#include <cmath>
#include <cstdint>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/abi/base/half.h"
#include "kernels/ops/status_record.h"
#include "kernels/ops/tensor.h"
#include "kernels/reference/fused_moe.h"
#include "kernels/reference/project.h"
#include "kernels/reference/route.h"
#include "kernels/reference/sort.h"

namespace expertd::ops {
namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;
using Longs = std::vector<int64_t>;
using Halves = std::vector<uint16_t>;

ExpertdTensor View(const Floats& v, Dims shape) { return DenseView(v.data(), EXPERTD_F32, shape); }
ExpertdTensor View(const Ints& v, Dims shape) { return DenseView(v.data(), EXPERTD_I32, shape); }
ExpertdTensor View(const Longs& v, Dims shape) { return DenseView(v.data(), EXPERTD_I64, shape); }
ExpertdTensor View(const Halves& v, Dims shape) { return DenseView(v.data(), EXPERTD_BF16, shape); }

Halves Bf16Bits(const Floats& values) {
  Halves bits;
  for (const float value : values) bits.push_back(FloatToBf16(value));
  return bits;
}

void ExpectNear(const Floats& actual, const Floats& expected) {
  EXPECT_THAT(actual, testing::Pointwise(testing::FloatNear(1e-4), expected));
}

// Routes one token, with a scale of 1 unless `args` has one.
void ExpectRoute(const Floats& logits, ExpertdRouteArgs args, const Ints& ids,
                 const Floats& weights) {
  Ints got_ids(ids.size());
  Floats got_weights(ids.size());
  args.logits = View(logits, {1, std::ssize(logits)});
  args.topk_ids = View(got_ids, {1, std::ssize(ids)});
  args.topk_weights = View(got_weights, {1, std::ssize(ids)});
  if (args.scale == 0) args.scale = 1;
  Reference(args);
  EXPECT_EQ(got_ids, ids);
  ExpectNear(got_weights, weights);
}

TEST(Route, TheTwoMeaningsOfBias) {
  const Floats bias = {1, 0, 0, 0};
  ExpectRoute({0, 1, 2, 3}, {.bias = View(bias, {4})}, {0, 3}, {0.0321, 0.6439});
  ExpectRoute({0, 1, 2, 3}, {.bias = View(bias, {4}), .bias_on_logits = true}, {3, 2},
              {0.6103, 0.2245});
}

TEST(Route, ScoresThatAreNotFinite) {
  ExpectRoute({1, 2, NAN, 3}, {.renormalize = true}, {0, 1}, {0, 0});
  ExpectRoute({1, 2, INFINITY, 3}, {}, {0, 1}, {0, 0});
  ExpectRoute({-INFINITY, -INFINITY, -INFINITY}, {}, {0, 1}, {0, 0});
  ExpectRoute({-INFINITY, 0, 0}, {}, {1, 2, 0}, {0.5, 0.5, 0});
  ExpectRoute({NAN, 0, INFINITY}, {.scoring = EXPERTD_SIGMOID}, {2, 1, 0}, {1, 0.5, 0});
  const Floats bias = {NAN, -INFINITY, 0};
  ExpectRoute({3, 2, 1}, {.bias = View(bias, {3}), .scoring = EXPERTD_PRESCORED}, {2, 1, 0},
              {1, 2, 3});
}

TEST(Route, OneGroupAddsTheEpsilonOnlyIfAsked) {
  ExpertdRouteArgs args = {.scoring = EXPERTD_PRESCORED, .renormalize = true};
  ExpectRoute({1e-20, 2e-20}, args, {1, 0}, {0.66667, 0.33333});
  args.epsilon = 1e-20;
  ExpectRoute({1e-20, 2e-20}, args, {1, 0}, {0.5, 0.25});
  args.epsilon = 1e-6;
  ExpectRoute({1e-6, 2e-6}, args, {1, 0}, {0.5, 0.25});
}

TEST(Route, SaturatedScoresTie) {
  ExpectRoute({30, 40}, {.scoring = EXPERTD_SIGMOID}, {0}, {1});
  ExpectRoute({30, 40}, {.scoring = EXPERTD_SIGMOID, .rank_by_logits = true}, {1}, {1});
  ExpectRoute({0, 900}, {.scoring = EXPERTD_SQRT_SOFTPLUS}, {1, 0}, {30, 0.83255});
  ExpectRoute({100, 0}, {.softcap = 1}, {0, 1}, {0.73106, 0.26894});
}

TEST(Route, Groups) {
  const Floats scores = {0.9, 0.1, 0.6, 0.6};
  const Floats bias = {-2, -2, -2, -2};
  ExpertdRouteArgs args = {.scoring = EXPERTD_PRESCORED, .n_group = 2, .topk_group = 1};
  ExpectRoute(scores, args, {0, 1}, {0.9, 0.1});
  args.group_top2 = true;
  args.bias = View(bias, {4});
  ExpectRoute(scores, args, {2, 3}, {0.6, 0.6});
}

TEST(Route, SharedSlots) {
  ExpertdRouteArgs args = {
      .scoring = EXPERTD_PRESCORED, .scale = 2, .shared_slots = 1, .renormalize = true};
  ExpectRoute({1, 0, 3}, args, {2, 0, 3}, {1.5, 0.5, 1});
  args.defer_scale = true;
  ExpectRoute({1, 0, 3}, args, {2, 0, 3}, {0.75, 0.25, 0.5});
}

TEST(Route, HashRoutingKeepsTheTablesOrder) {
  const Ints token = {1};
  const Ints table = {2, 2, 0, 2};
  const Floats scale = {10, 1, 1};
  ExpectRoute({1, 9, 3},
              {.expert_scale = View(scale, {3}),
               .input_ids = View(token, {1}),
               .tid2eid = View(table, {2, 2}),
               .scoring = EXPERTD_PRESCORED,
               .renormalize = true},
              {0, 2}, {2.5, 0.75});
}

TEST(Route, PaddingAndIndices) {
  const Floats logits = {0, 1, 1, 0};
  const bool padding[] = {false, true};
  Floats weights(4, 9);
  Ints ids(4);
  Ints indices(4);
  Reference(ExpertdRouteArgs{.logits = View(logits, {2, 2}),
                             .is_padding = DenseView(padding, EXPERTD_BOOL, {2}),
                             .topk_weights = View(weights, {2, 2}),
                             .topk_ids = View(ids, {2, 2}),
                             .token_expert_indices = View(indices, {2, 2}),
                             .scale = 1});
  EXPECT_EQ(ids, Ints({1, 0, -1, -1}));
  EXPECT_EQ(indices, Ints({0, 2, 1, 3}));
  ExpectNear(weights, {0.73106, 0.26894, 0, 0});
}

TEST(Project, NormalisesBeforeTheBias) {
  const Halves x = Bf16Bits({1, 7});
  const Floats weight = {3, 1};
  const Floats bias = {10};
  const Floats addend = {100};
  Floats out(1);
  Reference(ExpertdProjectArgs{.x = View(x, {1, 2}),
                               .weight = View(weight, {1, 2}),
                               .bias = View(bias, {1}),
                               .addend = View(addend, {1, 1}),
                               .out = View(out, {1, 1}),
                               .rms_epsilon = 75});
  ExpectNear(out, {111});
}

TEST(MoeAlignBlockSize, Example) {
  const Ints ids = {2, 0, 2, 1};
  Ints sorted(7);
  Ints experts(4);
  Ints total(1);
  Reference(ExpertdMoeAlignBlockSizeArgs{.topk_ids = View(ids, {2, 2}),
                                         .sorted_token_ids = View(sorted, {7}),
                                         .expert_ids = View(experts, {4}),
                                         .num_tokens_post_pad = View(total, {1}),
                                         .num_experts = 3,
                                         .block_size = 2});
  EXPECT_EQ(sorted, Ints({1, 4, 3, 4, 0, 2, 4}));
  EXPECT_EQ(experts, Ints({0, 1, 2, -1}));
  EXPECT_EQ(total, Ints({6}));
}

TEST(MoePermute, ExampleAndBack) {
  const Floats x = {10, 20, 30};
  const Ints ids = {-1, 0, 3, 2, 1, 0};
  const Ints map = {1, -1, 0, -1};
  Floats permuted(6, 9);
  Longs offsets(3);
  Ints inverse(6);
  Ints slots(6);
  Reference(ExpertdMoePermuteArgs{.x = View(x, {3, 1}),
                                  .topk_ids = View(ids, {3, 2}),
                                  .expert_map = View(map, {4}),
                                  .permuted = View(permuted, {6, 1}),
                                  .expert_first_token_offset = View(offsets, {3}),
                                  .inv_permuted_idx = View(inverse, {3, 2}),
                                  .permuted_idx = View(slots, {6}),
                                  .num_experts = 4});
  EXPECT_EQ(permuted, Floats({20, 10, 30, 0, 0, 0}));
  EXPECT_EQ(offsets, Longs({0, 1, 3}));
  EXPECT_EQ(inverse, Ints({5, 1, 4, 0, 3, 2}));
  EXPECT_EQ(slots, Ints({3, 1, 5, 6, 6, 6}));

  const Floats weights = {NAN, 1, NAN, 2, NAN, 3};
  Floats out(3);
  Reference(ExpertdMoeUnpermuteArgs{.permuted = View(permuted, {6, 1}),
                                    .topk_weights = View(weights, {3, 2}),
                                    .inv_permuted_idx = View(inverse, {3, 2}),
                                    .expert_first_token_offset = View(offsets, {3}),
                                    .out = View(out, {3, 1})});
  EXPECT_EQ(out, Floats({10, 40, 90}));
}

TEST(MoeSum, LeavesSlotsOut) {
  const Floats x = {1, NAN, NAN, 4};
  const Ints ids = {0, -1, 1, 2};
  const Ints map = {0, -1, 1};
  Floats out(1);
  Reference(ExpertdMoeSumArgs{.x = View(x, {1, 4, 1}),
                              .topk_ids = View(ids, {1, 4}),
                              .expert_map = View(map, {3}),
                              .out = View(out, {1, 1}),
                              .scale = 2});
  EXPECT_EQ(out, Floats({10}));
}

// One expert of hidden width 1, on x = 1 with a weight of 0.5 beside a skipped slot; doubled.
float RunExpert(const Floats& w13, const Floats& w2, const ActivationOptions& activation,
                GateLayout layout = GateLayout::kGateFirst, const ExpertdTensor& b2 = {}) {
  const Halves up = Bf16Bits(w13);
  const Halves down = Bf16Bits(w2);
  const StackedExperts stacked = {.w13 = View(up, {1, std::ssize(up), 1}),
                                  .w2 = View(down, {1, 1, std::ssize(down)}),
                                  .b2 = b2,
                                  .layout = layout};
  const ExpertdExpertsSpec spec = MakeSpec(stacked, MakeActivation(activation).value()).value();
  const ExpertSlice expert(stacked, 0);
  const Halves x = Bf16Bits({1});
  const Floats weights = {NAN, 0.5};
  const Ints ids = {-1, 0};
  Floats out(1);
  const FusedMoeCall call({nullptr, spec}, {.global_experts = 1},
                          {.x = View(x, {1, 1}),
                           .topk_weights = View(weights, {1, 2}),
                           .topk_ids = View(ids, {1, 2}),
                           .out = View(out, {1, 1})});
  Reference(call.args, {spec, {expert.source()}});
  return 2 * out[0];
}

TEST(FusedMoe, Activations) {
  const auto act = [](float g, float u, const ActivationOptions& options) {
    return RunExpert({g, u}, {1}, options);
  };
  ExpectNear({act(1, 2, {EXPERTD_SILU}), act(1, 2, {EXPERTD_GELU}), act(1, 2, {EXPERTD_GELU_TANH})},
             {1.46212, 1.68269, 1.68238});
  ExpectNear({act(3, 2, {EXPERTD_RELU2}), act(-3, 2, {EXPERTD_RELU2})}, {18, 0});
  ExpectNear({act(12, 12, {.limit = 10})}, {99.99546});
  ExpectNear({act(8, -9, {EXPERTD_SWIGLUOAI}), act(8, -9, {EXPERTD_SWIGLUSTEP})}, {-41.99972, -49});
  ExpectNear({act(8, -9, {EXPERTD_SITU})}, {-33.26840});
  // The gate has no lower clamp.
  EXPECT_NEAR(act(-8, 9, {EXPERTD_SWIGLUOAI}), -7.81e-5, 1e-7);
}

TEST(FusedMoe, LayoutsAndBias) {
  const auto run = [](GateLayout layout) {
    return RunExpert({1, 2, 3, 4}, {1, 16}, {EXPERTD_RELU2}, layout);
  };
  EXPECT_EQ(run(GateLayout::kGateFirst), 1 * 3 + 16 * (4 * 4));
  EXPECT_EQ(run(GateLayout::kUpFirst), 9 * 1 + 16 * (16 * 2));
  EXPECT_EQ(run(GateLayout::kInterleaved), 1 * 2 + 16 * (9 * 4));
  const Floats b2 = {100};
  EXPECT_EQ(RunExpert({3}, {1}, {EXPERTD_RELU2}, GateLayout::kNoGate, View(b2, {1, 1})), 109);
}

TEST(RelativeError, OfChosenRows) {
  const Floats expected = {3, 4, 1, 1};
  const Floats actual = {3, 5, NAN, 1};
  EXPECT_DOUBLE_EQ(RelativeError(View(actual, {2, 2}), View(expected, {2, 2}), {0}), 0.2);
  EXPECT_EQ(RelativeError(View(actual, {2, 2}), View(expected, {2, 2})), INFINITY);
}

TEST(StatusRecord, TheLowestPositionWinsWithAllOfItsValue) {
  const Step step(ExpertdMoeSumArgs{.topk_ids = DenseView(nullptr, EXPERTD_I64, {20, 4})});
  ExpertdStatusRecord record;
  ResetStatus(record);
  EXPECT_EQ(ToStatus(record, step), absl::OkStatus());
  Report(&record, {EXPERTD_INDEX_TOPK_IDS, 72, 0});
  Report(&record, {EXPERTD_INDEX_TOPK_IDS, 71, -123456789012345});
  Report(&record, {EXPERTD_INDEX_EXPERT_MAP, 0, 0});
  EXPECT_EQ(ToStatus(record, step),
            absl::InvalidArgumentError(
                "topk_ids[17,3] is -123456789012345, but the only negative id is -1"));
}

}  // namespace
}  // namespace expertd::ops
