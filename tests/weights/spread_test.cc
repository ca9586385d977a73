#include "service/placement/spread.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace expertd::service {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr GpuRates kUsual = {1000e9, 25e9};

Card Holding(int64_t experts, GpuRates rates = kUsual) { return {experts, 1.0 * experts, rates}; }
Card Caching(double slots, GpuRates rates = kUsual) { return {128, slots, rates}; }

std::vector<int64_t> Counts(int64_t experts, const std::vector<Card>& cards, Shard shard = {}) {
  std::vector<int64_t> counts;
  int64_t next = shard.Of(experts).first;
  for (const ExpertRange range :
       DealExperts(experts, shard, cards, [](double cached) { return std::min(cached, 1.0); })) {
    EXPECT_EQ(range.first, next);
    next += counts.emplace_back(range.count);
  }
  return counts;
}

TEST(DealExperts, CardsThatAreAlikeGetTheSharesThatRanksName) {
  EXPECT_THAT(Counts(19, {Holding(9), Holding(19), Holding(7, {800e9, 5e9})}),
              ElementsAre(6, 6, 7));
  EXPECT_THAT(Counts(19, {Holding(9), Holding(9)}, {0, 2}), ElementsAre(4, 5));
  EXPECT_THAT(Counts(128, {Caching(20), Caching(19, {1100e9, 22e9})}), ElementsAre(64, 64));
}

TEST(DealExperts, ResidentSharesFollowSpeedAsFarAsThereIsRoom) {
  const GpuRates half = {500e9, 25e9};
  EXPECT_THAT(Counts(96, {Holding(90), Holding(90, half)}), ElementsAre(64, 32));
  EXPECT_THAT(Counts(96, {Holding(50), Holding(90, half)}), ElementsAre(50, 46));
  EXPECT_THAT(Counts(96, {Holding(0), Holding(60), Holding(60)}), ElementsAre(0, 48, 48));
  EXPECT_THAT(Counts(96, {Holding(50), Holding(45)}), IsEmpty());
}

TEST(DealExperts, CachedSharesFollowSizeAndLink) {
  EXPECT_THAT(Counts(128, {Caching(30), Caching(10)}), ElementsAre(74, 54));
  // The same card in a slot with a quarter of the lanes.
  EXPECT_THAT(Counts(128, {Caching(20), Caching(20, {1000e9, 6e9})}), ElementsAre(90, 38));
}

}  // namespace
}  // namespace expertd::service
