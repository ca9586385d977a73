// What the checks refuse, and in which words. No tensor here has data.

#include <cmath>
#include <limits>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/layer/moe_layer.h"
#include "kernels/ops/experts.h"
#include "kernels/ops/fused_moe.h"
#include "kernels/ops/sort.h"
#include "kernels/ops/step.h"
#include "kernels/ops/tensor.h"

namespace expertd::ops {
namespace {

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

ExpertdTensor F32(Dims shape) { return DenseView(nullptr, EXPERTD_F32, shape); }
ExpertdTensor Bf16(Dims shape) { return DenseView(nullptr, EXPERTD_BF16, shape); }
ExpertdTensor I32(Dims shape) { return DenseView(nullptr, EXPERTD_I32, shape); }
ExpertdTensor I64(Dims shape) { return DenseView(nullptr, EXPERTD_I64, shape); }

// One change to good arguments, and the message that it earns.
template <typename Args>
struct Fault {
  void (*spoil)(Args&);
  const char* message;
};

template <typename Args, typename Checker>
void ExpectFaults(const Args& good, Checker check, std::initializer_list<Fault<Args>> faults) {
  EXPECT_EQ(check(good), absl::OkStatus());
  for (const Fault<Args>& fault : faults) {
    Args bad = good;
    fault.spoil(bad);
    EXPECT_EQ(check(bad), absl::InvalidArgumentError(fault.message));
  }
}

template <typename Args>
void ExpectFaults(const Args& good, std::initializer_list<Fault<Args>> faults) {
  ExpectFaults(good, [](const Args& args) { return Check(Step(args)); }, faults);
}

ExpertdExpertsSpec Spec(int64_t experts, int64_t hidden) {
  return *MakeSpec({Bf16({experts, 16, hidden}), Bf16({experts, hidden, 8})}, *MakeActivation({}));
}

ExpertdRouteArgs GoodRoute() {
  return {.logits = F32({5, 16}), .topk_weights = F32({5, 4}), .topk_ids = I32({5, 4}), .scale = 1};
}

TEST(ByteSpan, EndsAtTheLastElement) {
  ExpertdTensor tensor = Bf16({3, 4});
  EXPECT_EQ(*ByteSpan("x", tensor), 24);
  tensor.strides[0] = 10;
  EXPECT_EQ(*ByteSpan("x", tensor), 48);
  EXPECT_FALSE(IsDense(tensor));
  tensor.strides[0] = 0;
  EXPECT_EQ(*ByteSpan("x", tensor), 8);
  EXPECT_EQ(*ByteSpan("x", Bf16({0, 4})), 0);
}

TEST(Check, Views) {
  ExpectFaults(
      GoodRoute(),
      {{[](auto& a) { a.logits = {}; }, "logits is missing"},
       {[](auto& a) { a.logits.dtype = static_cast<ExpertdDType>(15); },
        "logits has the unknown dtype 15"},
       {[](auto& a) { a.logits = I32({5, 16}); }, "logits is i32, but must be f32, f16 or bf16"},
       {[](auto& a) { a.logits.rank = 5; }, "logits has rank 5, but it must be from 1 to 4"},
       {[](auto& a) { a.logits = F32({80}); }, "logits has shape [80], but needs [any,any]"},
       {[](auto& a) { a.logits = F32({-5, 16}); },
        "logits has shape [-5,16], with a negative size"},
       {[](auto& a) { a.logits = F32({1LL << 32, 1LL << 32}); },
        "logits has shape [4294967296,4294967296], whose bytes overflow 63 bits"},
       {[](auto& a) { a.logits.strides[0] = 1LL << 60; },
        "logits has shape [5,16] and strides [1152921504606846976,1], whose bytes overflow 63 "
        "bits"},
       {[](auto& a) { a.logits.strides[0] = -16; },
        "logits has strides [-16,1], but none may be negative"},
       {[](auto& a) { a.logits.strides[1] = 2; },
        "logits has a last stride of 2, but it must be 1"},
       {[](auto& a) { a.topk_ids.strides[0] = 3; },
        "topk_ids has shape [5,4] and strides [3,1], but an output's rows must not overlap"}});
}

TEST(Check, Route) {
  ExpectFaults(
      GoodRoute(),
      {{[](auto& a) { a.logits = F32({5, 4097}); },
        "logits has 4097 experts, but the limit is 4096"},
       {[](auto& a) { a.logits = F32({(1 << 20) + 1, 16}); },
        "logits has 1048577 tokens, but the limit is 1048576"},
       {[](auto& a) { a.logits = F32({5, 3}); }, "k picks 4 experts, but logits has 3"},
       {[](auto& a) { a.topk_weights = F32({5, 65}); }, "k is 65, but must be from 1 to 64"},
       {[](auto& a) { a.topk_weights = F32({5, 0}); }, "k is 0, but must be from 1 to 64"},
       {[](auto& a) { a.topk_ids = I32({5, 3}); }, "topk_ids has shape [5,3], but needs [5,4]"},
       {[](auto& a) { a.bias = Bf16({16}); }, "bias is bf16, but must be f32"},
       {[](auto& a) { a.shared_slots = 4; }, "shared_slots is 4, but must be from 0 to 3"},
       {[](auto& a) { a.scale = NAN; }, "scale is nan, but must be finite"},
       {[](auto& a) { a.softcap = -1; }, "softcap is -1, but must not be negative"},
       {[](auto& a) { a.scale = 0, a.shared_slots = 1; },
        "scale is 0, but the weight of shared slots is divided by it"},
       {[](auto& a) { a.bias = F32({16}), a.rank_by_logits = 1; },
        "rank_by_logits conflicts with a selection bias, which is added to scores"},
       {[](auto& a) { a.n_group = 3; }, "n_group is 3, which does not divide 16 experts"},
       {[](auto& a) { a.n_group = 4; }, "topk_group is 0, but must be from 1 to 4"},
       {[](auto& a) { a.topk_group = 2; },
        "topk_group, without groups, is 2, but must be from 0 to 1"},
       {[](auto& a) { a.n_group = 8, a.topk_group = 1; },
        "k picks 4 experts, but the groups that are kept hold 2"},
       {[](auto& a) { a.n_group = a.topk_group = 16, a.group_top2 = 1; },
        "a group scores its two best experts, but n_group leaves one in each"},
       {[](auto& a) { a.input_ids = I64({5}); }, "tid2eid is missing"},
       {[](auto& a) { a.input_ids = I64({5}), a.tid2eid = I64({9, 3}); },
        "tid2eid has shape [9,3], but needs [any,4]"}});
}

TEST(Check, Project) {
  ExpectFaults(
      ExpertdProjectArgs{.x = Bf16({5, 32}), .weight = F32({8, 32}), .out = F32({5, 8})},
      {{[](auto& a) { a.x = Bf16({5, 65537}); }, "x has 65537 columns, but the limit is 65536"},
       {[](auto& a) { a.weight = F32({8, 31}); }, "weight has shape [8,31], but needs [any,32]"},
       {[](auto& a) { a.out.dtype = EXPERTD_F16; }, "out is f16, but must be bf16 or f32"},
       {[](auto& a) { a.rms_epsilon = INFINITY; }, "rms_epsilon is inf, but must be finite"}});
}

FusedMoeCall GoodFusedMoe(int64_t k) {
  return {{nullptr, Spec(8, 32)},
          {.global_experts = 8},
          {.x = Bf16({5, 32}),
           .topk_weights = F32({5, k}),
           .topk_ids = I64({5, k}),
           .out = F32({5, 32})}};
}

TEST(Check, FusedMoe) {
  ExpectFaults(
      GoodFusedMoe(2),
      {{[](auto& a) { a.segment.x = F32({5, 32}); }, "x is f32, but must be bf16"},
       {[](auto& a) { a.segment.x = Bf16({5, 33}); }, "x has shape [5,33], but needs [any,32]"},
       {[](auto& a) { a.segment.topk_ids = I64({5, 65}); },
        "topk_ids has 65 slots a token, but the limit is 64"},
       {[](auto& a) { a.segment.topk_weights = F32({5, 3}); },
        "topk_weights has shape [5,3], but needs [5,2]"},
       {[](auto& a) { a.segment.expert_map = I32({0}); },
        "expert_map has 0 experts, but needs at least 1"},
       {[](auto& a) { a.args.first_expert = 1; },
        "global_experts is 8, but must be from 9 to 4096"},
       {[](auto& a) { a.args.first_expert = kHuge; },
        "first_expert is 9223372036854775807, but must be from 0 to 4088"},
       {[](auto& a) { a.args.weight_on_input = 1; },
        "topk_ids has 2 slots a token, but apply_router_weight_on_input needs 1"}});
}

TEST(Check, SegmentsShareOneK) {
  FusedMoeCall first = GoodFusedMoe(2);
  const FusedMoeCall second = GoodFusedMoe(3);
  const ExpertdMoeSegment* const segments[] = {&first.segment, &second.segment};
  first.args.segments = segments;
  first.args.segment_count = 2;
  EXPECT_EQ(Check(first.args, first.spec).message(), "topk_ids has shape [5,3], but needs [5,2]");
}

TEST(Check, MoeAlignBlockSize) {
  ExpectFaults(ExpertdMoeAlignBlockSizeArgs{.topk_ids = I32({2, 2}),
                                            .sorted_token_ids = I32({7}),
                                            .expert_ids = I32({4}),
                                            .num_tokens_post_pad = I32({1}),
                                            .num_experts = 3,
                                            .block_size = 2},
               {{[](auto& a) { a.block_size = 0; }, "block_size is 0, but must be from 1 to 4096"},
                {[](auto& a) { a.num_experts = kHuge; },
                 "num_experts is 9223372036854775807, but must be from 1 to 4096"},
                {[](auto& a) { a.sorted_token_ids = I32({6}); },
                 "sorted_token_ids has 6 entries, but needs at least 7"},
                {[](auto& a) { a.expert_ids = I32({3}); },
                 "expert_ids has 3 entries, but needs at least 4"}});
  EXPECT_EQ(*SortedLength({.topk_ids = I32({1, 2}), .num_experts = 128, .block_size = 16}), 32);
}

TEST(Check, MoePermute) {
  ExpectFaults(
      ExpertdMoePermuteArgs{.x = I64({5, 3}),
                            .topk_ids = I32({5, 2}),
                            .permuted = I64({10, 3}),
                            .expert_first_token_offset = I64({9}),
                            .inv_permuted_idx = I32({5, 2}),
                            .permuted_idx = I32({10}),
                            .num_experts = 8},
      {{[](auto& a) { a.num_experts = 9; },
        "only 8 of 9 experts are local, which needs an expert_map"},
       {[](auto& a) { a.num_experts = 7; }, "num_local_experts is 8, but must be from 1 to 7"},
       {[](auto& a) { a.permuted = I64({5, 3}); }, "permuted has shape [5,3], but needs [10,3]"}});
}

TEST(Check, MoeUnpermuteAndMoeSum) {
  ExpectFaults(ExpertdMoeUnpermuteArgs{.permuted = Bf16({10, 3}),
                                       .topk_weights = F32({5, 2}),
                                       .inv_permuted_idx = I32({5, 2}),
                                       .out = Bf16({5, 3})},
               {{[](auto& a) { a.out = F32({5, 3}); }, "out is f32, but must be bf16"},
                {[](auto& a) { a.expert_first_token_offset = I64({0}); },
                 "expert_first_token_offset has 0 entries, but needs at least 1"}});
  ExpectFaults(
      ExpertdMoeSumArgs{.x = F32({5, 2, 3}), .out = F32({5, 3})},
      {{[](auto& a) { a.x = F32({5, 65, 3}); }, "x has 65 slots a token, but the limit is 64"},
       {[](auto& a) { a.expert_map = I32({8}); }, "expert_map needs topk_ids"}});
}

TEST(Check, StackedExperts) {
  const auto check = [](const StackedExperts& a) {
    return MakeSpec(a, *MakeActivation({EXPERTD_SITU})).status();
  };
  ExpectFaults(
      StackedExperts{Bf16({128, 1536, 2048}), Bf16({128, 2048, 768})}, check,
      {{[](auto& a) { a.w2 = Bf16({128, 2048, 512}); },
        "w2 has shape [128,2048,512], but w13 [128,1536,2048] needs [128,2048,768]"},
       {[](auto& a) { a.w13.dtype = EXPERTD_I32; }, "w13 is i32, but must be f32, f16 or bf16"},
       {[](auto& a) { a.w13 = Bf16({128, 7, 2048}); },
        "w13 has 7 rows an expert, but a gate and an up projection need an even number"},
       {[](auto& a) { a.w13 = Bf16({0, 8, 8}); },
        "the number of experts is 0, but must be from 1 to 4096"},
       {[](auto& a) { a.b13 = F32({128, 768}); }, "b13 has shape [128,768], but needs [128,1536]"},
       {[](auto& a) { a.layout = GateLayout::kNoGate; },
        "situ needs a gate, but these experts have none"}});
}

TEST(Check, Activation) {
  const auto check = [](const ActivationOptions& a) { return MakeActivation(a).status(); };
  ExpectFaults(
      ActivationOptions{}, check,
      {{[](auto& a) { a.alpha = 1; }, "the activation silu takes no alpha"},
       {[](auto& a) { a.limit = NAN; }, "the activation's limit is nan, but must be above 0"},
       {[](auto& a) { a.kind = static_cast<ExpertdActivationKind>(7); },
        "the activation's kind is 7, but must be from 0 to 6"},
       {[](auto& a) { a.kind = EXPERTD_SITU, a.beta = 0; },
        "situ's beta is 0, but must be above 0"}});
}

Layer GoodLayer() {
  return {.router = Bf16({8, 32}),
          .routing = {.scale = 1},
          .top_k = 2,
          .routed = {nullptr, Spec(8, 32)}};
}

TEST(Check, Layer) {
  ExpectFaults(
      GoodLayer(), [](const Layer& layer) { return Check(layer); },
      {{[](auto& a) { a.top_k = 9; }, "k picks 9 experts, but logits has 8"},
       {[](auto& a) { a.weight_on_input = true; }, "k is 2, but weighting the input needs 1"},
       {[](auto& a) { a.routed.spec.hidden = 16; },
        "the experts have width 16, but the router has 32"},
       {[](auto& a) { a.latent_in = Bf16({32, 32}); }, "latent_out is missing"},
       {[](auto& a) { a.shared.spec = Spec(1, 32); }, "the constant 0 is missing"}});
}

TEST(Check, MoeLayer) {
  Layer layer = GoodLayer();
  layer.rms_epsilon = 1e-6;
  const auto check = [&](const MoeLayerArgs& args) { return Check(layer, args); };
  ExpectFaults(
      MoeLayerArgs{.x = Bf16({5, 32}), .router_input = Bf16({5, 32}), .out = F32({5, 32})}, check,
      {{[](auto& a) { a.router_input = {}; },
        "router_input is missing, but this layer's router does not read x"},
       {[](auto& a) { a.input_ids = I32({4}); }, "input_ids has shape [4], but needs [5]"},
       {[](auto& a) { a.route_only = true; }, "out conflicts with route_only"},
       {[](auto& a) { a.topk_ids = I32({5, 3}); }, "topk_ids has shape [5,3], but needs [5,2]"}});
}

TEST(Step, ACopyPointsAtItsOwnSegment) {
  Step step(GoodFusedMoe(2));
  step = Step(GoodFusedMoe(3));
  const auto* args = static_cast<const ExpertdFusedMoeArgs*>(step.args());
  EXPECT_EQ(&args->segments[0]->x, step.operands()[0].tensor);
  EXPECT_EQ(args->segments[0]->topk_ids.shape[1], 3);
}

TEST(LayerSteps, ExpertsNeverReadTheClientsPicks) {
  int32_t client_ids[10];
  const MoeLayerArgs args = {.x = Bf16({5, 32}),
                             .out = F32({5, 32}),
                             .topk_ids = DenseView(client_ids, EXPERTD_I32, {5, 2})};
  char memory[768];
  BumpAllocator temporaries(memory);
  const std::vector<Step> steps = LayerSteps(GoodLayer(), args, temporaries);
  ASSERT_EQ(steps.size(), 4);
  EXPECT_EQ(temporaries.bytes(), sizeof memory);
  EXPECT_EQ(std::get<ExpertdRouteArgs>(steps[1].arguments()).topk_ids.data, client_ids);
  EXPECT_EQ(std::get<FusedMoeCall>(steps[3].arguments()).segment.topk_ids.data, &memory[512]);
}

TEST(LayerSteps, SharedExpertsHoldOneSlabOfResults) {
  Layer layer = GoodLayer();
  const MoeLayerArgs args = {.x = Bf16({1024, 32}), .out = Bf16({1024, 32})};
  BumpAllocator without(nullptr), with(nullptr);
  LayerSteps(layer, args, without);
  layer.shared.spec = Spec(1, 32);
  layer.slab_tokens = 400;
  EXPECT_EQ(LayerSteps(layer, args, with).size(), 2 + 3 * 2);
  EXPECT_EQ(with.bytes() - without.bytes(), sizeof(float[400][32]));
}

}  // namespace
}  // namespace expertd::ops
