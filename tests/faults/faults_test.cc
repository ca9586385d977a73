// Clients that leave at the worst moment, and devices that stall or fail. The mock GPU holds a
// call for as long as a test wants.

#include <atomic>
#include <csignal>
#include <future>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "expertd/v1/execute.pb.h"
#include "google/protobuf/text_format.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

// A call that is on the device until Resume.
class HeldCall {
 public:
  HeldCall(const TestDaemon& daemon, const std::function<absl::Status()>& call,
           const std::string& event = "launch")
      : modules_(daemon.modules), switch_(event == "launch" ? "hold_wait" : "hold_" + event) {
    const int before = modules_.Count(event);
    modules_.Set(switch_);
    result_ = std::async(std::launch::async, call);
    EXPECT_TRUE(modules_.Await(event, before + 1));
  }
  explicit HeldCall(const TestDaemon& daemon)
      : HeldCall(daemon, [&daemon] { return daemon.GoodCall(); }) {}
  ~HeldCall() { modules_.Clear(switch_); }

  absl::Status Resume() {
    modules_.Clear(switch_);
    return result_.get();
  }

 private:
  const Modules& modules_;
  const std::string switch_;
  std::future<absl::Status> result_;
};

TEST(Faults, RegionAndWeightsReleasedUnderACallGoWhenItEnds) {
  const TestDaemon daemon({.devices = "mock:0"});
  Region region = Must(daemon.client.CreateRegion({.bytes = 4096}));
  Experts experts = Must(LoadOnes(daemon.client));
  std::vector<float> out(16, 1);
  const FusedMoeArgs args = {.experts = experts.handle(),
                             .x = region.View(DType::kBf16, {1, 16}),
                             .topk_weights = region.View(DType::kF32, {1, 1}),
                             .topk_ids = region.View(DType::kI32, {1, 1}),
                             .out = Tensor::Host(out.data(), DType::kF32, {1, 16})};
  HeldCall call(daemon, [&] { return daemon.client.FusedMoe(args).status(); });
  EXPECT_OK(region.Release());
  EXPECT_OK(experts.Release());
  EXPECT_EQ(daemon.client.FusedMoe(args).status().code(), Code::kNotFound);
  EXPECT_EQ(daemon.MappedRegions(), 1);
  EXPECT_EQ(daemon.modules.Count("destroy_experts"), 0);

  EXPECT_OK(call.Resume());
  EXPECT_THAT(out, testing::Each(0));
  EXPECT_TRUE(daemon.modules.Await("destroy_experts"));
  EXPECT_TRUE(Eventually([&] { return daemon.MappedRegions() == 0; }));
}

TEST(Faults, RegionReleasedRightAfterTheReplyGoesAtOnce) {
  const TestDaemon daemon(
      {.devices = "cpu", .flags = {"--max_lease_regions=1", "--max_lease_calls=1"}});
  for (int i = 0; i < 100; ++i) {
    Region region = Must(daemon.client.CreateRegion({.bytes = 4096, .map = false}));
    ASSERT_OK(daemon.client.MoeSum(
        {.x = region.View(DType::kF32, {1, 2, 4}), .out = region.View(DType::kF32, {1, 4}, 64)}));
    ASSERT_OK(region.Release());
    ASSERT_EQ(daemon.MappedRegions(), 0);
  }
}

TEST(Faults, ClientKilledMidCallLosesAllItOwned) {
  const TestDaemon daemon({.devices = "mock:0"});
  daemon.modules.Set("hold_wait");
  const pid_t doomed = Spawn({SiblingExecutable("doomed_client"), daemon.process.address()});
  EXPECT_TRUE(daemon.modules.Await("launch"));
  EXPECT_EQ(daemon.MappedRegions(), 2);
  kill(doomed, SIGKILL);
  WaitFor(doomed);
  EXPECT_TRUE(Eventually([&] { return daemon.MappedRegions() == 1; }));
  daemon.modules.Clear("hold_wait");
  EXPECT_TRUE(Eventually([&] { return daemon.MappedRegions() == 0; }));
  EXPECT_TRUE(daemon.modules.Await("destroy_experts"));
  EXPECT_OK(daemon.GoodCall());
}

// Two threads give up on calls, each after a little longer than the last.
void ExpectNoLeakWhenGivingUp(const TestDaemon& daemon, Region& region,
                              const std::function<absl::Status(absl::Duration)>& call) {
  const auto hurry = [&] {
    for (int micros = 1; micros < 2000; micros += 5) {
      const absl::Status status = call(absl::Microseconds(micros));
      EXPECT_THAT(status.code(), testing::AnyOf(Code::kOk, Code::kDeadlineExceeded,
                                                Code::kCancelled, Code::kResourceExhausted))
          << status;
    }
  };
  auto beside = std::async(std::launch::async, hurry);
  hurry();
  beside.get();
  EXPECT_TRUE(Eventually([&] { return daemon.CallsInFlight() == 0; }));
  EXPECT_OK(region.Release());
  EXPECT_TRUE(Eventually([&] { return daemon.MappedRegions() == 0; }));
  EXPECT_OK(daemon.GoodCall());
}

