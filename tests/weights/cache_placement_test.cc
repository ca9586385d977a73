#include "service/placement/cache_placement.h"

#include <string>

#include "tests/support/status.h"

namespace expertd::service {
namespace {

// Sizes are in units of 2 MiB. A layer has 32 experts of one each, so a cache needs 8 slots. The
// rest of a layer takes 1 more, and the GPU's workspace 3.
class PlaceCached : public testing::Test {
 protected:
  static constexpr uint64_t kUnit = 2 << 20;

  absl::StatusOr<CachePlacement> Place() const {
    const auto site = [](const char* name, uint64_t units, uint64_t workspace) {
      return Site{.name = name, .bytes = units * kUnit, .cost = [=](size_t) {
                    return Cost{33 * kUnit, workspace * kUnit};
                  }};
    };
    std::vector<Site> sites = {site("gpu", gpu, 3), site("second", second, 3),
                               site("cpu", host, 0)};
    sites[0].held = held;
    const auto cost = [&](size_t index) -> absl::StatusOr<CachedCost> {
      if (!refusal.ok()) return refusal;
      return CachedCost{{kUnit, 3 * kUnit}, kUnit, 32, cache_of[index]};
    };
    return PlaceWithCache({0, 1, 2, 3}, sites, pins,
                          CacheSite{0, 2, std::min(wanted, gpu) * kUnit, model_of, cost});
  }

  // A letter for each layer: whole on the (g)pu, the (s)econd or the (h)ost, or (c)ached. Then each
  // cache's slots.
  std::string Plan() const {
    const CachePlacement placement = Place().value();
    std::string text;
    for (const auto& [index, site] : placement.site_of)
      text += placement.cache_of.contains(index) ? 'c' : "gsh"[site];
    for (const auto& [cache, slots] : placement.slots) text += " " + std::to_string(slots);
    return text;
  }

  uint64_t gpu = 100, second = 0, host = 1000, wanted = 1000;
  std::vector<size_t> model_of = {0, 0, 0, 0}, cache_of = {0, 0, 0, 0};
  std::vector<Pin> pins;
  std::set<size_t> held;
  absl::Status refusal;
};

TEST_F(PlaceCached, ModelThatFitsStaysWhole) {
  gpu = 135;
  wanted = 20;
  EXPECT_EQ(Plan(), "gggg");
  gpu = second = 69;
  EXPECT_EQ(Plan(), "ggss");
}

TEST_F(PlaceCached, SlotsTakeWhatIsWantedAndNoMoreThanThereIs) {
  gpu = 134;
  EXPECT_EQ(Plan(), "cccc 127");
  wanted = 50;
  EXPECT_EQ(Plan(), "cccc 43");
  wanted = 0;
  EXPECT_EQ(Plan(), "cccc 8");
  gpu = 15;
  EXPECT_EQ(Plan(), "cccc 8");
  gpu = 14;
  EXPECT_EQ(Plan(), "hhhh");
}

TEST_F(PlaceCached, PinnedAndHeldLayersAndThoseOfOtherGpusStayWhole) {
  gpu = 60;
  pins = {{3, 3, "gpu"}, {0, 0, "cpu"}};
  EXPECT_EQ(Plan(), "hccg 22");
  pins = {};
  held = {2};
  EXPECT_EQ(Plan(), "ccgc 21");
  held = {};
  second = 40;
  EXPECT_EQ(Plan(), "cscc 54");
}

TEST_F(PlaceCached, OnlyAModelThatSpillsIsCached) {
  model_of = cache_of = {0, 0, 1, 1};
  EXPECT_EQ(Plan(), "ggcc 29");
  gpu = 47;
  EXPECT_EQ(Plan(), "cccc 20 20");
}

TEST_F(PlaceCached, CacheOfOneLayerGetsItsFewestSlotsFromTheOthersShare) {
  gpu = 27;
  cache_of = {0, 0, 0, 1};
  EXPECT_EQ(Plan(), "cccc 12 8");
}

TEST_F(PlaceCached, ModelMayBeAsLargeAsBothMemories) {
  host = 96;
  EXPECT_EQ(Plan(), "gccc 61");
  host = 64;
  EXPECT_EQ(Plan(), "ggcc 29");
  host = 33;
  gpu = 102;
  EXPECT_EQ(Plan(), "gggh");
  gpu = 101;
  EXPECT_THAT(Place(), test::StatusIs(absl::StatusCode::kResourceExhausted,
                                      testing::HasSubstr("1 of 4 layers are left over")));
}

TEST_F(PlaceCached, GpuThatCannotRunTheExpertsCachesNothing) {
  gpu = 20;
  refusal = absl::UnimplementedError("no kernel");
  EXPECT_EQ(Plan(), "hhhh");
  refusal = absl::DataLossError("the file is short");
  EXPECT_EQ(Place().status(), refusal);
}

}  // namespace
}  // namespace expertd::service
