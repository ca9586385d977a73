#include "service/cache/policy.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>
#include <vector>

#include "tests/cache/traces.h"

namespace expertd::test {
namespace {

using service::CachePolicy;
using ::testing::ElementsAre;
using ::testing::FieldsAre;

using service::kNoSlot;

std::vector<CachePolicy::Need> Acquire(CachePolicy& policy, int32_t layer, const Picks& picks) {
  const auto needs = policy.Acquire(layer, picks);
  return {needs.begin(), needs.end()};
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

TEST(CachePolicyTest, ListsEachExpertOnceAndSkipsOtherIds) {
  CachePolicy policy({.layers = 2, .experts = 8, .slots = 4});
  EXPECT_THAT(Acquire(policy, 1, {2, 5, -1, 5, 8}),
              ElementsAre(FieldsAre(5, 2, kNoSlot), FieldsAre(2, 1, kNoSlot)));
  EXPECT_EQ(policy.Admit(1, 2), 0);
  EXPECT_THAT(Acquire(policy, 1, {5, 2}),
              ElementsAre(FieldsAre(2, 1, 0), FieldsAre(5, 1, kNoSlot)));
  EXPECT_THAT(Acquire(policy, 0, {2}), ElementsAre(FieldsAre(2, 1, kNoSlot)));
  EXPECT_THAT(Acquire(policy, 0, {}), ElementsAre());
}

TEST(CachePolicyTest, ASlotIsKeptUntilItsLastUserReleasesIt) {
  CachePolicy policy({.layers = 1, .experts = 8, .slots = 1});
  Acquire(policy, 0, {3});
  ASSERT_EQ(policy.Admit(0, 3), 0);
  EXPECT_FALSE(policy.IsFilled(0));
  policy.Filled(0);
  Acquire(policy, 0, {3});
  for (int user = 0; user < 2; ++user) {
    for (int i = 0; i < 50; ++i) {
      Acquire(policy, 0, {4});
      ASSERT_EQ(policy.Admit(0, 4), kNoSlot);
      ASSERT_EQ(policy.Displace(0, 4), kNoSlot);
    }
    policy.Release(0);
  }
  EXPECT_EQ(policy.Admit(0, 4), 0);
  EXPECT_FALSE(policy.IsFilled(0));
  EXPECT_FALSE(policy.Holds(0, 3));
}

// Every miss passes through the GPU, as when the CPU is slow. A pass needs four times the slots.
TEST(CachePolicyTest, ExpertsThatPassThroughDoNotFlushTheCache) {
  CachePolicy policy({.layers = 16, .experts = 8, .slots = 32});
  int hits = 0;
  for (int pass = 0; pass < 200; ++pass) {
    hits = 0;
    for (int32_t layer = 0; layer < 16; ++layer) {
      for (auto [expert, tokens, slot] : Acquire(policy, layer, {0, 1, 2, 3, 4, 5, 6, 7})) {
        hits += slot != kNoSlot;
        policy.Release(slot != kNoSlot ? slot : policy.Displace(layer, expert));
      }
    }
  }
  EXPECT_GE(hits, 30);
}

// Frontends hold their slots for random times. The test keeps its own record of what each holds.
TEST(CachePolicyTest, OverlappingCallsNeverShareASlotBetweenExperts) {
  struct Slot {
    std::pair<int32_t, int32_t> expert = {-1, -1};
    int users = 0;
  };
  const Trace trace = Small({.topic_tokens = 100});
  CachePolicy policy({.layers = trace.layers(), .experts = trace.experts, .slots = 48});
  std::vector<Slot> slots(48);
  std::vector<int32_t> held;
  int hits = 0, fetches = 0, bypasses = 0;
  std::mt19937 random(trace.experts);
  for (const Pass& pass : trace.passes) {
    for (int32_t layer = 0; layer < trace.layers(); ++layer) {
      for (CachePolicy::Need need : Acquire(policy, layer, pass[layer])) {
        const std::pair expert(layer, need.expert);
        if (need.slot != kNoSlot) {
          ASSERT_EQ(slots.at(need.slot).expert, expert);
          ++hits;
        } else {
          ASSERT_EQ(std::ranges::count(slots, expert, &Slot::expert), 0);
          need.slot = random() % 2 == 0 ? policy.Admit(layer, need.expert)
                                        : policy.Displace(layer, need.expert);
          ++(need.slot == kNoSlot ? bypasses : fetches);
          if (need.slot == kNoSlot) continue;
          ASSERT_EQ(slots.at(need.slot).users, 0);
          slots[need.slot] = {expert};
        }
        ++slots[need.slot].users;
        held.push_back(need.slot);
      }
      std::ranges::shuffle(held, random);
      for (const size_t kept = random() % 100; held.size() > kept; held.pop_back()) {
        policy.Release(held.back());
        --slots[held.back()].users;
      }
    }
  }
  for (const int count : {hits, fetches, bypasses}) EXPECT_GT(count, 500);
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
