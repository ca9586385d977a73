#include "service/placement/cache_policy.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "tests/cache_policy/traces.h"

namespace expertd::test {
namespace {

using service::CachePolicy;
using ::testing::_;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using enum CachePolicy::Outcome;

std::vector<CachePolicy::Decision> Acquire(CachePolicy& policy, int32_t layer, const Picks& picks,
                                           int32_t max_fetches = 1000) {
  const auto decisions = policy.Acquire(layer, picks, max_fetches);
  return {decisions.begin(), decisions.end()};
}

Counts PlayAll(CachePolicy& policy, const std::vector<Pass>& passes, int32_t first_layer = 0) {
  Counts counts;
  for (const Pass& pass : passes) {
    for (int32_t layer = 0; layer < std::ssize(pass); ++layer) {
      Play(policy, first_layer + layer, pass[layer], counts);
    }
  }
  return counts;
}

// Small, so that the tests are quick.
Trace Small(Routing routing) {
  routing.layers = 6;
  routing.experts = 64;
  routing.top_k = 4;
  routing.tokens = 1200;
  routing.seed = 7;
  return Generate(routing);
}

// One pass of 512 tokens, whose favourites are its own.
Pass Prefill() { return SideBySide(Small({}), 512, /*unrelated=*/true).passes.front(); }

TEST(CachePolicyTest, DecidesOnceForEachExpertAndSkipsOtherIds) {
  CachePolicy policy({.layers = 2, .experts = 8, .slots = 4});
  EXPECT_THAT(Acquire(policy, 1, {5, -1, 5, 8, 2}),
              ElementsAre(FieldsAre(5, kFetch, 0), FieldsAre(2, kFetch, 1)));
  policy.Filled(0);
  EXPECT_THAT(Acquire(policy, 1, {5}), ElementsAre(FieldsAre(5, kHit, 0)));
  EXPECT_THAT(Acquire(policy, 0, {5}), ElementsAre(FieldsAre(5, kFetch, 2)));
  EXPECT_THAT(Acquire(policy, 0, {}), ElementsAre());
}

TEST(CachePolicyTest, WithoutSlotsEveryMissIsBypassed) {
  CachePolicy policy({.layers = 1, .experts = 8, .slots = 0});
  for (int i = 0; i < 3; ++i) {
    EXPECT_THAT(Acquire(policy, 0, {1}), ElementsAre(FieldsAre(1, kBypass, -1)));
  }
}

TEST(CachePolicyTest, AnExpertIsNoHitUntilItsFetchLandsAndAFailedFetchFreesTheSlot) {
  CachePolicy policy({.layers = 1, .experts = 8, .slots = 1});
  EXPECT_THAT(Acquire(policy, 0, {3}), ElementsAre(FieldsAre(3, kFetch, 0)));
  EXPECT_THAT(Acquire(policy, 0, {3}), ElementsAre(FieldsAre(3, kBypass, -1)));
  policy.Release(0);
  EXPECT_THAT(Acquire(policy, 0, {3}), ElementsAre(FieldsAre(3, kFetch, 0)));
}

TEST(CachePolicyTest, ASlotIsKeptUntilItsLastUserReleasesIt) {
  CachePolicy policy({.layers = 1, .experts = 8, .slots = 1});
  Acquire(policy, 0, {3});
  policy.Filled(0);
  Acquire(policy, 0, {3});
  for (int user = 0; user < 2; ++user) {
    for (int i = 0; i < 50; ++i) ASSERT_EQ(Acquire(policy, 0, {4})[0].outcome, kBypass);
    policy.Release(0);
  }
  EXPECT_THAT(Acquire(policy, 0, {4}), ElementsAre(FieldsAre(4, kFetch, 0)));
}

TEST(CachePolicyTest, ALimitedFetchGoesToTheBestMiss) {
  CachePolicy policy({.layers = 1, .experts = 8, .slots = 4});
  EXPECT_THAT(Acquire(policy, 0, {6}, 0), ElementsAre(FieldsAre(6, kBypass, -1)));
  EXPECT_THAT(
      Acquire(policy, 0, {1, 6, 2}, 1),
      ElementsAre(FieldsAre(1, kBypass, _), FieldsAre(6, kFetch, 0), FieldsAre(2, kBypass, _)));
}

// Frontends hold their slots for random times, and some fetches fail. The test keeps its own record
// of what each slot holds.
TEST(CachePolicyTest, OverlappingCallsNeverShareASlotBetweenExperts) {
  struct Slot {
    std::pair<int32_t, int32_t> expert;
    bool filled = false;
    int users = 0;
  };
  const Trace trace = Small({.topic_tokens = 100});
  CachePolicy policy({.layers = trace.layers(), .experts = trace.experts, .slots = 48});
  std::vector<Slot> slots(48);
  std::vector<CachePolicy::Decision> held;
  std::map<CachePolicy::Outcome, int> seen;
  std::mt19937 random(trace.experts);
  for (const Pass& pass : trace.passes) {
    for (int32_t layer = 0; layer < trace.layers(); ++layer) {
      for (const CachePolicy::Decision& decision : Acquire(policy, layer, pass[layer])) {
        ++seen[decision.outcome];
        const std::pair expert(layer, decision.expert);
        const bool resident = std::ranges::any_of(
            slots, [&](const Slot& slot) { return slot.filled && slot.expert == expert; });
        if (decision.outcome == kBypass) continue;
        Slot& slot = slots.at(decision.slot);
        if (decision.outcome == kFetch) {
          ASSERT_FALSE(resident);
          ASSERT_EQ(slot.users, 0);
          slot = {expert};
        } else {
          ASSERT_TRUE(slot.filled && slot.expert == expert);
        }
        ++slot.users;
        held.push_back(decision);
      }
      std::ranges::shuffle(held, random);
      for (const size_t kept = random() % 100; held.size() > kept; held.pop_back()) {
        const int32_t slot = held.back().slot;
        if (held.back().outcome == kFetch && random() % 8 != 0) {
          policy.Filled(slot);
          slots[slot].filled = true;
        }
        policy.Release(slot);
        --slots[slot].users;
      }
    }
  }
  for (const auto outcome : {kHit, kFetch, kBypass}) EXPECT_GT(seen[outcome], 500);
}

TEST(CachePolicyTest, MissesLieBetweenTheOptimumsAndLrus) {
  for (const Routing& routing : {Routing{},
                                 {.drift = 0},
                                 {.lasting = 0, .drift = 0},
                                 {.lasting = 0, .noise = 0, .persistence = 0.8},  // LRU's best.
                                 {.lasting = 2, .drift = 0, .topic_tokens = 50}}) {
    const Trace one = Small(routing);
    for (const Trace& trace : {one, SideBySide(one, 8, false), SideBySide(one, 8, true)}) {
      for (const double share : {0.1, 0.25, 0.5}) {
        SCOPED_TRACE(testing::Message()
                     << "lasting " << routing.lasting << ", drift " << routing.drift << ", "
                     << trace.passes.size() << " passes, share " << share);
        const int32_t slots = trace.Slots(share);
        const Counts policy = ReplayPolicy(trace, slots), lru = ReplayLru(trace, slots);
        ASSERT_EQ(policy.needed, lru.needed);
        EXPECT_LE(policy.misses, lru.misses);
        EXPECT_LE(policy.fetches, lru.fetches);
        EXPECT_GE(policy.misses, ReplayOptimum(trace, slots).misses);
      }
    }
  }
}

TEST(CachePolicyTest, KeepsHittingWhenAPassNeedsMoreExpertsThanFit) {
  const Trace trace = SideBySide(Small({}), 8, /*unrelated=*/false);
  const int32_t slots = trace.Slots(0.2);
  const Counts policy = ReplayPolicy(trace, slots), lru = ReplayLru(trace, slots);
  EXPECT_EQ(lru.misses, lru.needed);
  EXPECT_LT(policy.misses, ReplayHotSet(trace, slots).misses);
  EXPECT_LT(policy.misses, 0.65 * lru.misses);
  EXPECT_LT(policy.fetches, 0.1 * lru.fetches);
}

TEST(CachePolicyTest, FindsFixedFavouritesAndThenHardlyFetches) {
  const Trace trace = Small({.drift = 0});
  const Counts policy = ReplayPolicy(trace, trace.Slots(0.25));
  EXPECT_LT(policy.misses, 1.05 * ReplayHotSet(trace, trace.Slots(0.25)).misses);
  EXPECT_LT(policy.fetches, 0.05 * policy.needed);
}

TEST(CachePolicyTest, APrefillChangesNothingForTheDecodingAroundIt) {
  const Trace trace = Small({});
  const auto middle = trace.passes.begin() + 600;
  CachePolicy policy({.layers = trace.layers(), .experts = trace.experts, .slots = 96});
  PlayAll(policy, {trace.passes.begin(), middle});
  CachePolicy undisturbed = policy;

  const Counts prefill = PlayAll(policy, std::vector(16, Prefill()));
  EXPECT_EQ(prefill.fetches, 0);
  EXPECT_EQ(prefill.needed - prefill.misses, 16 * 96);
  EXPECT_EQ(PlayAll(policy, {middle, middle + 20}).misses,
            PlayAll(undisturbed, {middle, middle + 20}).misses);
}

TEST(CachePolicyTest, APrefillFillsEmptySlotsWhichDecodingThenTakes) {
  CachePolicy policy({.layers = 6, .experts = 64, .slots = 24});
  EXPECT_EQ(PlayAll(policy, {Prefill()}).fetches, 24);
  const Pass token = Small({}).passes.front();
  PlayAll(policy, {token, token});
  EXPECT_EQ(PlayAll(policy, {token}).misses, 0);
}

TEST(CachePolicyTest, LayersThatFallIdleYieldEvenToOnesThatOnlyGetBulkCalls) {
  CachePolicy policy({.layers = 12, .experts = 64, .slots = 6 * 64});
  PlayAll(policy, Small({}).passes);
  PlayAll(policy, std::vector(80, Prefill()), /*first_layer=*/6);
  EXPECT_EQ(PlayAll(policy, {Prefill()}, /*first_layer=*/6).misses, 0);
}

TEST(CachePolicyTest, FrontendsThatAreOutOfStepShareTheCache) {
  const Trace one = Small({});
  // Their calls alternate, and the second frontend is three layers ahead.
  CachePolicy policy({.layers = 6, .experts = 64, .slots = 40});
  Counts counts;
  for (int32_t call = 0; call < 590 * 6; ++call) {
    for (const int32_t at : {call, call + 600 * 6 + 3}) {
      Play(policy, at % 6, one.passes[at / 6][at % 6], counts);
    }
  }
  const Trace together = SideBySide(one, 2, /*unrelated=*/false);
  const Counts batched = ReplayPolicy(together, 40);
  EXPECT_LE(1.0 * counts.misses / counts.needed, 1.0 * batched.misses / batched.needed);
}

}  // namespace
}  // namespace expertd::test
