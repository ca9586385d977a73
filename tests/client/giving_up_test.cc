// Calls that time out or whose client is closed. Once one has returned, nothing of it is written.

#include <csignal>
#include <future>

#include "absl/time/clock.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using testing::_;
using testing::HasSubstr;
using namespace std::chrono_literals;

// Long enough for a loaded machine to launch the call first.
constexpr absl::Duration kTimeout = absl::Seconds(1);

class GivingUp : public testing::TestWithParam<Door> {
 protected:
  GivingUp() { values[0] = 5; }
  ~GivingUp() override { daemon.modules.Clear("hold_launch"); }

  // Copies values[0] to values[1].
  absl::Status Copy(CallOptions options) const {
    options.door = GetParam();
    const MoeSumArgs args = {.x = region.View(DType::kF32, {1, 1, 1}),
                             .out = region.View(DType::kF32, {1, 1}, sizeof(float))};
    return client.MoeSum(args, options).status();
  }

  // Returns once the device's thread is inside the launch of `call`, where it stays until Resume.
  void StartHeld(const std::function<absl::Status()>& call) {
    daemon.modules.Set("hold_launch");
    held = std::async(std::launch::async, call);
    ASSERT_TRUE(daemon.modules.Await("launch"));
  }

  bool ReturnsWithin(std::chrono::milliseconds time) const {
    return held.wait_for(time) == std::future_status::ready;
  }

  absl::Status Resume() {
    daemon.modules.Clear("hold_launch");
    return held.get();
  }

  // The device runs its calls in order, so none that came before is left afterwards.
  void ExpectOutputIsLeftAlone() {
    values[1] = -1;
    daemon.modules.Clear("hold_launch");
    daemon.modules.Clear("hold_wait");
    EXPECT_OK(daemon.GoodCall());
    EXPECT_TRUE(Eventually([&] { return daemon.CallsInFlight() == 0; }));
    EXPECT_NE(values[1], 5);
  }

  TestDaemon daemon{{.devices = "mock:0", .flags = {"--stop_seconds=0"}}};
  Client client = daemon.Connect();
  const Region region = Must(client.CreateRegion({.bytes = 2 * sizeof(float)}));
  float* const values = static_cast<float*>(region.data());
  std::future<absl::Status> held;
};

TEST_P(GivingUp, RunningCallOutlastsItsTimeout) {
  StartHeld([&] { return Copy({.timeout = kTimeout}); });
  EXPECT_FALSE(ReturnsWithin(1500ms));
  EXPECT_THAT(Resume(), StatusIs(Code::kDeadlineExceeded, _));
  ExpectOutputIsLeftAlone();
  EXPECT_OK(Copy({}));
  EXPECT_EQ(values[1], 5);
}

TEST_P(GivingUp, RunningPlanOutlastsItsTimeout) {
  Recording recording;
  ASSERT_OK(Copy({.record = &recording}));
  const Plan plan = Must(client.CreatePlan(recording, 1));
  const Door door = GetParam() == Door::kUnary ? Door::kAuto : GetParam();
  StartHeld([&] { return plan.Launch(1, kTimeout, door); });
  EXPECT_FALSE(ReturnsWithin(1500ms));
  EXPECT_THAT(Resume(), StatusIs(Code::kDeadlineExceeded, _));
  ExpectOutputIsLeftAlone();
}

TEST_P(GivingUp, RunningCallOutlastsItsClient) {
  StartHeld([&] { return Copy({}); });
  client.Close();
  EXPECT_FALSE(ReturnsWithin(500ms));
  EXPECT_THAT(Resume(), StatusIs(Code::kFailedPrecondition, HasSubstr("closed")));
  ExpectOutputIsLeftAlone();
}

TEST_P(GivingUp, RunningCallOutlastsTheGraceOfAStop) {
  StartHeld([&] { return Copy({}); });
  kill(daemon.process.pid(), SIGTERM);
  EXPECT_FALSE(ReturnsWithin(500ms));
  EXPECT_OK(Resume());
  EXPECT_EQ(values[1], 5);
}

TEST_P(GivingUp, WaitForTheDaemonEndsWithTheDaemon) {
  StartHeld([&] { return Copy({.timeout = kTimeout}); });
  EXPECT_FALSE(ReturnsWithin(1500ms));
  kill(daemon.process.pid(), SIGKILL);
  EXPECT_THAT(held.get(), StatusIs(Code::kDeadlineExceeded, _));
  EXPECT_FALSE(daemon.process.Stop().ok());
}

TEST_P(GivingUp, RunningCallWithInlineOutputsReturnsOnTime) {
  StartHeld([&] { return daemon.GoodCall({.timeout = kTimeout, .door = GetParam()}); });
  EXPECT_THAT(held.get(), StatusIs(Code::kDeadlineExceeded, _));
}

// The device's thread also polls the rings, so it has not even seen this call.
TEST_P(GivingUp, CallBehindABusyThreadIsWithdrawn) {
  StartHeld([&] { return daemon.GoodCall(); });
  EXPECT_THAT(Copy({.timeout = absl::Milliseconds(100)}), StatusIs(Code::kDeadlineExceeded, _));
  ExpectOutputIsLeftAlone();
  EXPECT_OK(held.get());
  EXPECT_OK(Copy({}));
}

TEST_P(GivingUp, QueuedCallIsWithdrawnWhenItsClientCloses) {
  daemon.modules.Set("hold_wait");
  std::future<absl::Status> flights[2];
  for (int launches = 0; auto& flight : flights) {
    flight = std::async(std::launch::async, [&] { return daemon.GoodCall(); });
    EXPECT_TRUE(daemon.modules.Await("launch", ++launches));
  }
  held = std::async(std::launch::async, [&] { return Copy({}); });
  EXPECT_TRUE(Eventually([&] { return daemon.CallsInFlight() == 3; }));
  client.Close();
  EXPECT_THAT(held.get(), StatusIs(Code::kFailedPrecondition, HasSubstr("closed")));
  ExpectOutputIsLeftAlone();
  EXPECT_EQ(daemon.modules.Count("launch"), 3);
}

INSTANTIATE_TEST_SUITE_P(, GivingUp, testing::Values(Door::kUnary, Door::kStream, Door::kRing),
                         [](const auto& info) { return std::string(DoorName(info.param)); });

TEST(GivingUpOnALoad, FreesTheExperts) {
  const TestDaemon daemon({.devices = "mock:0"});
  const Client client =
      Must(Client::Connect({.address = daemon.process.address(), .timeout = kTimeout}));
  daemon.modules.Set("hold_store");
  EXPECT_THAT(LoadOnes(client), StatusIs(Code::kDeadlineExceeded, _));
  ASSERT_TRUE(daemon.modules.Await("store"));
  absl::SleepFor(absl::Milliseconds(200));  // The daemon's deadline is a little later.
  daemon.modules.Clear("hold_store");
  EXPECT_TRUE(daemon.modules.Await("destroy_experts"));
}

}  // namespace
}  // namespace expertd::test