TEST(Faults, DeadlinesNearCompletionLeakNothing) {
  const TestDaemon daemon({.devices = "cpu", .flags = {"--max_lease_calls=64"}});
  const int rings = daemon.Used("rings");
  for (const Door door : {Door::kUnary, Door::kStream, Door::kRing}) {
    SCOPED_TRACE(DoorName(door));
    Client client = daemon.Connect();
    Region region = Must(client.CreateRegion({.bytes = 1 << 16}));
    const MoeSumArgs args = {.x = region.View(DType::kF32, {8, 4, 256}),
                             .out = region.View(DType::kF32, {8, 256}, 1 << 15)};
    ExpectNoLeakWhenGivingUp(daemon, region, [&](absl::Duration timeout) {
      return client.MoeSum(args, {.timeout = timeout, .door = door}).status();
    });
    client.Close();
    EXPECT_TRUE(
        Eventually([&] { return daemon.Used("streams") == 0 && daemon.Used("rings") == rings; }));
  }
}

// A ring's cancel is its `withdrawn`, which the client sets at a deadline.
TEST(Faults, CancelsNearCompletionLeakNothing) {
  const TestDaemon daemon({.devices = "cpu", .flags = {"--max_lease_calls=64"}});
  for (const std::string method : {"MoeSum", "Execute"}) {
    SCOPED_TRACE(method);
    Region region = Must(daemon.client.CreateRegion({.bytes = 1 << 16}));
    v1::ExecuteRequest execute;
    v1::MoeSumRequest& sum = *execute.mutable_op()->mutable_moe_sum();
    ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(
        absl::StrCat("x {dtype: 1 shape: [8,4,256] region {region: ", region.id(), "}}"), &sum));
    const std::string path = "/expertd.v1.Expertd/" + method;
    const std::string request =
        method == "MoeSum" ? sum.SerializeAsString() : execute.SerializeAsString();
    ASSERT_GT(Must(daemon.RawRpc(path, request)).size(), 8 * 256 * sizeof(float));
    ExpectNoLeakWhenGivingUp(daemon, region, [&](absl::Duration patience) {
      return daemon.RawRpc(path, request, {.cancel_after = patience}).status();
    });
    EXPECT_TRUE(
        Eventually([&] { return daemon.Used("streams") + daemon.Used("inline_bytes") == 0; }));
  }
}

TEST(Faults, CallsInFlightAreLimitedForEachLease) {
  const TestDaemon daemon({.devices = "mock:0", .flags = {"--max_lease_calls=1"}});
  Region region = Must(daemon.client.CreateRegion({.bytes = 1}));
  HeldCall call(daemon);
  EXPECT_THAT(daemon.GoodCall(), StatusIs(Code::kResourceExhausted, HasSubstr("calls in flight")));
  EXPECT_OK(daemon.Connect().ListDevices());
  EXPECT_OK(region.Release());
  EXPECT_OK(call.Resume());
  EXPECT_OK(daemon.GoodCall());
}

