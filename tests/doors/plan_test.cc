// Plans: several ops in one call, with the token count left open.

#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using testing::Each;
using testing::HasSubstr;

constexpr int64_t kMostTokens = 8;

// Routing, then the experts that it picks.
class Plans : public testing::TestWithParam<const char*> {
 protected:
  Plans() {
    std::vector<float> logits(2 * kMostTokens);
    for (size_t i = 0; i < logits.size(); ++i) logits[i] = 0.1F * i * (i % 3);
    Store(region, 0, logits);
    Store(region, 1024, std::vector<uint16_t>(16 * kMostTokens, 0x3e00));
  }

  absl::Status CallBoth(int64_t tokens, const CallOptions& options = {}) const {
    const Tensor weights = region.View(DType::kF32, {tokens, 1}, 256);
    const Tensor ids = region.View(DType::kI32, {tokens, 1}, 512);
    absl::Status status = daemon.client
                              .TopkSoftmax({.logits = region.View(DType::kF32, {tokens, 2}),
                                            .k = 1,
                                            .topk_weights = weights,
                                            .topk_ids = ids},
                                           options)
                              .status();
    status.Update(daemon.client
                      .FusedMoe({.experts = experts.handle(),
                                 .x = region.View(DType::kBf16, {tokens, 16}, 1024),
                                 .topk_weights = weights,
                                 .topk_ids = ids,
                                 .out = region.View(DType::kF32, {tokens, 16}, 2048)},
                                options)
                      .status());
    return status;
  }

  absl::StatusOr<Plan> Record(int64_t max_tokens = kMostTokens, CallOptions options = {}) const {
    Recording recording;
    options.record = &recording;
    EXPECT_OK(CallBoth(kTokens, options));
    return daemon.client.CreatePlan(recording, max_tokens);
  }

  // And clears them.
  std::vector<float> TakeOutputs() const {
    std::vector<float> out = Contents<float>(region, 2048, 16 * kMostTokens);
    Store(region, 2048, std::vector<float>(out.size()));
    Store(region, 256, std::vector<char>(512));
    return out;
  }

  TestDaemon daemon{{.devices = std::string(GetParam()) + ",mock:1",
                     .flags = {"--max_lease_plans=2", "--max_call_tokens=16"}}};
  Region region = Must(daemon.client.CreateRegion({.bytes = 4096}));
  const Experts experts = Must(LoadOnes(daemon.client));
};

TEST_P(Plans, LaunchEqualsItsOpsCalledOneByOne) {
  const Plan plan = Must(Record());
  EXPECT_THAT(TakeOutputs(), Each(0));
  for (const Door door : {Door::kRing, Door::kStream}) {
    for (const int64_t tokens : {3, 8, 0, 1, 3}) {
      ASSERT_OK(CallBoth(tokens));
      const std::vector<float> expected = TakeOutputs();
      EXPECT_EQ(std::ranges::count(expected, 0), 16 * (kMostTokens - tokens));
      ASSERT_OK(plan.Launch(tokens, {}, door));
      EXPECT_EQ(TakeOutputs(), expected);
    }
  }
}

TEST_P(Plans, BadPlansAndLaunchesNameTheirCause) {
  const auto invalid = [](auto text) { return StatusIs(Code::kInvalidArgument, HasSubstr(text)); };
  EXPECT_THAT(daemon.client.CreatePlan({}, 1), invalid("the number of ops is 0"));
  EXPECT_THAT(Record(0), invalid("max_tokens is 0"));
  EXPECT_THAT(Record(33),
              invalid("op 0 of the plan: topk_weights (132 bytes at offset 256) overlaps"));
  EXPECT_THAT(Record(1, {.report = true}), invalid("no report"));
  Recording recording;
  EXPECT_THAT(daemon.GoodCall({.record = &recording}), StatusIs(Code::kDataLoss, "wrong routing"));
  EXPECT_THAT(daemon.client.CreatePlan(recording, 1), invalid("region"));

  Recording apart;
  for (const char* device : {GetParam(), "mock:1"}) {
    EXPECT_OK(daemon.client.MoeSum({.x = region.View(DType::kF32, {kTokens, 1, 1}),
                                    .out = region.View(DType::kF32, {kTokens, 1}, 64)},
                                   {.device = device, .record = &apart}));
  }
  EXPECT_THAT(daemon.client.CreatePlan(apart, 1), invalid("it runs on mock:1"));

  const Plan plan = Must(Record());
  EXPECT_THAT(plan.Launch(9), invalid("tokens is 9, but must be from 0 to 8"));
  EXPECT_THAT(plan.Launch(-1), invalid("tokens is -1"));
  EXPECT_THAT(plan.Launch(1, {}, Door::kUnary), invalid("no unary door"));
  EXPECT_OK(plan.Launch(1));
}

TEST_P(Plans, LimitNamesItsFlagAndAReleaseMakesRoom) {
  Plan first = Must(Record());
  const Plan second = Must(Record());
  EXPECT_THAT(Record(), StatusIs(Code::kResourceExhausted, HasSubstr("--max_lease_plans")));
  EXPECT_OK(first.Release());
  EXPECT_THAT(first.Launch(1), StatusIs(Code::kFailedPrecondition, HasSubstr("released")));
  EXPECT_TRUE(Eventually([&] { return Record().ok(); }));
}

TEST_P(Plans, LimitOfTokensCountsEveryOp) {
  const auto refused = [](auto text) {
    return StatusIs(Code::kResourceExhausted,
                    testing::AllOf(HasSubstr(text), HasSubstr("--max_call_tokens")));
  };
  EXPECT_OK(CallBoth(16));
  EXPECT_THAT(CallBoth(17), refused("17 tokens"));
  const Plan plan = Must(Record(16));
  EXPECT_OK(plan.Launch(8));
  for (int repeat = 0; repeat < 2; ++repeat) EXPECT_THAT(plan.Launch(9), refused("18 tokens"));
}

TEST_P(Plans, PlanKeepsNoRegionAlive) {
  const Plan plan = Must(Record());
  EXPECT_OK(plan.Launch(2));
  EXPECT_OK(region.Release());
  EXPECT_TRUE(Eventually([&] { return daemon.MappedRegions() == 0; }));
  for (const int64_t tokens : {2, 3}) {
    EXPECT_THAT(plan.Launch(tokens), StatusIs(Code::kNotFound, HasSubstr("region")));
  }
}

TEST(Plan, LaunchThatMayHaveRunIsNotRepeated) {
  const TempDir dir;
  const LaunchOptions options = {
      .devices = "cpu", .listen = {"unix:" + (dir.path() / "s").string()}, .log_file = "/dev/null"};
  Daemon first = Must(Daemon::Launch(options));
  const Client client = Must(Client::Connect({options.listen[0]}));
  const Region region = Must(client.CreateRegion({.bytes = 64}));
  Recording recording;
  EXPECT_OK(client.MoeSum(
      {.x = region.View(DType::kF32, {1, 1, 1}), .out = region.View(DType::kF32, {1, 1}, 32)},
      {.record = &recording}));
  const Plan plan = Must(client.CreatePlan(recording, 1));
  EXPECT_OK(first.Stop());
  const Daemon second = Must(Daemon::Launch(options));
  EXPECT_THAT(plan.Launch(1), StatusIs(Code::kUnavailable, HasSubstr("expertd")));
  EXPECT_THAT(plan.Launch(1), StatusIs(Code::kNotFound, HasSubstr("restart")));
}

INSTANTIATE_TEST_SUITE_P(, Plans, testing::Values("cpu", "mock:0"));

}  // namespace
}  // namespace expertd::test
