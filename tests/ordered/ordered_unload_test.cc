// Plans, graphs and remembered calls outlive their model, but never reach the next of its name.

#include <cstdlib>

#include "tests/ordered/ordered_fixture.h"
#include "tests/support/checkpoint.h"

namespace expertd::test {
namespace {

class Unload : public OrderedFixture {
 protected:
  static constexpr int64_t kHidden = 64;

  Unload() {
    setenv("EXPERTD_MPS_WARNING", "0", 1);  // It comes once, and another test waits for it.
    std::filesystem::create_directory(root);
    client.Close();
    EXPECT_OK(daemon.Stop());
    daemon = Must(Daemon::Launch(
        {.devices = GetParam(),
         .flags = {modules.flag(), "--model_root=" + root.string(), "--reserve_tokens=4"},
         .log_file = modules.path() / "log"}));
    client = Must(Client::Connect({.address = daemon.address()}));
    Load(/*seed=*/1);
  }
  ~Unload() override { unsetenv("EXPERTD_MPS_WARNING"); }

  ModelInfo Load(uint64_t seed) const {
    RandomCheckpoint checkpoint = Qwen3Moe();
    for (auto& [name, tensor] : checkpoint.tensors) tensor.seed += 1000 * seed;
    WriteCheckpoint(root / "m", checkpoint);
    return Must(client.LoadModel("m"));
  }

  absl::Status Enqueue(const std::string& model) {
    return client
        .MoeLayer({.layer = {model},
                   .x = Tensor::Cuda(in.data(), DType::kBf16, {1, kHidden}),
                   .out = Tensor::Cuda(out.data(), DType::kF32, {1, kHidden})},
                  {.stream = stream.handle()})
        .status();
  }

  std::shared_ptr<MockGraph> Capture(const std::string& model) {
    return stream.Capture([&] { EXPECT_OK(Enqueue(model)); });
  }

  void ExpectPoisoned(const absl::Status& status) {
    EXPECT_THAT(status,
                StatusIs(Code::kNotFound, testing::ContainsRegex("has no model|no longer loaded")));
    EXPECT_THAT(out, testing::Each(testing::IsNan()));
    out.assign(kHidden, 0);
  }

  const std::filesystem::path root = modules.path() / "root";
  const std::vector<uint16_t> in = std::vector<uint16_t>(kHidden, 0x3f80);
  std::vector<float> out = std::vector<float>(kHidden);
};

INSTANTIATE_TEST_SUITE_P(, Unload, testing::Values("cpu", "cuda:0"));

TEST_P(Unload, GraphsFailUntilTheirOwnWeightsAreBack) {
  // The daemon sees the last of these only once the name has passed to other weights.
  const auto named = Capture("m"), unnamed = Capture(""), unseen = Capture("m");
  // Often enough for the daemon to replay a graph of its own.
  for (int i = 0; i < 40; ++i) ASSERT_OK(Replay(named));
  if (on_gpu()) {
    ASSERT_GT(modules.Count("launch graph"), 0);
  }
  ASSERT_OK(Replay(unnamed));
  const std::vector<float> expected = out;

  ASSERT_OK(client.UnloadModel("m"));
  ExpectPoisoned(Replay(unnamed));
  const ModelInfo other = Load(/*seed=*/2);
  for (const auto& graph : {named, unnamed, unseen}) ExpectPoisoned(Replay(graph));
  ASSERT_OK(Enqueue("m"));
  ExpectPoisoned(Finish());
  ASSERT_OK(Replay(Capture(other.fingerprint)));
  EXPECT_NE(out, expected);

  ASSERT_OK(client.UnloadModel("m"));
  Load(/*seed=*/1);
  for (const auto& graph : {named, unnamed, unseen}) {
    out.assign(kHidden, 0);
    ASSERT_OK(Replay(graph));
    EXPECT_EQ(out, expected);
  }
}

TEST_P(Unload, PlansAndRememberedCallsFailByEachDoor) {
  const Region region = Must(client.CreateRegion({.bytes = 1024}));
  Store(region, 0, in);
  const MoeLayerArgs args = {.layer = {"m"},
                             .x = region.View(DType::kBf16, {1, kHidden}),
                             .out = region.View(DType::kF32, {1, kHidden}, 512)};
  Recording recording;
  ASSERT_OK(client.MoeLayer(args, {.record = &recording}));
  const Plan plan = Must(client.CreatePlan(recording, 1));
  const auto expect_each = [&](Code code) {
    for (const Door door : {Door::kRing, Door::kStream}) {
      EXPECT_EQ(plan.Launch(1, {}, door).code(), code);
      EXPECT_EQ(client.MoeLayer(args, {.door = door}).status().code(), code);
    }
  };
  expect_each(Code::kOk);
  const std::vector<float> expected = Contents<float>(region, 512, kHidden);

  ASSERT_OK(client.UnloadModel("m"));
  Load(/*seed=*/2);
  expect_each(Code::kNotFound);
  EXPECT_EQ(Contents<float>(region, 512, kHidden), expected);
  ASSERT_OK(client.UnloadModel("m"));
  expect_each(Code::kNotFound);
  Load(/*seed=*/1);
  expect_each(Code::kOk);
  EXPECT_EQ(Contents<float>(region, 512, kHidden), expected);
}

}  // namespace
}  // namespace expertd::test