TEST(Faults, LimitsInTotalNameTheirFlagsAndComeBack) {
  const TestDaemon daemon(
      {.devices = "mock:0",
       .flags = {"--max_total_mib=2", "--max_total_regions=2", "--max_total_calls=1",
                 "--max_total_leases=2", "--max_total_rings=1", "--max_total_plans=1",
                 "--max_request_mib=1"}});
  const auto refused = [](const char* flag) {
    return StatusIs(Code::kResourceExhausted, HasSubstr(flag));
  };
  Client other = daemon.Connect();
  EXPECT_THAT(Client::Connect({daemon.process.address()}), refused("--max_total_leases"));

  const Region first = Must(other.CreateRegion({.bytes = 1 << 20, .map = false}));
  EXPECT_THAT(daemon.client.CreateRegion({.bytes = (1 << 20) + 1}), refused("--max_total_mib"));
  const Region second = Must(daemon.client.CreateRegion({.bytes = 1 << 19}));
  EXPECT_THAT(daemon.client.CreateRegion({.bytes = 1}), refused("--max_total_regions"));
  const std::vector<float> large(1 << 18);
  EXPECT_THAT(first.Write(0, large.data(), 1 << 20), refused("--max_request_mib"));
  const MoeSumArgs sum = {.x = first.View(DType::kF32, {1, 1, 1}),
                          .out = first.View(DType::kF32, {1, 1}, 4)};
  EXPECT_THAT(other.MoeSum({.x = Tensor::Host(large.data(), DType::kF32, {1 << 18, 1, 1})},
                           {.door = Door::kStream}),
              refused("--max_request_mib"));
  EXPECT_THAT(other.MoeSum(sum, {.door = Door::kRing}), refused("--max_total_rings"));
  Recording recording;
  EXPECT_OK(other.MoeSum(sum, {.record = &recording}));
  const Plan plan = Must(other.CreatePlan(recording, 1));
  EXPECT_THAT(other.CreatePlan(recording, 1), refused("--max_total_plans"));
  {
    HeldCall call(daemon);
    EXPECT_THAT(other.MoeSum(sum, {.door = Door::kUnary}), refused("--max_total_calls"));
    EXPECT_OK(other.GetMetrics());
    EXPECT_OK(call.Resume());
  }
  other.Close();
  EXPECT_TRUE(Eventually([&] { return daemon.client.CreateRegion({.bytes = 1 << 20}).ok(); }));
  EXPECT_OK(Client::Connect({daemon.process.address()}));
}

TEST(Faults, CallThatIsQueuedWhenItsLeaseEndsSaysSo) {
  const TestDaemon daemon({.devices = "mock:0"});
  const auto sum = [&] { return daemon.Rpc("MoeSum", "x {dtype: 1 shape: [1,1,1] data: 'abcd'}"); };
  const int launches = daemon.modules.Count("launch");
  daemon.modules.Set("hold_launch");
  auto running = std::async(sum);
  EXPECT_TRUE(daemon.modules.Await("launch", launches + 1));
  auto queued = std::async(sum);
  EXPECT_TRUE(Eventually([&] { return daemon.CallsInFlight() == 2; }));
  EXPECT_OK(daemon.Rpc("CloseLease", ""));
  daemon.modules.Clear("hold_launch");
  EXPECT_OK(running.get());
  EXPECT_THAT(queued.get(), StatusIs(Code::kNotFound, HasSubstr("lease")));
}

TEST(Faults, StuckDeviceFailsItsCallsAndTheDaemon) {
  for (const char* hold : {"hold_launch", "hold_wait"}) {
    TestDaemon daemon({.devices = "mock:0", .flags = {"--stuck_seconds=2"}});
    daemon.modules.Set(hold);
    auto unary = std::async([&] { return daemon.GoodCall({.door = Door::kUnary}); });
    EXPECT_EQ(daemon.GoodCall().code(), Code::kUnavailable);
    EXPECT_EQ(unary.get().code(), Code::kUnavailable);
    EXPECT_THAT(daemon.process.Stop(), StatusIs(Code::kInternal, HasSubstr("status 1")));
    EXPECT_THAT(daemon.Log(), HasSubstr("mock:0 has made no progress in 2 s"));
  }
}

TEST(Faults, BadIndexFailsOnlyItsOwnCall) {
  const TestDaemon daemon({.devices = "mock:0"});
  const auto repeat = [&](int32_t id) {
    const float x = 3;
    float out = 0;
    for (int i = 0; i < 100; ++i) {
      const absl::Status status = daemon.client
                                      .MoeSum({.x = Tensor::Host(&x, DType::kF32, {1, 1, 1}),
                                               .topk_ids = Tensor::Host(&id, DType::kI32, {1, 1}),
                                               .out = Tensor::Host(&out, DType::kF32, {1, 1})})
                                      .status();
      if (id >= 0) {
        EXPECT_TRUE(status.ok() && out == x) << status;
      } else {
        EXPECT_THAT(status, StatusIs(Code::kInvalidArgument, HasSubstr(absl::StrCat("is ", id))));
      }
    }
  };
  std::vector<std::future<void>> callers;
  for (const int32_t id : {0, -5, 1, -6})
    callers.push_back(std::async(std::launch::async, repeat, id));
}

