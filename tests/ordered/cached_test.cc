// Calls on cached layers, mapped and served: their results, and what happens when a frontend or the
// daemon stops. tests/cache has the cache's own decisions.

#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "tests/ordered/mapped_fixture.h"

namespace expertd::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsNan;

// The devices add a token's experts in different orders, which changes the last bits of an f32.
MATCHER_P(IsSumOfSameTerms, expected, "") {
  const float largest =
      std::abs(std::ranges::max(expected, {}, [](float v) { return std::abs(v); }));
  return largest > 0 &&
         ExplainMatchResult(testing::Pointwise(testing::FloatNear(largest * 0x1p-21F), expected),
                            arg, result_listener);
}

// Its GPU has slots for at most a third of the experts, and its mailboxes hold 64 tokens.
class Cached : public Mapped {
 protected:
  static constexpr int64_t kExperts = 32, kMostTokens = 150;

  Cached() {
    WriteCheckpoint(root / "m",
                    Qwen2Moe({.layers = kLayers, .intermediate = 256, .experts = kExperts}));
    x.resize(kMostTokens * kHidden);
    Draw();
    reference_modules.MockCuda();
    for (const Modules* each : {&modules, &reference_modules}) each->Set("gemv");
    setenv("EXPERTD_MOCK_FOLDER", reference_modules.path().c_str(), 1);
    reference = Must(Daemon::Launch({.devices = "cuda:0",
                                     .model = root / "m",
                                     .flags = {reference_modules.flag(), "--reserve_tokens=4"},
                                     .log_file = reference_modules.path() / "log"}));
    setenv("EXPERTD_MOCK_FOLDER", modules.path().c_str(), 1);
    reserve_tokens = 64;
    resident = Must(Client::Connect({.address = reference.address()}));
  }
  ~Cached() override { modules.Clear("hold_round"); }

  void StartCache(const std::string& stream_tokens = "auto", std::vector<std::string> flags = {}) {
    modules.Set("medium");  // Only for the plan: served calls need room for their regions.
    flags.push_back("--stream_tokens=" + stream_tokens);
    StartDaemon(std::move(flags), "cpu,cuda:0");
    modules.Clear("medium");
    const ModelInfo model = Must(Connect().ListModels())[0];
    for (const LayerInfo& layer : model.layers) ASSERT_EQ(layer.stream_device, "cuda:0");
  }

  void Start(const std::string& stream_tokens = "auto", LaunchMode launch = LaunchMode::kMapped) {
    StartCache(stream_tokens);
    client = Connect(launch);
  }

  void Kill() {
    kill(daemon.pid(), SIGKILL);
    daemon.Stop().IgnoreError();
  }

  // New tokens, which pick other experts.
  void Draw() {
    for (uint16_t& value : x) value = 0x3e00 + random() % 256 + random() % 2 * 0x8000;
  }

  MoeLayerArgs LayerArgs(int64_t layer, int64_t tokens, std::vector<float>& to, bool on_gpu) {
    to.assign(tokens * kHidden, 0);
    if (on_gpu) {
      return {.layer = {.layer = layer},
              .x = Tensor::Cuda(x.data(), DType::kBf16, {tokens, kHidden}),
              .out = Tensor::Cuda(to.data(), DType::kF32, {tokens, kHidden})};
    }
    return {.layer = {.layer = layer},
            .x = Tensor::Host(x.data(), DType::kBf16, {tokens, kHidden}),
            .out = Tensor::Host(to.data(), DType::kF32, {tokens, kHidden})};
  }

  absl::Status Enqueue(int64_t layer, int64_t tokens, CallOptions options = {}) {
    options.stream = stream.handle();
    return client.MoeLayer(LayerArgs(layer, tokens, out, /*on_gpu=*/true), options).status();
  }

  std::vector<float> Blocking(const Client& caller, int64_t layer, int64_t tokens) {
    std::vector<float> result;
    Must(caller.MoeLayer(LayerArgs(layer, tokens, result, /*on_gpu=*/false)));
    return result;
  }

  std::vector<float> Resident(int64_t layer, int64_t tokens) {
    return Blocking(resident, layer, tokens);
  }

