// Mapped weights outlive their daemon, and the next one adopts them.

#include <csignal>

#include "tests/ordered/mapped_fixture.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

class Adoption : public Mapped {
 protected:
  void MapAndKill() {
    Start();
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      expected.push_back(Served(layer));
      ASSERT_TRUE(Must(client.MapLayer({.layer = layer}, 0)));
    }
    Kill();
  }

  void Kill() {
    kill(daemon.pid(), SIGKILL);
    daemon.Stop().IgnoreError();
    modules.Set("events");
  }

  // Of this process's descriptors for the mock GPU's memory.
  static std::vector<int> HeldMemory() {
    std::vector<int> held;
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      if (read_symlink(entry, ignored).string().starts_with("/memfd:mock"))
        held.push_back(std::stoi(entry.path().filename()));
    }
    return held;
  }

  void ExpectServedAsBefore() const {
    for (int64_t layer = 0; layer < kLayers; ++layer) EXPECT_EQ(Served(layer), expected[layer]);
  }

  static constexpr int kStoresOfALayer = 8 + 1;
  std::vector<std::vector<float>> expected;
};

TEST_F(Adoption, CallsGoOnWithoutADaemonAndTheNextStoresNothing) {
  MapAndKill();
  for (int restart = 0; restart < 2; ++restart) {
    ASSERT_OK(EnqueueLayer(1));
    ASSERT_OK(Finish());
    EXPECT_EQ(std::exchange(out, std::vector<float>(out.size())), expected[1]);

    StartDaemon();
    EXPECT_THAT(Log(), HasSubstr("adopted 2 of the 2 layers"));
    EXPECT_EQ(modules.Count("store"), 0);
    ExpectServedAsBefore();
    // The client introduces itself, with the call that it made meanwhile.
    ASSERT_TRUE(Eventually([&] { return Metric("expertd_mapped_calls_total") == 1; }));
    EXPECT_THAT(Connect().UnloadModel("m"),
                StatusIs(Code::kFailedPrecondition, HasSubstr("mapped")));
    // Only a new client holds them for the next daemon, so it must have been handed the same
    // memory.
    Client heir = Connect();
    for (int64_t layer = 0; layer < kLayers; ++layer)
      ASSERT_TRUE(Must(heir.MapLayer({.layer = layer}, 0)));
    client = std::move(heir);
    Kill();
  }
}

TEST_F(Adoption, HeldLayersNeedNoFreeMemory) {
  MapAndKill();
  // The mock counts what it maps as taken, so this leaves room for the workspace alone.
  modules.Set("small");
  StartDaemon();
  ExpectServedAsBefore();
  Kill();
  client.Close();
  modules.Set("crowded");
  EXPECT_THROW(StartDaemon(), std::runtime_error);
}

TEST_F(Adoption, OneChangedByteAnywhereKeepsItsLayerOut) {
  MapAndKill();
  constexpr int64_t kRouted = 8 * 3 * 2 * kHidden * 32, kShared = 3 * 2 * kHidden * 96;
  const int memory = HeldMemory().at(0);
  // The end of the last routed expert, of the shared one, and of the router.
  for (const int64_t at :
       {kRouted - 1, kRouted + kShared - 1, kRouted + kShared + 2 * 8 * kHidden - 1}) {
    const auto flip = [&] {
      char byte = 0;
      ASSERT_EQ(pread(memory, &byte, 1, at), 1);
      byte ^= 1;
      ASSERT_EQ(pwrite(memory, &byte, 1, at), 1);
    };
    flip();
    StartDaemon();
    EXPECT_EQ(modules.Count("store"), kStoresOfALayer) << at;
    ExpectServedAsBefore();
    Kill();
    flip();
  }
}

TEST_F(Adoption, LayersThatDifferGoWhereThereIsRoom) {
  MapAndKill();
  modules.Set("small");
  modules.Set("crowded");
  StartDaemon({"--dtype=f16"}, "cuda:0,cpu");
  EXPECT_THAT(Log(), HasSubstr("adopted 0 of the 2 layers"));
  const ModelInfo model = Must(Connect().ListModels())[0];
  for (const LayerInfo& layer : model.layers) EXPECT_EQ(layer.experts.device, "cpu");
}

TEST_F(Adoption, ClientListensAgainIfItsFolderIsRemoved) {
  MapAndKill();
  const std::filesystem::path holders = modules.path() / "socket.held";
  std::filesystem::rename(holders, modules.path() / "gone");
  ASSERT_TRUE(Eventually([&] { return exists(holders) && !is_empty(holders); }));
  StartDaemon();
  EXPECT_EQ(modules.Count("store"), 0);
}

TEST_F(Adoption, AnotherShardIsMappedAnew) {
  const auto share = [&](int64_t index) {
    const MoeLayerArgs args = {.layer = {.shard = Shard{index, 2}},
                               .x = Tensor::Cuda(x.data(), DType::kBf16, {kRows, kHidden}),
                               .out = Tensor::Cuda(out.data(), DType::kF32, {kRows, kHidden})};
    EXPECT_OK(client.MoeLayer(args, {.stream = stream.handle()}));
    EXPECT_OK(Finish());
    return out;
  };
  StartDaemon({"--shard=0/2"});
  ClientOptions options = {.address = address,
                           .alone = true,
                           .launch = LaunchMode::kMapped,
                           .module_dir = modules.path()};
  client = Must(Client::Connect(options));
  const std::vector<float> first = share(0);
  Kill();
  StartDaemon({"--shard=1/2"});
  const std::vector<float> second = share(1);
  EXPECT_NE(second, first);
  options.launch = LaunchMode::kServed;
  client = Must(Client::Connect(options));
  EXPECT_EQ(share(1), second);
}

TEST_F(Adoption, DaemonThatHandsOutNoWeightsTakesNone) {
  MapAndKill();
  StartDaemon({"--map_weights=off"});
  EXPECT_EQ(modules.Count("store"), kLayers * kStoresOfALayer);
}

TEST_F(Adoption, ClosedClientLeavesNothing) {
  MapAndKill();
  const std::filesystem::path holders = modules.path() / "socket.held";
  EXPECT_TRUE(exists(holders));
  client.Close();
  EXPECT_FALSE(exists(holders));
  EXPECT_THAT(HeldMemory(), testing::IsEmpty());
}

}  // namespace
}  // namespace expertd::test
