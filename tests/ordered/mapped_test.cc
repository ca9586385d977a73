// Mapped launches: their results, their failures, and when calls are served instead.

#include <csignal>
#include <future>

#include "tests/ordered/mapped_fixture.h"

namespace expertd::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::IsNan;
using testing::MatchesRegex;

TEST_F(Mapped, CallsHaveTheServedBitsAndTakeNoRing) {
  Start();
  for (const bool router : {false, true}) {
    if (router) modules.Set("router");
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      modules.Set("events");
      ASSERT_OK(EnqueueLayer(layer));
      ASSERT_OK(Finish());
      EXPECT_EQ(modules.Count("launch router"), router ? 2 : 0);  // The shared expert has a gate.
      EXPECT_EQ(out, Served(layer));
    }
  }
  ASSERT_OK(EnqueueExperts());
  ASSERT_OK(Finish());
  const std::vector<float> mapped = std::exchange(out, std::vector<float>(out.size()));
  EXPECT_EQ(Driver().launches, 0);

  client = Connect(LaunchMode::kServed);
  ASSERT_OK(EnqueueExperts());
  ASSERT_OK(Finish());
  EXPECT_EQ(out, mapped);
  EXPECT_GT(Driver().launches, 0);
  EXPECT_EQ(Metric("expertd_mapped_calls_total"), 2 * kLayers + 1);
}

TEST_F(Mapped, OutputMayTakeTheInputsPlace) {
  Start();
  std::vector<float> expected = Served();
  std::memcpy(out.data(), x.data(), 2 * x.size());
  ASSERT_OK(client.MoeLayer({.x = Tensor::Cuda(out.data(), DType::kBf16, {kRows, kHidden}),
                             .out = Tensor::Cuda(out.data(), DType::kF32, {kRows, kHidden})},
                            {.stream = stream.handle()}));
  ASSERT_OK(Finish());
  EXPECT_EQ(out, expected);
  EXPECT_EQ(Driver().launches, 0);
}

TEST_F(Mapped, ScratchComesFromTheCallersAllocator) {
  Start();
  struct alignas(256) Page {
    char bytes[256];
  };
  std::vector<Page> pages;
  int offset = 0;
  const auto call = [&] {
    const auto allocate = [&](uint64_t bytes) -> absl::StatusOr<void*> {
      if (offset < 0) return absl::ResourceExhaustedError("the pool is empty");
      pages.resize(bytes / 256 + 1);
      return pages[0].bytes + offset;
    };
    return client.MoeLayer({.x = Tensor::Cuda(x.data(), DType::kBf16, {kRows, kHidden}),
                            .out = Tensor::Cuda(out.data(), DType::kF32, {kRows, kHidden})},
                           {.stream = stream.handle(), .allocate = allocate});
  };
  ASSERT_OK(call());
  ASSERT_OK(Finish());
  EXPECT_EQ(out, Served());
  EXPECT_FALSE(pages.empty());
  offset = 8;
  EXPECT_THAT(call(), StatusIs(Code::kInvalidArgument, HasSubstr("256 bytes")));
  offset = -1;
  EXPECT_THAT(call(), StatusIs(Code::kResourceExhausted, "the pool is empty"));
}

TEST_F(Mapped, BadIdFailsItsOwnCallAlone) {
  Start();
  const auto graph = stream.Capture([&] { EXPECT_OK(EnqueueExperts()); });
  stream.Replay(graph);
  ASSERT_OK(Finish());
  const std::vector<float> expected = out;
  const auto is_bad_id = HasSubstr("topk_ids[2,0] is 300, but these weights have 8 experts");

  ids[4] = 300;
  stream.Replay(graph);
  EXPECT_THAT(Finish(), StatusIs(Code::kInvalidArgument, is_bad_id));
  EXPECT_THAT(out, Each(IsNan()));
  EXPECT_OK(client.Check());

  stream.Replay(graph);
  stream.Synchronize();
  const absl::Status next = EnqueueLayer();
  EXPECT_THAT(next, StatusIs(Code::kInvalidArgument, is_bad_id));
  EXPECT_TRUE(IsEarlierFailure(next));

  ids[4] = 3;
  stream.Replay(graph);
  EXPECT_OK(Finish());
  EXPECT_EQ(out, expected);
}

