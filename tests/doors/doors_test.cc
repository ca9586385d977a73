// The three doors, as the C++ client takes them.

#include <csignal>
#include <future>
#include <thread>

#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using testing::Each;
using testing::HasSubstr;

// Sums one slot of `width` floats, so that `out` is a copy of `x`.
Client::Result Echo(const Client& client, const Tensor& x, Tensor out, const CallOptions& options) {
  out.shape = {1, x.shape[2]};
  return client.MoeSum({.x = x, .out = out}, options);
}

absl::StatusOr<Door> DoorTaken(const Client& client, int64_t width, Door door = Door::kAuto) {
  const std::vector<float> x(width, 3);
  std::vector<float> out(width);
  const Client::Result report =
      Echo(client, Tensor::Host(x.data(), DType::kF32, {1, 1, width}),
           Tensor::Host(out.data(), DType::kF32, {}), {.report = true, .door = door});
  if (!report.ok()) return report.status();
  EXPECT_TRUE(out == x);
  return report->door;
}

TEST(Doors, ClientTakesTheFastestThatTheCallFits) {
  const TestDaemon daemon({.devices = "cpu", .listen = {"127.0.0.1:0"}});
  EXPECT_EQ(Must(DoorTaken(daemon.client, 15'000)), Door::kRing);
  EXPECT_EQ(Must(DoorTaken(daemon.client, 16'384)), Door::kStream);
  EXPECT_THAT(DoorTaken(daemon.client, 16'384, Door::kRing),
              StatusIs(Code::kResourceExhausted, HasSubstr("a ring's have 65536")));

  const Client remote = Must(Client::Connect({daemon.process.addresses().at(1)}));
  EXPECT_EQ(Must(DoorTaken(remote, 8)), Door::kStream);
  EXPECT_THAT(DoorTaken(remote, 8, Door::kRing),
              StatusIs(Code::kFailedPrecondition, HasSubstr("Unix socket")));

  const Client leaseless =
      Must(Client::Connect({.address = daemon.process.address(), .lease = false}));
  EXPECT_EQ(Must(DoorTaken(leaseless, 8)), Door::kUnary);
  EXPECT_EQ(Must(DoorTaken(leaseless, 8, Door::kStream)), Door::kStream);
}

TEST(Doors, StreamStandsInWhenNoRingCanBeHad) {
  const TestDaemon daemon;
  std::filesystem::remove(daemon.process.address().substr(sizeof "unix") + ".fd");
  EXPECT_EQ(Must(DoorTaken(daemon.Connect(), 8)), Door::kStream);
}

TEST(Doors, RingWorksWithoutSpinning) {
  const TestDaemon daemon({.devices = "cpu", .flags = {"--spin_us=0"}});
  for (int i = 0; i < 5000; ++i) ASSERT_OK(daemon.GoodCall({.door = Door::kRing}));
}

class EachDoor : public testing::TestWithParam<Door> {
 protected:
  // Two calls that the GPU does not finish, so that the next one stays in the queue.
  void FillTheGpu() {
    daemon.modules.Set("hold_wait");
    for (int i = 1; i <= 2; ++i) {
      held.push_back(std::async([this] { return daemon.GoodCall(options); }));
      ASSERT_TRUE(daemon.modules.Await("launch", i));
    }
  }

  std::vector<std::future<absl::Status>> held;
  TestDaemon daemon{{.devices = "mock:0,cpu", .flags = {"--max_lease_rings=4"}}};
  const CallOptions options = {.door = GetParam()};
};

TEST_P(EachDoor, RepeatedRequestReadsItsRegionAnew) {
  Region region = Must(daemon.client.CreateRegion({.bytes = 8}));
  const Tensor x = region.View(DType::kF32, {1, 1, 1}), out = region.View(DType::kF32, {}, 4);
  for (const float value : {1.0F, 2.0F, 3.0F}) {
    Store<float>(region, 0, {value});
    ASSERT_OK(Echo(daemon.client, x, out, options));
    EXPECT_THAT(Contents<float>(region, 4, 1), Each(value));
  }
  ASSERT_OK(region.Release());
  EXPECT_TRUE(Eventually([&] { return daemon.MappedRegions() == 0; }));
  EXPECT_THAT(Echo(daemon.client, x, out, options), StatusIs(Code::kNotFound, HasSubstr("region")));
  EXPECT_OK(daemon.GoodCall(options));
}

TEST_P(EachDoor, RepeatedRequestFindsItsWeightsReleased) {
  const Region region = Must(daemon.client.CreateRegion({.bytes = 256}));
  Experts experts = Must(LoadOnes(daemon.client));
  const FusedMoeArgs args = {.experts = experts.handle(),
                             .x = region.View(DType::kBf16, {1, 16}),
                             .topk_weights = region.View(DType::kF32, {1, 1}, 64),
                             .topk_ids = region.View(DType::kI32, {1, 1}, 128),
                             .out = region.View(DType::kBf16, {1, 16}, 192)};
  for (const int32_t id : {0, 7, 1}) {
    Store<int32_t>(region, 128, {id});
    EXPECT_EQ(daemon.client.FusedMoe(args, options).ok(), id != 7);
  }
  ASSERT_OK(experts.Release());
  EXPECT_TRUE(daemon.modules.Await("destroy_experts"));
  EXPECT_THAT(daemon.client.FusedMoe(args, options),
              StatusIs(Code::kNotFound, HasSubstr("handle")));
}

TEST_P(EachDoor, ThreadsGetTheirOwnAnswers) {
  const Region region = Must(daemon.client.CreateRegion({.bytes = 4096}));
  const auto work = [&](int thread) {
    float* const x = static_cast<float*>(region.data()) + 16 * thread;
    CallOptions own = {.device = thread % 2 ? "cpu" : "mock:0"};
    if (GetParam() != Door::kRing) own.door = GetParam();  // There are fewer rings than threads.
    // More distinct requests than a session remembers.
    for (int i = 0; i < 600; ++i) {
      *x = thread + 1;
      const Client::Result result =
          daemon.client.MoeSum({.x = region.View(DType::kF32, {1, 1, 1}, 64 * thread),
                                .scale = static_cast<float>(i),
                                .out = region.View(DType::kF32, {1, 1}, 64 * thread + 4)},
                               own);
      ASSERT_OK(result);
      ASSERT_EQ(x[1], i * (thread + 1));
    }
  };
  std::jthread threads[6];
  for (int thread = 0; thread < 6; ++thread) threads[thread] = std::jthread(work, thread);
}

TEST_P(EachDoor, BusyGpuHoldsUpNoCallOnTheCpu) {
  FillTheGpu();
  EXPECT_OK(daemon.GoodCall({.device = "cpu", .door = GetParam()}));
  daemon.modules.Clear("hold_wait");
  for (auto& call : held) EXPECT_OK(call.get());
}

TEST_P(EachDoor, CallThatTimesOutInTheQueueIsNeverRun) {
  FillTheGpu();
  EXPECT_THAT(daemon.GoodCall({.timeout = absl::Milliseconds(200), .door = GetParam()}),
              StatusIs(Code::kDeadlineExceeded, HasSubstr("no answer")));
  absl::SleepFor(absl::Milliseconds(200));  // For the news to reach the daemon.
  daemon.modules.Clear("hold_wait");
  for (auto& call : held) EXPECT_OK(call.get());
  for (int i = 0; i < 3; ++i) EXPECT_OK(daemon.GoodCall(options));
  EXPECT_EQ(daemon.modules.Count("launch"), 5);
}

TEST_P(EachDoor, CallThatIsCancelledInTheQueueIsNeverRun) {
  FillTheGpu();
  // Without a lease, only the cancel tells the daemon.
  Client leaver = Must(
      Client::Connect({.address = daemon.process.address(), .lease = GetParam() == Door::kRing}));
  auto cancelled = std::async([&] { return DoorTaken(leaver, 8, GetParam()); });
  EXPECT_TRUE(Eventually([&] { return daemon.CallsInFlight() == 3; }));
  leaver.Close();
  EXPECT_FALSE(cancelled.get().ok());
  absl::SleepFor(absl::Milliseconds(500));  // For the news to reach the daemon.
  daemon.modules.Clear("hold_wait");
  EXPECT_TRUE(Eventually([&] { return daemon.CallsInFlight() == 0; }));
  EXPECT_EQ(daemon.modules.Count("launch"), 2);
}

TEST_P(EachDoor, CloseEndsCallsInFlight) {
  FillTheGpu();
  daemon.client.Close();
  const auto closed = StatusIs(Code::kFailedPrecondition, HasSubstr("closed"));
  for (auto& call : held) EXPECT_THAT(call.get(), closed);
  EXPECT_THAT(daemon.GoodCall(options), closed);
}

TEST_P(EachDoor, DaemonThatDiesFailsCallsInFlight) {
  FillTheGpu();
  kill(daemon.process.pid(), SIGKILL);
  const auto gone = StatusIs(Code::kUnavailable, HasSubstr("no answer"));
  for (auto& call : held) EXPECT_THAT(call.get(), gone);
  EXPECT_THAT(daemon.GoodCall(options), gone);
  EXPECT_FALSE(daemon.process.Stop().ok());
}

TEST_P(EachDoor, ResultsOutliveADaemonThatStops) {
  const Region region = Must(daemon.client.CreateRegion({.bytes = 8}));
  Store<float>(region, 0, {5});
  ASSERT_OK(Echo(daemon.client, region.View(DType::kF32, {1, 1, 1}),
                 region.View(DType::kF32, {}, 4), options));
  ASSERT_OK(daemon.process.Stop());
  EXPECT_EQ(static_cast<float*>(region.data())[1], 5);
  EXPECT_THAT(daemon.GoodCall(options), StatusIs(Code::kUnavailable, HasSubstr("no answer")));
}

INSTANTIATE_TEST_SUITE_P(, EachDoor, testing::Values(Door::kUnary, Door::kStream, Door::kRing),
                         [](const auto& info) { return std::string(DoorName(info.param)); });

}  // namespace
}  // namespace expertd::test
