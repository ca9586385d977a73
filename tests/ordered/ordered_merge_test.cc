// Stream-ordered calls on a model's layer, whose completion flags the device sets: in one batch, in
// the daemon's own graph, and as the device fails.

#include <sys/wait.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <future>
#include <random>

#include "absl/time/clock.h"
#include "tests/ordered/mock_driver.h"
#include "tests/service/harness.h"
#include "tests/support/checkpoint.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

// A client with a stream and a few tokens of its own.
class Frontend {
 public:
  static constexpr int64_t kHidden = MoeShape().hidden, kTopK = MoeShape().top_k, kRows = 3;

  // Its ring and its buffer are made here, by a first call.
  void Connect(const std::string& address, int seed) {
    client = Must(Client::Connect({.address = address, .timeout = absl::Minutes(1)}));
    Draw(seed);
    EXPECT_OK(EnqueueLayer());
    EXPECT_OK(Finish());
  }

  // New tokens, and what a blocking call gives for them alone.
  void Draw(int seed) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    for (uint16_t& value : x_) value = std::bit_cast<uint32_t>(normal(random)) >> 16;
    RunAlone();
  }

  void RunAlone() {
    EXPECT_OK(client.MoeLayer({.x = Tensor::Host(x_.data(), DType::kBf16, {kRows, kHidden}),
                               .out = Tensor::Host(alone_.data(), DType::kF32, {kRows, kHidden})},
                              {.merge = false}));
  }

  absl::Status EnqueueLayer() {
    std::ranges::fill(out_, NAN);
    return client.MoeLayer({.x = x(), .out = out()}, {.stream = stream.handle()}).status();
  }

  absl::Status EnqueueBadId() {
    static constexpr float kWeights[kRows * kTopK] = {};
    static constexpr int32_t kIds[kRows * kTopK] = {0, 1, 2, 300, 4, 5};
    return client
        .FusedMoe({.experts = LayerRef{},
                   .x = x(),
                   .topk_weights = Tensor::Cuda(kWeights, DType::kF32, {kRows, kTopK}),
                   .topk_ids = Tensor::Cuda(kIds, DType::kI32, {kRows, kTopK}),
                   .out = out()},
                  {.stream = stream.handle()})
        .status();
  }

  // An error too unless the result has the bits of the unmerged one.
  absl::Status Finish() {
    stream.Synchronize();
    if (absl::Status checked = client.Check(); !checked.ok()) return checked;
    return out_ == alone_ ? absl::OkStatus() : absl::DataLossError("wrong result");
  }

 private:
  Tensor x() const { return Tensor::Cuda(x_.data(), DType::kBf16, {kRows, kHidden}); }
  Tensor out() { return Tensor::Cuda(out_.data(), DType::kF32, {kRows, kHidden}); }

  std::array<uint16_t, kRows * kHidden> x_ = {};
  std::array<float, kRows * kHidden> out_ = {}, alone_ = {};

 public:
  MockStream stream;
  Client client;
};

class OrderedLayer : public testing::Test {
 protected:
  OrderedLayer() {
    Driver() = {};
    modules.MockCuda();
    Start();
  }

  void Start() {
    const TempDir model;
    WriteCheckpoint(model.path(), Qwen3Moe());
    daemon = Must(Daemon::Launch({.devices = "cuda:0",
                                  .model = model.path(),
                                  .flags = {modules.flag()},
                                  .log_file = modules.path() / "log"}));
    for (int seed = 0; Frontend & one : frontends) one.Connect(daemon.address(), ++seed);
    modules.Set("events");
  }

  // Holds the thread that polls the rings, so that it finds their calls together after Release.
  void Hold() {
    modules.Set("hold_launch");
    const int launches = modules.Count("launch");
    held = std::async(std::launch::async, [this] { frontends[0].RunAlone(); });
    EXPECT_TRUE(modules.Await("launch", launches + 1));
  }