TEST(Faults, EveryDoorRefusesABadTensorInTheSameWords) {
  const TestDaemon daemon;
  const Region region = Must(daemon.client.CreateRegion({.bytes = 4096}));
  const Tensor x = region.View(DType::kF32, {1, 2, 4}), out = region.View(DType::kF32, {1, 4}, 64);
  Tensor unknown = x;
  unknown.dtype = static_cast<DType>(15);  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)
  const std::pair<MoeSumArgs, const char*> cases[] = {
      {{.x = unknown, .out = out}, "x has the unknown dtype 15"},
      {{.out = out}, "x is missing"},
      {{.x = x, .out = region.View(DType::kF32, {1, 4}, 28)}, "overlaps x"}};
  for (const auto& [args, cause] : cases) {
    const auto refused = StatusIs(Code::kInvalidArgument, HasSubstr(cause));
    for (const Door door : {Door::kUnary, Door::kStream, Door::kRing}) {
      EXPECT_THAT(daemon.client.MoeSum(args, {.door = door}), refused);
      EXPECT_OK(daemon.client.MoeSum({.x = x, .out = out}, {.door = door}));
    }
    Recording recording;
    EXPECT_OK(daemon.client.MoeSum(args, {.record = &recording}));
    EXPECT_THAT(daemon.client.CreatePlan(recording, 1), refused);
  }
}

TEST(Faults, LongLoadHoldsUpNobody) {
  const TestDaemon daemon({.devices = "mock:0,cpu"});
  HeldCall load(daemon, [&] { return LoadOnes(daemon.client).status(); }, "store");
  EXPECT_OK(daemon.GoodCall());
  EXPECT_OK(daemon.client.CreateRegion({.bytes = 1}));
  EXPECT_OK(LoadOnes(daemon.client, "cpu"));
  EXPECT_OK(load.Resume());
}

TEST(Faults, LoadThatOutlivesItsLeaseIsFreed) {
  const TestDaemon daemon({.devices = "mock:0"});
  Client leaver = daemon.Connect();
  HeldCall load(daemon, [&] { return LoadOnes(leaver).status(); }, "store");
  leaver.Close();
  EXPECT_FALSE(load.Resume().ok());
  EXPECT_TRUE(daemon.modules.Await("destroy_experts"));
}

TEST(Faults, FailedLaunchFailsOnlyItsOwnCall) {
  const TestDaemon daemon({.devices = "mock:0"});
  daemon.modules.Set("fail_launch");
  EXPECT_THAT(daemon.GoodCall(), StatusIs(Code::kInternal, HasSubstr("the launch failed")));
  daemon.modules.Clear("fail_launch");
  EXPECT_OK(daemon.GoodCall());
}

TEST(Faults, StickyDeviceErrorFailsQueuedCallsAndTheDaemon) {
  TestDaemon daemon({.devices = "mock:0"});
  HeldCall first(daemon);
  EXPECT_TRUE(Eventually([&] { return daemon.Used("calls") == 1; }));
  // By a ring, the call in flight might be the one that opens it.
  auto queued =
      std::async(std::launch::async, [&] { return daemon.GoodCall({.door = Door::kUnary}); });
  EXPECT_TRUE(Eventually([&] { return daemon.Used("calls") == 2; }));
  daemon.modules.Set("fail_wait");
  const auto lost =
      StatusIs(Code::kUnavailable, HasSubstr("mock:0 has failed: an illegal address"));
  EXPECT_THAT(first.Resume(), lost);
  EXPECT_THAT(queued.get(), lost);
  EXPECT_TRUE(Eventually([&] { return !daemon.client.CheckHealth().ok(); }));
  EXPECT_THAT(daemon.process.Stop(), StatusIs(Code::kInternal, HasSubstr("status 1")));
  EXPECT_THAT(daemon.Log(), HasSubstr("an illegal address"));
}

TEST(Faults, StopDoesNotEndACallThatIsStillWriting) {
  TestDaemon daemon({.devices = "mock:0", .flags = {"--stop_seconds=0"}});
  const Region region = Must(daemon.client.CreateRegion({.bytes = 64}));
  std::atomic<bool> returned = false;
  HeldCall call(daemon, [&] {
    const MoeSumArgs args = {.x = region.View(DType::kF32, {1, 1, 1}),
                             .out = region.View(DType::kF32, {1, 1}, 4)};
    const absl::Status status = daemon.client.MoeSum(args, {.door = Door::kUnary}).status();
    returned = true;
    return status;
  });
  kill(daemon.process.pid(), SIGTERM);
  EXPECT_TRUE(Eventually([&] { return !daemon.client.CheckHealth().ok(); }));
  absl::SleepFor(absl::Milliseconds(500));
  EXPECT_FALSE(returned);
  EXPECT_OK(call.Resume());
}

TEST(Faults, KernelThatNeverEndsDoesNotPreventAStop) {
  TestDaemon daemon({.devices = "mock:0", .flags = {"--stop_seconds=0"}});
  HeldCall call(daemon);
  EXPECT_THAT(daemon.process.Stop(absl::Minutes(1)),
              StatusIs(Code::kInternal, HasSubstr("status 1")));
  EXPECT_FALSE(call.Resume().ok());
}

}  // namespace
}  // namespace expertd::test