TEST_F(Mapped, BadArgumentsAreRefusedAtOnce) {
  Start();
  EXPECT_THAT(client.MoeLayer({.x = Tensor::Cuda(x.data(), DType::kBf16, {kRows, 32}),
                               .out = Tensor::Cuda(out.data(), DType::kF32, {kRows, 32})},
                              {.stream = stream.handle()}),
              StatusIs(Code::kInvalidArgument, HasSubstr("x has shape [3,32]")));
  EXPECT_OK(client.MoeLayer({.x = Tensor::Cuda(nullptr, DType::kBf16, {0, kHidden}),
                             .out = Tensor::Cuda(nullptr, DType::kF32, {0, kHidden})},
                            {.stream = stream.handle()}));
  EXPECT_OK(Finish());
  EXPECT_EQ(Driver().launches, 0);
}

TEST_F(Mapped, ReplaysFeedTheMetrics) {
  Start();
  const auto graph = stream.Capture([&] { EXPECT_OK(EnqueueExperts()); });
  for (int i = 0; i < 4; ++i) stream.Replay(graph);
  ASSERT_OK(Finish());
  const std::map<std::string, std::string> op = {{"op", "FusedMoe"}};
  const double calls = Metric("expertd_calls_total", op) - Metric("expertd_mapped_calls_total");
  ASSERT_TRUE(Eventually([&] { return Metric("expertd_mapped_calls_total", op) == 4; }));

  ids[0] = 8;
  stream.Replay(graph);
  EXPECT_FALSE(Finish().ok());
  client.Close();  // It reports what is left.
  EXPECT_EQ(Metric("expertd_mapped_calls_total", op), 5);
  EXPECT_EQ(Metric("expertd_calls_total", op), calls + 5);
  EXPECT_EQ(Metric("expertd_errors_total", {{"code", "INVALID_ARGUMENT"}, {"op", "FusedMoe"}}), 1);
  EXPECT_EQ(Metric("expertd_expert_tokens_total", {{"expert", "7"}, {"layer", "1"}}), 15);
  EXPECT_EQ(Metric("expertd_expert_tokens_total", {{"expert", "0"}, {"layer", "1"}}), 4);
  EXPECT_EQ(Metric("expertd_expert_sampled_ids_total", {{"layer", "1"}}), 24);
}

TEST_F(Mapped, GraphKeepsItsRegionsAndWeights) {
  Start();
  const std::vector<float> expected = Served();
  Region region = Must(client.CreateRegion({.bytes = 4096, .device = "cuda:0"}));
  Store(region, 256, x);
  const auto graph = stream.Capture([&] {
    EXPECT_OK(client.MoeLayer({.x = region.View(DType::kBf16, {kRows, kHidden}, 256),
                               .out = Tensor::Cuda(out.data(), DType::kF32, {kRows, kHidden})},
                              {.stream = stream.handle()}));
  });
  ASSERT_OK(region.Release());
  client.Close();
  ASSERT_OK(daemon.Stop());
  stream.Replay(graph);
  stream.Synchronize();
  EXPECT_EQ(out, expected);
}

TEST_F(Mapped, ReleaseDoesNotWaitForWhatAnEndedGraphHasKept) {
  Start();
  Region region = Must(client.CreateRegion({.bytes = 4096, .device = "cuda:0"}));
  auto graph = stream.Capture([&] {
    EXPECT_OK(client.MoeLayer({.x = region.View(DType::kBf16, {kRows, kHidden}),
                               .out = region.View(DType::kF32, {kRows, kHidden}, 1024)},
                              {.stream = stream.handle()}));
  });
  ASSERT_OK(region.Release());
  client = Connect();
  graph.reset();
  Driver().context_waits = 0;
  EXPECT_OK(Must(client.CreateRegion({.bytes = 4096})).Release());
  EXPECT_EQ(Driver().context_waits, 0);
}