  void ExpectGoodCall(int64_t layer, int64_t tokens) {
    ASSERT_OK(Enqueue(layer, tokens));
    ASSERT_OK(Finish());
    EXPECT_THAT(out, IsSumOfSameTerms(Resident(layer, tokens))) << tokens << " tokens";
  }

  // Calls that pick every expert of both layers, and so need every slot that is not pinned.
  void Churn(const Client& other) {
    for (const int64_t layer : {1, 0, 1})
      EXPECT_THAT(Blocking(other, layer, 64), IsSumOfSameTerms(Resident(layer, 64)));
  }

  // Leaves a call on layer 0 with its hits granted, but not yet read.
  void HoldACall(int64_t tokens) {
    ExpectGoodCall(0, kRows);
    modules.Set("events");
    modules.Set("hold_round");
    ASSERT_OK(Enqueue(0, tokens));
    ASSERT_TRUE(modules.Await("round"));
  }

  static int Mappings(pid_t process, const std::string& name) {
    std::ifstream maps("/proc/" + std::to_string(process) + "/maps");
    int count = 0;
    for (std::string line; std::getline(maps, line);) count += line.find(name) != line.npos;
    return count;
  }
  int Mailboxes() const { return Mappings(daemon.pid(), "expertd-mailbox"); }

  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed)
  const Modules reference_modules;
  Daemon reference;  // It has the same layers whole, on a GPU of its own.
  Client resident;
};

class CachedCalls : public Cached,
                    public testing::WithParamInterface<std::tuple<const char*, LaunchMode>> {
 protected:
  void SetUp() override { Start(std::get<0>(GetParam()), std::get<1>(GetParam())); }
};

INSTANTIATE_TEST_SUITE_P(, CachedCalls,
                         testing::Combine(testing::Values("auto", "1", "off"),
                                          testing::Values(LaunchMode::kMapped,
                                                          LaunchMode::kServed)),
                         [](const auto& each) {
                           const bool mapped = std::get<1>(each.param) == LaunchMode::kMapped;
                           return std::string(mapped ? "mapped_" : "served_") +
                                  std::get<0>(each.param);
                         });

TEST_P(CachedCalls, CallsAndGraphsHaveTheResidentResult) {
  // From a decode step to a prefill in three slabs.
  for (const int64_t tokens : {1, 3, 20, 64, 150, 1}) {
    for (int64_t layer = 0; layer < kLayers; ++layer) ExpectGoodCall(layer, tokens);
  }
  std::vector<float> outs[kLayers];
  const auto graph = stream.Capture([&] {
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      EXPECT_OK(client.MoeLayer(LayerArgs(layer, kRows, outs[layer], /*on_gpu=*/true),
                                {.stream = stream.handle()}));
    }
  });
  for (int step = 0; step < 8; ++step) {
    Draw();
    stream.Replay(graph);
    ASSERT_OK(Finish());
    for (int64_t layer = 0; layer < kLayers; ++layer)
      EXPECT_THAT(outs[layer], IsSumOfSameTerms(Resident(layer, kRows)));
  }
  EXPECT_EQ(Driver().launches == 0, std::get<1>(GetParam()) == LaunchMode::kMapped);
}