  void Release() {
    for (const Frontend& one : frontends) {
      EXPECT_TRUE(Eventually([&] { return one.stream.waiting(); }));
    }
    modules.Clear("hold_launch");
    held.get();
  }

  void EnqueueBatch() {
    Hold();
    for (Frontend& one : frontends) EXPECT_OK(one.EnqueueLayer());
    Release();
  }

  const Modules modules;
  Daemon daemon;
  std::array<Frontend, 3> frontends;
  std::future<void> held;
};

TEST_F(OrderedLayer, OneSignalReleasesEveryStreamOfABatch) {
  EnqueueBatch();
  for (Frontend& one : frontends) EXPECT_OK(one.Finish());
  EXPECT_EQ(modules.Count("3 flags"), 1);
  EXPECT_EQ(modules.Count("launch experts"), 2);  // With the call that held the device.
}

TEST_F(OrderedLayer, StreamSpinsFromTheEarlySignalOnAndOnlyUnderMps) {
  Driver().mps = false;
  setenv("EXPERTD_MPS_WARNING", "0", 1);
  frontends[1].Connect(daemon.address(), 7);
  unsetenv("EXPERTD_MPS_WARNING");
  modules.Set("hold_early");
  Hold();
  for (Frontend& one : frontends) EXPECT_OK(one.EnqueueLayer());
  EXPECT_TRUE(Eventually([&] { return frontends[0].stream.waiting(); }));
  EXPECT_FALSE(frontends[0].stream.spinning());
  Release();
  EXPECT_TRUE(modules.Await("3 flags"));
  EXPECT_TRUE(Eventually([&] { return frontends[0].stream.spinning(); }));
  EXPECT_TRUE(frontends[1].stream.waiting());
  EXPECT_FALSE(frontends[1].stream.spinning());
  modules.Clear("hold_early");
  for (Frontend& one : frontends) EXPECT_OK(one.Finish());
}

TEST_F(OrderedLayer, DaemonThatIsNotUnderMpsLetsNoStreamSpin) {
  modules.Set("time_sliced");
  setenv("EXPERTD_MPS_WARNING", "0", 1);
  Start();
  unsetenv("EXPERTD_MPS_WARNING");
  modules.Set("hold_early");
  EXPECT_OK(frontends[0].EnqueueLayer());
  EXPECT_TRUE(modules.Await("early"));
  absl::SleepFor(absl::Milliseconds(100));  // For an early signal to take effect.
  EXPECT_TRUE(frontends[0].stream.waiting());
  EXPECT_FALSE(frontends[0].stream.spinning());
  modules.Clear("hold_early");
  EXPECT_OK(frontends[0].Finish());
}

TEST_F(OrderedLayer, LateAnswerHidesNoSpinThatRanOut) {
  Driver().impatient = true;
  modules.Set("hold_early");
  EXPECT_OK(frontends[0].EnqueueLayer());
  frontends[0].stream.Synchronize();
  modules.Clear("hold_early");
  frontends[1].RunAlone();  // Behind that call, which has now been answered.
  EXPECT_THAT(frontends[0].Finish(), StatusIs(Code::kDeadlineExceeded, HasSubstr("stalled")));
  Driver().impatient = false;
  EXPECT_OK(frontends[0].EnqueueLayer());
  EXPECT_OK(frontends[0].Finish());
}

TEST_F(OrderedLayer, BadIdInABatchFailsAlone) {
  Hold();
  EXPECT_OK(frontends[0].EnqueueLayer());
  EXPECT_OK(frontends[1].EnqueueBadId());
  EXPECT_OK(frontends[2].EnqueueLayer());
  Release();
  EXPECT_OK(frontends[0].Finish());
  EXPECT_THAT(frontends[1].Finish(),
              StatusIs(Code::kInvalidArgument, HasSubstr("topk_ids[1,1] is 300")));
  EXPECT_OK(frontends[2].Finish());
  EXPECT_EQ(modules.Count("3 flags"), 1);
}

