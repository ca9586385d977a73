// Stream-ordered calls on a layer that is spread over two devices of the mock GPU's one card.

#include <csignal>

#include "tests/ordered/mapped_fixture.h"

namespace expertd::test {
namespace {

using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

class Spread : public Mapped {
 protected:
  void StartRanks(const char* devices = "cuda:0,cuda:1") {
    StartDaemon({"--ranks=cuda:0+cuda:1"}, devices);
  }

  // Each rank's call on its share, of which the first adds the shared experts.
  absl::StatusOr<std::vector<float>> SumOfRanks() {
    std::vector<float> sum(out.size());
    for (int64_t rank = 0; rank < 2; ++rank) {
      const MoeLayerArgs args = {.layer = {.layer = 1, .shard = Shard{rank, 2}},
                                 .x = Tensor::Cuda(x.data(), DType::kBf16, {kRows, kHidden}),
                                 .out = Tensor::Cuda(out.data(), DType::kF32, {kRows, kHidden}),
                                 .skip_shared_experts = rank > 0};
      absl::Status status = client.MoeLayer(args, {.stream = stream.handle()}).status();
      status.Update(Finish());
      if (!status.ok()) return status;
      std::ranges::transform(sum, out, sum.begin(), std::plus());
    }
    return sum;
  }
};

TEST_F(Spread, AServedCallIsReplayedAsOneGraphUntilAPeerIsLost) {
  StartRanks();
  client = Connect();
  EXPECT_FALSE(Must(client.MapLayer({.layer = 0}, 0)));
  const auto graph = stream.Capture([&] { ASSERT_OK(EnqueueLayer()); });
  for (int i = 0; i < 4 || modules.Count("launch graph") < 2; ++i) {
    x[0] ^= 0x80;
    stream.Replay(graph);
    ASSERT_OK(Finish());
    ASSERT_EQ(out, Served());
  }
  modules.Set("lost1");
  stream.Replay(graph);
  EXPECT_TRUE(absl::IsUnavailable(Finish()));
  EXPECT_TRUE(Eventually([&] { return Log().find("its peer cuda:1") != std::string::npos; }));
}

TEST_F(Spread, RanksMapTheirSharesWhichTheNextDaemonAdopts) {
  StartRanks();
  client = Connect(LaunchMode::kMapped);
  const std::vector<float> expected = Served(1), sum = Must(SumOfRanks());
  EXPECT_THAT(sum, Pointwise(FloatNear(1e-5), expected));
  EXPECT_THAT(std::string(EnqueueLayer().message()), HasSubstr("is spread over 2 GPUs"));

  kill(daemon.pid(), SIGKILL);
  daemon.Stop().IgnoreError();
  EXPECT_EQ(Must(SumOfRanks()), sum);
  modules.Set("events");
  StartRanks();
  EXPECT_THAT(Log(), HasSubstr("adopted 2 of the 2"));
  EXPECT_EQ(modules.Count("store"), 8 + 2);  // Layer 0 alone, with each share's shared expert.
  EXPECT_EQ(Served(1), expected);
}

TEST_F(Spread, EachRankUsesItsOwnCacheAndFailsWithoutIt) {
  StartRanks("cpu,cuda:0,cuda:1");
  client = Connect(LaunchMode::kMapped);
  modules.Set("gemv");
  EXPECT_THAT(Must(SumOfRanks()), Pointwise(FloatNear(1e-5), Served(1)));
  EXPECT_EQ(Metric("expertd_cache_host_experts"), kLayers * 8);  // One copy of each.
  kill(daemon.pid(), SIGKILL);
  daemon.Stop().IgnoreError();
  EXPECT_TRUE(absl::IsUnavailable(SumOfRanks().status()));
}

}  // namespace
}  // namespace expertd::test
