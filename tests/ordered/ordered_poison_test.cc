// What a failed stream-ordered call leaves in its outputs, and who hears of the failure.

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdlib>

#include "absl/time/clock.h"
#include "tests/ordered/ordered_fixture.h"

namespace expertd::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsNan;

class Poison : public OrderedFixture {
 protected:
  // The warning comes once in a process, and another test waits for it.
  Poison() { setenv("EXPERTD_MPS_WARNING", "0", 1); }
  ~Poison() override { unsetenv("EXPERTD_MPS_WARNING"); }

  // A call that the daemon refuses, as it has no such model.
  absl::Status Refused(const Tensor& out, const CallOptions& options) {
    const Tensor in = Tensor::Cuda(ones.data(), DType::kBf16, {1, kWidth});
    return client.MoeLayer({.x = in, .out = out}, options).status();
  }
};

INSTANTIATE_TEST_SUITE_P(, Poison, testing::Values("cpu", "cuda:0"));

TEST_P(Poison, BadIdGivesNanBeforeTheStreamGoesOn) {
  for (const bool mps : {true, false}) {
    Driver().mps = mps;
    client = Must(Client::Connect({.address = address}));
    const Experts experts = Must(LoadOnes(client));
    const auto graph = stream.Capture([&] { ASSERT_OK(RunExpert(experts)); });
    // Often enough for the daemon to replay a graph of its own.
    for (int i = 0; i < 20; ++i) {
      std::vector<float> seen;
      stream.Enqueue([&] { id = 7; });
      stream.Replay(graph);
      stream.Enqueue([&] { seen = x, id = 1; });
      stream.Replay(graph);
      ASSERT_THAT(Finish(), StatusIs(Code::kInvalidArgument, HasSubstr("is 7")));
      ASSERT_THAT(seen, Each(IsNan()));
      ASSERT_THAT(x, Each(testing::FloatNear(2048, 0.01)));
    }
  }
}

TEST_P(Poison, RefusalGivesNanAndMinusOne) {
  std::vector<float> weights(2, 1);
  std::vector<int64_t> ids(2, 1);
  ASSERT_OK(client.MoeLayer({.x = Tensor::Cuda(ones.data(), DType::kBf16, {1, kWidth}),
                             .out = Tensor::Cuda(x.data(), DType::kF32, {1, kWidth}),
                             .topk_weights = Tensor::Cuda(weights.data(), DType::kF32, {1, 2}),
                             .topk_ids = Tensor::Cuda(ids.data(), DType::kI64, {1, 2})},
                            {.stream = stream.handle()}));
  EXPECT_THAT(Finish(), StatusIs(Code::kNotFound, HasSubstr("model")));
  EXPECT_THAT(x, Each(IsNan()));
  EXPECT_THAT(weights, Each(IsNan()));
  EXPECT_THAT(ids, Each(-1));
}

TEST_P(Poison, FailedLaunchGivesNan) {
  if (!on_gpu()) GTEST_SKIP() << "only the mock GPU can be made to fail";
  modules.Set("fail_launch");
  ASSERT_OK(Scale(x, 2, stream));
  EXPECT_THAT(Finish(), StatusIs(Code::kInternal, HasSubstr("the launch failed")));
  EXPECT_THAT(x, Each(IsNan()));
}

TEST_P(Poison, DaemonsDeathGivesNanInEachReplayOfAStaleGraph) {
  std::vector<float> large(1 << 18);  // The driver copies this one, not the kernel.
  const auto graph = stream.Capture([&] {
    EXPECT_OK(Scale(x, 2, stream));
    EXPECT_OK(Scale(large, 2, stream));
  });
  kill(daemon.pid(), SIGKILL);
  daemon = {};
  for (int i = 0; i < 2; ++i) {
    std::ranges::fill(x, 1);
    std::ranges::fill(large, 1);
    EXPECT_THAT(Replay(graph), StatusIs(Code::kUnavailable, HasSubstr("capture it again")));
    EXPECT_THAT(x, Each(IsNan()));
    EXPECT_TRUE(std::ranges::all_of(large, [](float value) { return std::isnan(value); }));
  }
}

TEST_P(Poison, OutputInARegionKeepsItsGaps) {
  const Region region = Must(client.CreateRegion({.bytes = 64, .device = GetParam()}));
  ASSERT_OK(
      Refused(region.View(DType::kF32, {2, 2, 1}, 4, {6, 2, 1}), {.stream = stream.handle()}));
  EXPECT_THAT(Finish(), StatusIs(Code::kNotFound, HasSubstr("model")));
  EXPECT_THAT(Contents<int32_t>(region, 0, 11), ElementsAre(0, -1, 0, -1, 0, 0, 0, -1, 0, -1, 0));
}

TEST_P(Poison, OverdueCallDoesNotWriteOverItsPoison) {
  if (!on_gpu()) GTEST_SKIP() << "only the mock GPU can be held up";
  const Region region = Must(client.CreateRegion({.bytes = 64, .device = GetParam()}));
  const MoeSumArgs sum = {.x = region.View(DType::kF32, {1, 1, 2}),
                          .out = region.View(DType::kF32, {1, 2}, 32)};
  modules.Set("hold_launch");
  ASSERT_OK(client.MoeSum(sum, {.timeout = absl::Milliseconds(50), .stream = stream.handle()}));
  ASSERT_TRUE(modules.Await("launch"));
  absl::SleepFor(absl::Milliseconds(150));
  modules.Clear("hold_launch");
  const absl::Status status = Finish();
  ASSERT_OK(client.MoeSum({.x = sum.x, .out = region.View(DType::kF32, {1, 2}, 48)}));
  // The call may still succeed, but an error never comes with numbers.
  EXPECT_THAT(Contents<int32_t>(region, 32, 2), Each(status.ok() ? 0 : -1)) << status;
}