TEST_F(OrderedLayer, DeathInABatchHarmsNoOther) {
  const auto used = [&](const std::string& resource) {
    for (MetricSample& sample : Must(frontends[1].client.GetMetrics())) {
      if (sample.name == "expertd_resource_used" && sample.labels["resource"] == resource)
        return sample.value;
    }
    return -1.0;
  };
  const double rings = used("rings");
  const pid_t doomed = Spawn({SiblingExecutable("mock_frontend"), daemon.address()});
  const auto stops = [&] {
    int status = 0;
    return waitpid(doomed, &status, WUNTRACED) == doomed && WIFSTOPPED(status);
  };
  ASSERT_TRUE(stops());
  const double with_doomed = used("rings");
  Hold();
  modules.Set("hold_early");
  kill(doomed, SIGCONT);
  EXPECT_TRUE(stops());
  for (Frontend& one : frontends) EXPECT_OK(one.EnqueueLayer());
  Release();
  EXPECT_TRUE(modules.Await("4 flags"));
  kill(doomed, SIGKILL);
  WaitFor(doomed);
  // Its lease has ended, but the device has yet to write to its ring.
  EXPECT_TRUE(Eventually([&] { return used("rings") < with_doomed; }));
  modules.Clear("hold_early");
  for (Frontend& one : frontends) EXPECT_OK(one.Finish());
  EXPECT_TRUE(Eventually([&] { return used("rings") == rings; }));
}

TEST_F(OrderedLayer, DeviceLostBeforeItSetsTheFlagsReleasesEveryStream) {
  modules.Set("hold_early");
  EnqueueBatch();
  EXPECT_TRUE(modules.Await("3 flags"));
  modules.Set("fail_wait");
  modules.Clear("hold_early");
  for (Frontend& one : frontends) {
    EXPECT_THAT(one.Finish(), StatusIs(Code::kUnavailable, HasSubstr("an illegal address")));
  }
}

TEST_F(OrderedLayer, DeviceLostAfterItSetsTheFlagsFailsEveryCheck) {
  modules.Set("hold_done");
  EnqueueBatch();
  for (Frontend& one : frontends) one.stream.Synchronize();
  modules.Set("fail_wait");
  modules.Clear("hold_done");
  for (Frontend& one : frontends) {
    EXPECT_THAT(one.Finish(), StatusIs(Code::kUnavailable, HasSubstr("an illegal address")));
  }
}

TEST_F(OrderedLayer, DaemonsGraphThatFailsIsFatalOnlyIfItHadBegun) {
  Frontend& one = frontends[0];
  const auto call = [&] {
    EXPECT_OK(one.EnqueueLayer());
    return one.Finish();
  };
  modules.Set("refuse_graph");
  for (int i = 0; i < 40; ++i) ASSERT_OK(call());
  EXPECT_GT(modules.Count("launch graph"), 0);
  modules.Clear("refuse_graph");
  modules.Set("fail_graph");
  absl::Status status;
  for (int i = 0; i < 40 && status.ok(); ++i) status = call();  // A sampled call has no graph.
  EXPECT_THAT(status, StatusIs(Code::kUnavailable, HasSubstr("the graph broke off")));
}

TEST_F(OrderedLayer, DaemonsGraphRoutesNewTokensWithItsJoinedRouter) {
  constexpr int kCalls = 40;
  Frontend& one = frontends[0];
  for (int seed = 0; seed < kCalls; ++seed) {
    modules.Clear("router");
    one.Draw(seed);
    modules.Set("router");
    ASSERT_OK(one.EnqueueLayer());
    ASSERT_OK(one.Finish());
  }
  EXPECT_GT(modules.Count("launch graph"), 0);
  EXPECT_EQ(modules.Count("launch router"), kCalls);
}

}  // namespace
}  // namespace expertd::test