TEST_P(CachedCalls, CallersPicksHaveTheResidentResultOrError) {
  weights.assign(kMostTokens * 5, 0.375);
  ids.resize(weights.size());
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % (kExperts + 1)) - 1;
  std::vector<int32_t> map(kExperts);
  for (int32_t id = 0; id < kExperts; ++id) map[id] = id % 3 == 0 ? -1 : kExperts - id;

  struct Case {
    int64_t k = 2;
    bool mapped_ids = false;
    bool weight_on_input = false;
    const char* device = "";
  };
  const auto run = [&](const Case& each, bool cached) -> absl::StatusOr<std::vector<float>> {
    std::vector<float> result(x.size());
    const auto tensor = [&](void* data, DType dtype, const Dims& shape) {
      return cached ? Tensor::Cuda(data, dtype, shape) : Tensor::Host(data, dtype, shape);
    };
    const FusedMoeArgs args = {
        .experts = LayerRef{.layer = 1},
        .x = tensor(x.data(), DType::kBf16, {kMostTokens, kHidden}),
        .topk_weights = tensor(weights.data(), DType::kF32, {kMostTokens, each.k}),
        .topk_ids = tensor(ids.data(), DType::kI32, {kMostTokens, each.k}),
        .out = tensor(result.data(), DType::kF32, {kMostTokens, kHidden}),
        .expert_map = each.mapped_ids ? tensor(map.data(), DType::kI32, {kExperts}) : Tensor(),
        .apply_router_weight_on_input = each.weight_on_input};
    absl::Status status =
        cached ? client.FusedMoe(args, {.device = each.device, .stream = stream.handle()}).status()
               : resident.FusedMoe(args).status();
    status.Update(Finish());
    if (!status.ok()) return status;
    return result;
  };
  for (const Case& each : {Case{}, Case{.k = 5}, Case{.mapped_ids = true},
                           Case{.k = 1, .weight_on_input = true}, Case{.device = "cpu"}}) {
    EXPECT_THAT(Must(run(each, true)), IsSumOfSameTerms(Must(run(each, false))));
  }

  map[1] = kExperts;
  EXPECT_THAT(run({.mapped_ids = true}, true),
              StatusIs(Code::kInvalidArgument, HasSubstr("expert_map[1] is 32")));
  ids[140 * 2 + 1] = 300;  // In the last slab.
  EXPECT_THAT(run({}, true),
              StatusIs(Code::kInvalidArgument,
                       HasSubstr("topk_ids[140,1] is 300, but these weights have 32 experts")));
  ExpectGoodCall(1, kRows);
}

TEST_F(Cached, PlanRunsWithFewerTokensThanItWasMadeFor) {
  Start("20");
  const Region region = Must(client.CreateRegion({.bytes = 1 << 20}));
  Store(region, 0, x);
  constexpr uint64_t kOutputs[] = {256 << 10, 512 << 10};
  Recording recording;
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    ASSERT_OK(
        client.MoeLayer({.layer = {.layer = layer},
                         .x = region.View(DType::kBf16, {kTokens, kHidden}),
                         .out = region.View(DType::kF32, {kTokens, kHidden}, kOutputs[layer])},
                        {.record = &recording}));
  }
  const Plan plan = Must(client.CreatePlan(recording, kMostTokens));
  for (const int64_t tokens : {1, 1, 1, 1, 1, 150, 20, 1}) {
    ASSERT_OK(plan.Launch(tokens));
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      EXPECT_THAT(Contents<float>(region, kOutputs[layer], tokens * kHidden),
                  IsSumOfSameTerms(Resident(layer, tokens)));
    }
  }
}

TEST_F(Cached, StreamsAndClientsShareOneCache) {
  Start();
  const Client second = Connect(LaunchMode::kMapped);
  const std::vector<float> expected[] = {Resident(0, 20), Resident(1, 20)};
  const auto mapped = [&](const Client& caller) {
    MockStream own;
    std::vector<float> result;
    for (int step = 0; step < 10; ++step) {
      EXPECT_OK(caller.MoeLayer(LayerArgs(step % 2, 20, result, true), {.stream = own.handle()}));
      own.Synchronize();
      EXPECT_THAT(result, IsSumOfSameTerms(expected[step % 2]));
    }
  };
  const std::jthread callers[] = {std::jthread(mapped, std::cref(client)),
                                  std::jthread(mapped, std::cref(client)),
                                  std::jthread(mapped, std::cref(second))};
  Churn(Connect());
}

TEST_F(Cached, StoppedFrontendStallsNobodyAndKeepsItsExperts) {
  Start("1");
  HoldACall(kRows);
  Churn(Connect());
  modules.Clear("hold_round");
  ASSERT_OK(Finish());
  EXPECT_THAT(out, IsSumOfSameTerms(Resident(0, kRows)));
}

