// Stream-ordered calls, on a mock CUDA driver. tests/python/client/test_ordered.py has them on a
// real one.

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <future>

#include "absl/time/clock.h"
#include "client/cpp/base/interrupt.h"
#include "tests/ordered/ordered_fixture.h"

namespace expertd::test {
namespace {

using testing::Each;
using testing::HasSubstr;

using Ordered = OrderedFixture;

INSTANTIATE_TEST_SUITE_P(, Ordered, testing::Values("cpu", "cuda:0"));

TEST_P(Ordered, CallTakesItsPlaceInTheStream) {
  {
    const std::promise<void> held = Hold();
    stream.Enqueue([&] { std::ranges::fill(x, 3); });
    ASSERT_OK(Scale(x, 2, stream));
    stream.Enqueue([&] { std::ranges::for_each(x, [](float& value) { value += 1; }); });
    ASSERT_OK(Scale(x, 10, stream));
    EXPECT_OK(client.Check());
    EXPECT_THAT(x, Each(1));
  }
  EXPECT_OK(Finish());
  EXPECT_THAT(x, Each(70));
}

TEST_P(Ordered, DriverThatCannotCompileIsRefused) {
  Driver().compiles = false;
  EXPECT_THAT(Scale(x, 2, stream), StatusIs(Code::kFailedPrecondition, HasSubstr("compiles PTX")));
}

TEST_P(Ordered, GpuWithoutRoomForAWholeClusterStillCopies) {
  Driver().cluster_blocks = 3;
  std::vector<float> wide(8192, 1);
  ASSERT_OK(Scale(wide, 2, stream));
  EXPECT_OK(Finish());
  EXPECT_THAT(wide, Each(2));
}

TEST_P(Ordered, HostThatRunsAheadOverwritesNoRequest) {
  std::promise<void> held = Hold();
  for (int i = 0; i < 512; ++i) ASSERT_OK(Scale(x, i == 0 ? 3 : -1, stream));
  EXPECT_THAT(Scale(x, 5, stream, absl::Milliseconds(20)),
              StatusIs(Code::kDeadlineExceeded, HasSubstr("512 earlier calls")));
  {
    const InterruptScope ctrl_c([] { return true; });
    EXPECT_THAT(Scale(x, 5, stream), StatusIs(Code::kCancelled, HasSubstr("interrupted")));
  }
  held.set_value();
  ASSERT_OK(Scale(x, 7, stream));
  EXPECT_OK(Finish());
  EXPECT_THAT(x, Each(-21));
}

TEST_P(Ordered, InterruptedCheckLosesNoFailure) {
  if (!on_gpu()) GTEST_SKIP() << "only the mock GPU can hold a call";
  modules.Set("fail_launch");
  modules.Set("hold_launch");
  const int launches = modules.Count("launch");
  ASSERT_OK(Scale(x, 2, stream));
  EXPECT_TRUE(modules.Await("launch", launches + 1));
  {
    const InterruptScope ctrl_c([] { return true; });
    EXPECT_THAT(client.Check(), StatusIs(Code::kCancelled, HasSubstr("interrupted")));
  }
  modules.Clear("hold_launch");
  EXPECT_THAT(Finish(), StatusIs(Code::kInternal, HasSubstr("the launch failed")));
}

TEST_P(Ordered, BufferGrowsUnderQueuedCalls) {
  std::vector<float> large(1 << 19, 1);
  {
    const std::promise<void> held = Hold();
    ASSERT_OK(Scale(x, 2, stream));
    ASSERT_OK(client.MoeSum({.x = Tensor::Cuda(large.data(), DType::kF32, {256, 2, 1024}),
                             .out = Tensor::Cuda(large.data(), DType::kF32, {256, 1024})},
                            {.stream = stream.handle()}));
  }
  EXPECT_OK(Finish());
  EXPECT_THAT(x, Each(2));
  EXPECT_EQ(std::ranges::count(large, 2), 1 << 18);
}

TEST_P(Ordered, GraphsKeepTheirOwnSlotsAndBuffers) {
  std::vector<float> other(kWidth, 1);
  const auto twice = CaptureScale(x, 2), negate = CaptureScale(other, -1);
  EXPECT_THAT(x, Each(1));
  MockStream second;
  for (int i = 0; i < 41; ++i) {
    stream.Replay(twice);
    second.Replay(negate);
  }
  second.Synchronize();
  EXPECT_OK(Finish());
  EXPECT_THAT(x, Each(0x1p41));
  EXPECT_THAT(other, Each(-1));
}

TEST_P(Ordered, GraphThatHasGoneLeavesItsRingToTheNext) {
  for (const float scale : {2, 3, 4, 5, 6, 7}) ASSERT_OK(Replay(CaptureScale(x, scale)));
  EXPECT_THAT(x, Each(5040));
  const std::vector kept = {CaptureScale(x, 1), CaptureScale(x, 1), CaptureScale(x, 1)};
  stream.Capture([&] {
    EXPECT_THAT(Scale(x, 1, stream),
                StatusIs(Code::kResourceExhausted, HasSubstr("--max_lease_rings")));
  });
}

TEST_P(Ordered, StreamThatIsPastItsCallsLeavesItsRing) {
  for (int i = 0; i < 10; ++i) {
    MockStream request;
    ASSERT_OK(Scale(x, 2, request));
    if (i != 5) continue;
    ASSERT_OK(client.MoeSum({.x = Tensor::Cuda(x.data(), DType::kF32, {1, 1, 2}),
                             .out = Tensor::Cuda(&id, DType::kI32, {1, 1})},
                            {.stream = request.handle()}));
    request.Synchronize();
    EXPECT_THAT(Scale(x, 2, stream), StatusIs(Code::kInvalidArgument, HasSubstr("out is i32")));
  }
  // The same ring goes to a graph and back.
  for (int i = 0; i < 2; ++i) {
    ASSERT_OK(Replay(CaptureScale(x, 3)));
    for (int call = 0; call < 2; ++call) ASSERT_OK(Scale(x, -1, stream));
    ASSERT_OK(Finish());
  }
  EXPECT_THAT(x, Each(9 * 1024));
}

TEST_P(Ordered, StreamWithCallsAheadKeepsItsRing) {
  MockStream first, second, late;
  for (MockStream* const one : {&first, &second}) {
    ASSERT_OK(Scale(x, 2, *one));
    one->Synchronize();
  }
  {
    const std::promise<void> held = Hold();
    ASSERT_OK(Scale(x, 3, stream));
    EXPECT_THAT(Scale(x, 7, late), StatusIs(Code::kResourceExhausted, testing::_));
  }
  ASSERT_OK(Finish());
  ASSERT_OK(Scale(x, 5, late));
  late.Synchronize();
  EXPECT_OK(client.Check());
  EXPECT_THAT(x, Each(60));
}

TEST_P(Ordered, GraphMayHaveMoreCallsThanARing) {
  const auto graph = stream.Capture([&] {
    for (int i = 0; i < 515; ++i) ASSERT_OK(Scale(x, i % 512 == 0 ? 3 : -1, stream));
  });
  EXPECT_OK(Replay(graph));
  EXPECT_THAT(x, Each(-9));
}

TEST_P(Ordered, ReplayReachesADaemonThatSleeps) {
  const auto graph = CaptureScale(x, 2);
  absl::SleepFor(absl::Milliseconds(300));
  EXPECT_OK(Replay(graph));
  EXPECT_THAT(x, Each(2));
}

TEST_P(Ordered, FirstFailureIsKeptUntilTheCheck) {
  const Experts experts = Must(LoadOnes(client));
  const auto graph = stream.Capture([&] { ASSERT_OK(RunExpert(experts)); });
  // Often enough for the daemon to replay a graph of its own.
  for (int i = 0; i < 20; ++i) {
    for (const int32_t next : {7, 9, 1}) {
      stream.Enqueue([this, next] { id = next; });
      stream.Replay(graph);
    }
    ASSERT_THAT(Finish(), StatusIs(Code::kInvalidArgument, HasSubstr("topk_ids[0,0] is 7")));
    ASSERT_THAT(x, Each(testing::FloatNear(2048, 0.01)));
    ASSERT_OK(Replay(graph));
  }
  EXPECT_EQ(modules.Count("launch graph") > 0, on_gpu());
}

TEST_P(Ordered, DaemonsGraphDoesNotOutliveItsWorkspace) {
  const Experts experts = Must(LoadOnes(client));
  const auto graph = stream.Capture([&] { ASSERT_OK(RunExpert(experts)); });
  for (int i = 0; i < 20; ++i) ASSERT_OK(Replay(graph));
  std::vector<float> large(1 << 20);
  ASSERT_OK(client.MoeSum({.x = Tensor::Host(large.data(), DType::kF32, {1024, 1, 1024}),
                           .out = Tensor::Host(large.data(), DType::kF32, {1024, 1024})}));
  EXPECT_EQ(modules.Count("destroy graph"), on_gpu());
  std::ranges::fill(x, 0);
  EXPECT_OK(Replay(graph));
  EXPECT_THAT(x, Each(testing::FloatNear(2048, 0.01)));
}

TEST_P(Ordered, AnotherThreadsCheckHidesNoFailure) {
  const Experts experts = Must(LoadOnes(client));
  id = 7;
  ASSERT_OK(RunExpert(experts));
  EXPECT_THAT(std::async([&] { return Finish(); }).get(),
              StatusIs(Code::kInvalidArgument, HasSubstr("is 7")));
  EXPECT_THAT(client.Check(), StatusIs(Code::kInvalidArgument, HasSubstr("is 7")));
  EXPECT_OK(client.Check());
}

TEST_P(Ordered, ReleaseWaitsForQueuedCallsButNotForGraphs) {
  Experts experts = Must(LoadOnes(client));
  const auto graph = stream.Capture([&] { ASSERT_OK(RunExpert(experts)); });
  stream.Enqueue([] { absl::SleepFor(absl::Milliseconds(50)); });
  ASSERT_OK(RunExpert(experts));
  ASSERT_OK(experts.Release());
  EXPECT_OK(Finish());
  EXPECT_THAT(Replay(graph), StatusIs(Code::kNotFound, HasSubstr("weights handle")));
}

TEST_P(Ordered, PlanCanBeEnqueued) {
  const Region region = Must(client.CreateRegion({.bytes = 64}));
  Store<float>(region, 0, {1, 2, 3});
  Recording recording;
  ASSERT_OK(client.MoeSum({.x = region.View(DType::kF32, {kTokens, 1, 1}),
                           .scale = 2,
                           .out = region.View(DType::kF32, {kTokens, 1}, 32)},
                          {.record = &recording}));
  const Plan plan = Must(client.CreatePlan(recording, 3));
  ASSERT_OK(plan.Enqueue(2, stream.handle()));
  EXPECT_OK(Finish());
  EXPECT_THAT(Contents<float>(region, 32, 3), testing::ElementsAre(2, 4, 0));
}

TEST_P(Ordered, DaemonsEndReleasesTheStreamAndMakesGraphsStale) {
  const auto stale = StatusIs(Code::kUnavailable, HasSubstr("capture it again"));
  for (const int signal : {SIGKILL, SIGTERM}) {
    std::ranges::fill(x, 1);
    const auto graph = CaptureScale(x, 2);
    {
      const std::promise<void> held = Hold();
      for (int i = 0; i < 3; ++i) ASSERT_OK(Scale(x, 2, stream));
      kill(daemon.pid(), signal);
      daemon = {};
    }
    EXPECT_THAT(Finish(), stale);
    Start();
    EXPECT_OK(client.Check());
    EXPECT_THAT(Replay(graph), stale);
    EXPECT_THAT(Replay(graph), stale);

    std::ranges::fill(x, 1);
    ASSERT_OK(Scale(x, 3, stream));
    EXPECT_OK(Replay(CaptureScale(x, 5)));
    EXPECT_THAT(x, Each(15));
  }
}

TEST_P(Ordered, RestartUnderOneThreadsCallIsNotHiddenByAnothers) {
  MockStream second;
  std::vector<float> other(kWidth, 1);
  Driver().before_next_launch = [&] {
    EXPECT_OK(daemon.Stop());
    Start();
    EXPECT_OK(std::async([&] { return Scale(other, 3, second); }).get());
  };
  ASSERT_OK(Scale(x, 2, stream));
  second.Synchronize();
  EXPECT_THAT(Finish(), StatusIs(Code::kUnavailable, HasSubstr("its outputs are NaN")));
  EXPECT_THAT(other, Each(3));
}

TEST_P(Ordered, LateAnswerHidesNoReplayOfAStaleGraph) {
  if (!on_gpu()) {
    // A device that can be held, and whose answers the host writes as it does the CPU's.
    ASSERT_OK(daemon.Stop());
    modules.Clear("as_cuda");
    Start("mock:0");
  }
  client = Must(Client::Connect({.address = address}));
  const auto graph = stream.Capture([&] { EXPECT_OK(Scale(x, 2, stream, absl::Seconds(1))); });
  const int launches = modules.Count("launch");
  modules.Set("hold_launch");
  EXPECT_THAT(Replay(graph), StatusIs(Code::kDeadlineExceeded, HasSubstr("deadline passed")));
  EXPECT_EQ(modules.Count("launch"), launches + 1);
  stream.Replay(graph);
  stream.Synchronize();
  modules.Clear("hold_launch");
  // This one is answered after it.
  ASSERT_OK(Must(Client::Connect({.address = address}))
                .MoeSum({.x = Tensor::Host(x.data(), DType::kF32, {1, 1, kWidth}),
                         .out = Tensor::Host(x.data(), DType::kF32, {1, kWidth})}));
  EXPECT_THAT(client.Check(), StatusIs(Code::kUnavailable, HasSubstr("capture it again")));
  EXPECT_OK(Replay(CaptureScale(x, 2)));
}

TEST_P(Ordered, TimeoutReleasesTheStream) {
  ASSERT_OK(Scale(x, 2, stream));
  ASSERT_OK(Finish());
  kill(daemon.pid(), SIGSTOP);
  siginfo_t stopped = {};
  EXPECT_EQ(waitid(P_PID, daemon.pid(), &stopped, WSTOPPED), 0);
  EXPECT_OK(Scale(x, 2, stream, absl::Milliseconds(50)));
  EXPECT_THAT(Finish(), StatusIs(Code::kDeadlineExceeded, HasSubstr("deadline passed")));
  EXPECT_THAT(x, Each(testing::IsNan()));
  kill(daemon.pid(), SIGCONT);
  std::ranges::fill(x, 1);
  ASSERT_OK(Scale(x, 3, stream));
  EXPECT_OK(Finish());
  EXPECT_THAT(x, Each(3));
}

TEST_P(Ordered, CloseFinishesQueuedCallsAndLeavesGraphsHarmless) {
  const auto graph = CaptureScale(x, 2);
  stream.Enqueue([] { absl::SleepFor(absl::Milliseconds(50)); });
  ASSERT_OK(Scale(x, 3, stream));
  client.Close();
  EXPECT_THAT(x, Each(3));
  const auto closed = StatusIs(Code::kFailedPrecondition, HasSubstr("closed"));
  EXPECT_THAT(Replay(graph), closed);
  EXPECT_THAT(Scale(x, 3, stream), closed);
}

TEST_P(Ordered, WhatCannotBeOrderedIsRefusedAtOnce) {
  MoeSumArgs args = {.x = Tensor::Cuda(x.data(), DType::kF32, {2, 1, 2}),
                     .out = Tensor::Cuda(x.data(), DType::kF32, {2, 2})};
  const auto refused = [](const char* cause) {
    return StatusIs(Code::kInvalidArgument, HasSubstr(cause));
  };
  const CallOptions ordered = {.stream = stream.handle()};
  EXPECT_THAT(client.MoeSum(args), refused("only a stream-ordered call"));
  EXPECT_THAT(client.MoeSum(args, {.report = true, .stream = stream.handle()}), refused("report"));
  const Client leaseless = Must(Client::Connect({.address = address, .lease = false}));
  EXPECT_THAT(leaseless.MoeSum(args, ordered),
              StatusIs(Code::kFailedPrecondition, HasSubstr("needs a lease")));
  args.out.strides = {4, 1};
  EXPECT_THAT(client.MoeSum(args, ordered), refused("out has gaps"));
  args.x.cuda = false;
  EXPECT_THAT(client.MoeSum(args, ordered), refused("x is in host memory"));
}

TEST_P(Ordered, SharingAGpuWithoutMpsGivesOneWarning) {
  const auto printed = [&] {
    testing::internal::CaptureStderr();
    EXPECT_OK(Replay(CaptureScale(x, 2)));
    if (on_gpu()) Must(client.CreateRegion({.bytes = 64, .device = "cuda:0"}));
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(printed(), "");
  Driver().mps = false;
  const std::string warning = printed();
  EXPECT_EQ(std::ranges::count(warning, '\n'), on_gpu());
  EXPECT_EQ(warning.find("nvidia-cuda-mps-control") != std::string::npos, on_gpu());
  EXPECT_EQ(printed(), "");
}

}  // namespace
}  // namespace expertd::test