TEST_F(Mapped, CloseEndsAnotherThreadsWaitForALayer) {
  Start();
  kill(daemon.pid(), SIGSTOP);
  auto first = std::async(std::launch::async, [&] { return client.MapLayer({}, 0); });
  EXPECT_THAT(client.MapLayer({.layer = 1}, 0, absl::Milliseconds(200)),
              StatusIs(Code::kDeadlineExceeded, testing::_));
  client.Close();
  EXPECT_FALSE(first.get().value_or(false));
  kill(daemon.pid(), SIGCONT);
}

TEST_F(Mapped, MappedModelStaysUntilItsClientsHaveClosed) {
  Start();
  ASSERT_TRUE(Must(client.MapLayer({"m"}, 0)));
  const Client admin = Connect();
  EXPECT_THAT(admin.UnloadModel("m"),
              StatusIs(Code::kFailedPrecondition,
                       testing::ContainsRegex("is mapped by lease [0-9]+ .process " +
                                              std::to_string(getpid()))));
  client.Close();
  EXPECT_OK(admin.UnloadModel("m"));
}

class NotMapped : public Mapped {
 protected:
  // Returns what the client has written to standard error.
  std::string ExpectServed(const std::string& reason, const std::string& module_dir = "") {
    ClientOptions options = {
        .address = address,
        .module_dir = module_dir.empty() ? modules.path().string() : module_dir};
    client = Must(Client::Connect(options));
    testing::internal::CaptureStderr();
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      EXPECT_FALSE(Must(client.MapLayer({.layer = layer}, 0)));
      EXPECT_OK(EnqueueLayer(layer));
      EXPECT_OK(Finish());
      EXPECT_EQ(out, Served(layer));
    }
    options.launch = LaunchMode::kMapped;
    client = Must(Client::Connect(options));
    const absl::Status refusal = EnqueueLayer();
    EXPECT_TRUE(IsMappingRefusal(refusal));
    EXPECT_THAT(std::string(refusal.message()), HasSubstr(reason));
    return testing::internal::GetCapturedStderr();
  }
};

TEST_F(NotMapped, DaemonThatHandsOutNoWeights) {
  StartDaemon({"--map_weights=off"});
  EXPECT_EQ(ExpectServed("--map_weights=off"), "");
}

TEST_F(NotMapped, LayersInHostMemory) {
  StartDaemon({"--placement=cpu=0-1"}, "cuda:0,cpu");
  EXPECT_EQ(ExpectServed("layer 0 is on cpu"), "");
}

TEST_F(NotMapped, ModuleOfAnotherBuildIsExplainedOnce) {
  StartDaemon();
  const TempDir other;
  std::filesystem::copy_file(modules.path() / "libexpertd_cpu.so",
                             other.path() / "libexpertd_cuda.so");
  const std::string told = ExpectServed("another build", other.path());
  EXPECT_THAT(told, MatchesRegex("expertd: warning: [^\n]*another build[^\n]*\n"));
}

TEST_F(NotMapped, MissingModuleIsExplainedOnce) {
  StartDaemon();
  const std::string told = ExpectServed("there is no cuda module at /nowhere", "/nowhere");
  EXPECT_THAT(told, MatchesRegex("expertd: warning: [^\n]*there is no cuda module[^\n]*\n"));
}

TEST_F(Mapped, MpsOnBothSidesAsksForServedCalls) {
  Driver().mps = true;
  Start();
  EXPECT_TRUE(Must(client.MapLayer({}, 0)));
  ASSERT_OK(daemon.Stop());
  modules.Clear("time_sliced");
  Start();
  EXPECT_FALSE(Must(client.MapLayer({}, 0)));
  EXPECT_TRUE(Must(Connect(LaunchMode::kMapped).MapLayer({}, 0)));
}

TEST_F(Mapped, VariableSetsTheDefault) {
  StartDaemon();
  setenv("EXPERTD_LAUNCH", "served", 1);
  EXPECT_FALSE(Must(Connect().MapLayer({}, 0)));
  EXPECT_TRUE(Must(Connect(LaunchMode::kAuto).MapLayer({}, 0)));
  setenv("EXPERTD_LAUNCH", "fast", 1);
  EXPECT_THAT(Client::Connect({.address = address}),
              StatusIs(Code::kInvalidArgument, HasSubstr("$EXPERTD_LAUNCH is \"fast\"")));
  unsetenv("EXPERTD_LAUNCH");
}

}  // namespace
}  // namespace expertd::test