TEST_P(Poison, GraphLeavesAReleasedRegionAlone) {
  Region region = Must(client.CreateRegion({.bytes = 64, .device = GetParam()}));
  const auto graph = stream.Capture([&] {
    EXPECT_OK(client.MoeSum(
        {.x = region.View(DType::kF32, {1, 1, 2}), .out = region.View(DType::kF32, {1, 2}, 32)},
        {.stream = stream.handle()}));
  });
  ASSERT_OK(region.Release());
  // It may get the same address, and takes the same guard.
  const Region next = Must(client.CreateRegion({.bytes = 64, .device = GetParam()}));
  ASSERT_OK(client.MoeSum(
      {.x = next.View(DType::kF32, {1, 1, 2}), .out = next.View(DType::kF32, {1, 2}, 32)},
      {.stream = stream.handle()}));
  EXPECT_THAT(Replay(graph), StatusIs(Code::kNotFound, HasSubstr("region")));
  EXPECT_THAT(Contents<int32_t>(next, 0, 16), Each(0));
}

TEST_P(Poison, PlanPoisonsEachOpsRowsOfThatLaunch) {
  Region input = Must(client.CreateRegion({.bytes = 64}));
  const Region region = Must(client.CreateRegion({.bytes = 128}));
  Recording recording;
  for (uint64_t op = 0; op < 8; ++op) {
    ASSERT_OK(client.MoeSum({.x = input.View(DType::kF32, {kTokens, 1, 1}),
                             .out = region.View(DType::kF32, {kTokens, 1}, 16 * op)},
                            {.record = &recording}));
  }
  const Plan plan = Must(client.CreatePlan(recording, 4));
  ASSERT_OK(input.Release());
  ASSERT_OK(plan.Enqueue(3, stream.handle()));
  stream.Synchronize();
  for (uint64_t op = 0; op < 8; ++op) {
    EXPECT_THAT(Contents<int32_t>(region, 16 * op, 4), ElementsAre(-1, -1, -1, 0));
  }
  EXPECT_THAT(plan.Launch(1), StatusIs(Code::kNotFound, HasSubstr("an earlier stream-ordered")));
}

TEST_P(Poison, OutputThatTheStreamCouldNotPoisonIsRefused) {
  const Region unmapped = Must(client.CreateRegion({.bytes = 64, .map = false}));
  const Region region = Must(client.CreateRegion({.bytes = 64}));
  const CallOptions ordered = {.stream = stream.handle()};
  EXPECT_THAT(Refused(unmapped.View(DType::kF32, {1, 2}), ordered),
              StatusIs(Code::kNotFound, HasSubstr("is not mapped")));
  for (const Tensor& out :
       {region.View(DType::kF32, {1, 17}), region.View(DType::kF32, {1, 1}, 100),
        region.View(DType::kF32, {2, 2}, 0, {15, 1}),
        region.View(DType::kF32, {2, 2}, 32, {-2, 1})}) {
    EXPECT_THAT(Refused(out, ordered), StatusIs(Code::kInvalidArgument, HasSubstr("do not fit")));
  }
}

TEST_P(Poison, NextCallRaisesTheFailureOnceAndDoesNotRun) {
  std::vector<float> other(kWidth, 1);
  const MoeSumArgs blocking = {.x = Tensor::Host(other.data(), DType::kF32, {1, 1, kWidth}),
                               .scale = 2,
                               .out = Tensor::Host(other.data(), DType::kF32, {1, kWidth})};
  for (const bool ordered : {true, false}) {
    const auto next = [&] {
      return ordered ? Scale(other, 2, stream) : client.MoeSum(blocking).status();
    };
    ASSERT_OK(
        Refused(Tensor::Cuda(x.data(), DType::kF32, {1, kWidth}), {.stream = stream.handle()}));
    stream.Synchronize();
    const absl::Status raised = next();
    EXPECT_THAT(raised,
                StatusIs(Code::kNotFound, HasSubstr("an earlier stream-ordered call failed")));
    EXPECT_TRUE(IsEarlierFailure(raised));
    EXPECT_OK(next());
    EXPECT_OK(Finish());
  }
  EXPECT_THAT(other, Each(4));
}

TEST_P(Poison, NextCallHidesNothingFromAnotherThreadsCheck) {
  ASSERT_OK(Refused(Tensor::Cuda(x.data(), DType::kF32, {1, kWidth}), {.stream = stream.handle()}));
  stream.Synchronize();
  EXPECT_TRUE(IsEarlierFailure(Scale(x, 2, stream)));
  EXPECT_THAT(std::async([&] { return client.Check(); }).get(),
              StatusIs(Code::kNotFound, HasSubstr("model")));
  EXPECT_OK(client.Check());
}

}  // namespace
}  // namespace expertd::test