TEST_F(Cached, FrontendKilledInMidLayerLeavesNothingBehind) {
  Start("1");
  ExpectGoodCall(0, kRows);
  const Modules its_own;
  its_own.MockCuda();
  for (const char* name : {"sharing", "hold_round"}) its_own.Set(name);
  const pid_t doomed = Spawn({SiblingExecutable("mock_frontend"), address, its_own.path()});
  EXPECT_TRUE(its_own.Await("round"));
  EXPECT_EQ(Mailboxes(), 2);
  ExpectGoodCall(1, 64);
  kill(doomed, SIGKILL);
  WaitFor(doomed);
  EXPECT_TRUE(Eventually([&] { return Mailboxes() == 1; }));
  ExpectGoodCall(0, 64);
}

TEST_F(Cached, KilledDaemonFailsTheCallAndTheNextOneAdopts) {
  Start("1");
  ExpectGoodCall(1, kRows);
  std::vector<float> replayed;
  const auto graph = stream.Capture([&] {
    EXPECT_OK(client.MoeLayer(LayerArgs(0, kRows, replayed, /*on_gpu=*/true),
                              {.stream = stream.handle()}));
  });
  HoldACall(64);
  const int mappings = Mappings(getpid(), "memfd:mock");
  Kill();
  modules.Clear("hold_round");
  const auto is_gone = StatusIs(Code::kUnavailable, HasSubstr("expert cache has gone"));
  EXPECT_THAT(Finish(), is_gone);
  EXPECT_THAT(out, Each(IsNan()));
  // The slots are given back.
  EXPECT_TRUE(Eventually([&] { return Mappings(getpid(), "memfd:mock") == mappings - 1; }));

  StartCache("1");
  EXPECT_THAT(Log(), HasSubstr("adopted 2 of the 2 layers"));
  stream.Replay(graph);
  EXPECT_THAT(Finish(), is_gone);
  EXPECT_THAT(replayed, Each(IsNan()));
  ExpectGoodCall(0, kRows);
  ExpectGoodCall(1, 64);
  EXPECT_EQ(Driver().launches, 0);
}

TEST_F(Cached, NextDaemonWithOtherRoundsIsRefusedByName) {
  Start();
  ExpectGoodCall(0, kRows);
  const int mappings = Mappings(getpid(), "memfd:mock");
  Kill();
  ASSERT_TRUE(Eventually([&] { return Mappings(getpid(), "memfd:mock") == mappings - 1; }));
  StartCache("auto", {"--batch_invariant"});
  EXPECT_THAT(Enqueue(0, kRows), StatusIs(Code::kFailedPrecondition, HasSubstr("batch_invariant")));
}

TEST_F(Cached, StoppedDaemonTimesTheCallOutAndThenServesAgain) {
  Start();
  ExpectGoodCall(0, kRows);
  kill(daemon.pid(), SIGSTOP);
  siginfo_t stopped = {};
  ASSERT_EQ(waitid(P_PID, daemon.pid(), &stopped, WSTOPPED | WNOWAIT), 0);
  EXPECT_OK(Enqueue(0, kRows, {.timeout = absl::Milliseconds(20)}));
  EXPECT_THAT(Finish(), StatusIs(Code::kDeadlineExceeded, HasSubstr("did not answer in time")));
  EXPECT_THAT(out, Each(IsNan()));
  kill(daemon.pid(), SIGCONT);
  ExpectGoodCall(0, kRows);
  EXPECT_TRUE(Eventually([&] { return Mailboxes() == 1; }));
}

TEST_F(Cached, DaemonStopsCleanlyDuringACall) {
  Start("1");
  HoldACall(64);
  EXPECT_OK(daemon.Stop());
  modules.Clear("hold_round");
  EXPECT_THAT(Finish(), StatusIs(Code::kUnavailable, HasSubstr("expert cache has gone")));
  EXPECT_THAT(out, Each(IsNan()));
}

TEST_F(Cached, UnloadWaitsForFrontendsAndGivesEverythingBack) {
  Start();
  const Client admin = Connect();
  ExpectGoodCall(0, kRows);
  Churn(admin);
  EXPECT_THAT(admin.UnloadModel("m"), StatusIs(Code::kFailedPrecondition, HasSubstr("mapped")));
  client.Close();
  ASSERT_OK(admin.UnloadModel("m"));
  EXPECT_TRUE(Eventually([&] { return Mailboxes() == 0; }));
  EXPECT_TRUE(Eventually([&] { return Mappings(daemon.pid(), "memfd:mock") == 0; }));
  ASSERT_OK(admin.LoadModel("m"));
  client = Connect(LaunchMode::kMapped);
  ExpectGoodCall(1, 64);
}

TEST_F(Cached, ServedCallThatIsGivenUpOrFailsHarmsNoOther) {
  Start("1");
  const std::vector<float> expected = Resident(0, kMostTokens);
  for (const std::string fault : {"hold_wait", "fail_launch"}) {
    modules.Set(fault);
    std::vector<float> lost;
    const Client doomed = Connect();
    const Timeout timeout = fault == "hold_wait" ? absl::Milliseconds(50) : absl::Minutes(1);
    EXPECT_FALSE(
        doomed.MoeLayer(LayerArgs(0, kMostTokens, lost, false), {.timeout = timeout}).ok());
    modules.Clear(fault);
    EXPECT_THAT(Blocking(client, 0, kMostTokens), IsSumOfSameTerms(expected));
    EXPECT_TRUE(Eventually([&] { return Mailboxes() == 1; }));
  }
}

// A long call that waits for the cache pauses, which must not pass for progress.
TEST_F(Cached, WatchdogNoticesACacheThatHasStalledUnderALongCall) {
  constexpr int64_t kLong = 20'000;
  StartCache("1", {"--stuck_seconds=2"});
  x.resize(kLong * kHidden);
  modules.Set("hold_poll");
  EXPECT_THAT(
      Connect().MoeLayer(LayerArgs(0, kLong, out, false), {.timeout = absl::Seconds(30)}).status(),
      StatusIs(Code::kUnavailable, testing::_));
  EXPECT_THAT(daemon.Stop(), StatusIs(Code::kInternal, HasSubstr("status 1")));
  EXPECT_THAT(Log(), HasSubstr("cuda:0 has made no progress in 2 s"));
}

TEST_F(Cached, BatchInvariantCallsHaveTheSameBitsWhateverTheirSizeAndHits) {
  StartCache("auto", {"--batch_invariant"});
  client = Connect(LaunchMode::kMapped);
  const Client served = Connect();
  const std::vector<float> whole = Blocking(served, 0, kMostTokens);
  EXPECT_THAT(whole, IsSumOfSameTerms(Resident(0, kMostTokens)));
  for (const int64_t tokens : {1, 1, 3, 20, 150, 2}) {
    const std::vector<float> expected(whole.begin(), whole.begin() + tokens * kHidden);
    ASSERT_OK(Enqueue(0, tokens));
    ASSERT_OK(Finish());
    EXPECT_EQ(out, expected) << tokens << " tokens, mapped";
    Blocking(served, 1, tokens);  // It displaces some.
    EXPECT_EQ(Blocking(served, 0, tokens), expected) << tokens << " tokens, served";
  }
  EXPECT_EQ(Driver().launches, 0);
}

TEST_F(Cached, MailboxesCountAsRingsButNotThoseOfServedCalls) {
  StartCache("auto", {"--max_total_rings=1"});
  const auto without_rings = [&] {
    return Must(Client::Connect({.address = address,
                                 .door = Door::kUnary,
                                 .launch = LaunchMode::kMapped,
                                 .module_dir = modules.path()}));
  };
  client = without_rings();
  ExpectGoodCall(0, kRows);
  Client first = std::exchange(client, without_rings());
  EXPECT_THAT(Enqueue(0, kRows),
              StatusIs(Code::kResourceExhausted, HasSubstr("--max_total_rings")));
  Churn(client);
  first.Close();
  ASSERT_TRUE(Eventually([&] { return Mailboxes() == 1; }));
  client = without_rings();
  ExpectGoodCall(0, kRows);
}

TEST_F(Cached, LayersAreMappedEvenUnderMps) {
  Driver().mps = true;
  modules.Clear("time_sliced");
  Start("auto", LaunchMode::kAuto);
  ExpectGoodCall(0, kRows);
  EXPECT_EQ(Driver().launches, 0);
}

}  // namespace
}  // namespace expertd::test
