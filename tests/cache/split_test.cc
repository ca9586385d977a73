// The split of misses between the CPU and the link, on a simulated machine.

#include "service/cache/split.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "gtest/gtest.h"

namespace expertd::service {
namespace {

constexpr uint64_t kSplitImageBytes = 10'000'000;
constexpr double kFetchSeconds = 200e-6;  // Half of the first guess.

struct Rates {
  double fetch_seconds = kFetchSeconds;
  double cpu_seconds = kFetchSeconds;  // To read an expert. Each token adds a sixteenth.
  std::function<double(int call)> cpu_stall = [](int) { return 0; };
  double fetch_beside_cpu = 1;  // How much longer a fetch takes while the CPU reads too.

  double Link(size_t experts, size_t misses) const {
    return experts * fetch_seconds * (experts < misses ? fetch_beside_cpu : 1);
  }
  double Cpu(std::span<const int32_t> tokens, int call) const {
    double seconds = tokens.empty() ? 0 : cpu_stall(call);
    for (const int32_t each : tokens) seconds += cpu_seconds * (1 + (each - 1) / 16.0);
    return seconds;
  }
};

// Of some calls, in seconds.
struct Totals {
  double split = 0;
  double link_alone = 0;
  double cpu_alone = 0;
  double best_split = 0;  // Of each call, with hindsight.
  size_t last_fetched = 0;

  double better_half() const { return std::min(link_alone, cpu_alone); }
};

Totals Simulate(Split& split, const Rates& machine, int calls,
                const std::vector<int32_t>& misses = std::vector<int32_t>(8, 1)) {
  Totals totals;
  for (int call = 0; call < calls; ++call) {
    const auto cpu = [&](size_t fetched) {
      return machine.Cpu(std::span(misses).subspan(fetched), call);
    };
    const auto link = [&](size_t fetched) { return machine.Link(fetched, misses.size()); };
    const auto both = [&](size_t fetched) { return std::max(link(fetched), cpu(fetched)); };
    const size_t fetched = totals.last_fetched = split.Choose(misses, 0, {}).fetched;
    if (fetched > 0) split.NoteFetches(fetched, link(fetched));
    if (fetched < misses.size()) split.NoteCpu(std::span(misses).subspan(fetched), cpu(fetched));
    totals.split += both(fetched);
    totals.link_alone += both(misses.size());
    totals.cpu_alone += both(0);
    double best = both(0);
    for (size_t other = 1; other <= misses.size(); ++other) best = std::min(best, both(other));
    totals.best_split += best;
  }
  return totals;
}

TEST(Split, BothSidesEndTogetherAtAnyRates) {
  for (const double cpu_over_link : {0.02, 0.3, 1.0, 3.0, 50.0}) {
    Split split(kSplitImageBytes);
    const Rates machine = {.cpu_seconds = cpu_over_link * kFetchSeconds};
    Simulate(split, machine, 20);
    const Totals totals = Simulate(split, machine, 2000);
    // A side that is too slow for any share is still tried now and then.
    const bool lopsided = totals.best_split == totals.better_half();
    EXPECT_LE(totals.split, (lopsided ? 1.1 : 1.01) * totals.best_split) << cpu_over_link;
  }
}

// The host's memory is little faster than the link, and the CPU's threads take a while to start.
TEST(Split, FewMissesAreSplitByWhatEachWayReallyTakes) {
  const Rates machine = {.cpu_seconds = 0.7 * kFetchSeconds,
                         .cpu_stall = [](int) { return kFetchSeconds / 2; },
                         .fetch_beside_cpu = 1.4};
  Split split(kSplitImageBytes);
  double taken = 0, best = 0;
  for (int call = 0; call < 2000; ++call) {
    const Totals totals = Simulate(split, machine, 1, std::vector<int32_t>(1 + call % 4, 1));
    if (call < 40) continue;
    taken += totals.split;
    best += totals.best_split;
  }
  EXPECT_LE(taken, 1.03 * best);
  EXPECT_EQ(Simulate(split, machine, 1, {1}).last_fetched, 1);
}

TEST(Split, PrefillLeavesThinlyUsedExpertsToTheCpu) {
  std::vector<int32_t> misses;
  for (int32_t rank = 1; rank <= 96; ++rank) misses.push_back(600 / rank - 5);
  Split split(kSplitImageBytes);
  Simulate(split, {}, 20, misses);
  const Totals totals = Simulate(split, {}, 100, misses);
  EXPECT_LE(totals.split, 1.05 * totals.best_split);
  EXPECT_LE(totals.split, 0.7 * totals.better_half());
}

TEST(Split, BacklogAndFetchesUnderWayCount) {
  Split split(kSplitImageBytes);
  Simulate(split, {}, 200);
  const std::vector<int32_t> misses(8, 1);
  EXPECT_EQ(split.Choose(misses, 0, {}).fetched, 4);
  EXPECT_EQ(split.Choose(misses, 0, {.link = 4 * kFetchSeconds}).fetched, 2);
  EXPECT_EQ(split.Choose(misses, 4, {.link = 4 * kFetchSeconds}).fetched, 4);
  EXPECT_EQ(split.Choose(misses, 0, {.cpu = 20 * kFetchSeconds}).fetched, 8);
}

// Another process takes a worker's core for a time slice, or a quota takes them all.
TEST(Split, IsNeverMuchWorseThanItsBetterHalfWhenTheCpuStalls) {
  for (const double stall : {1e-3, 4e-3, 20e-3, 100e-3}) {
    for (const int every : {1, 3, 10, 30, 100}) {
      Split split(kSplitImageBytes);
      Rates machine = {.cpu_seconds = kFetchSeconds / 2};
      Simulate(split, machine, 200);
      machine.cpu_stall = [=](int call) { return call % every == 0 ? stall : 0; };
      const Totals totals = Simulate(split, machine, 10'000);
      EXPECT_LE(totals.split, 1.1 * totals.better_half()) << stall << " s in every " << every;
    }
  }
}

// One stream of small experts: a time slice is as long as dozens of calls.
TEST(Split, SoonLeavesBusyCoresToTheirOtherWork) {
  const Rates machine = {.fetch_seconds = 50e-6, .cpu_seconds = 30e-6, .cpu_stall = [](int call) {
                           return call % 25 == 0 ? 3.5e-3 : 0;
                         }};
  Split split(kSplitImageBytes);
  Simulate(split, {.fetch_seconds = 50e-6, .cpu_seconds = 30e-6}, 200, {1, 1});
  const Totals totals = Simulate(split, machine, 3000, {1, 1});
  EXPECT_LE(totals.split, 1.2 * totals.better_half());
}

TEST(Split, OneStallDoesNotEndTheCpusShare) {
  Split split(kSplitImageBytes);
  Simulate(split, {}, 200);
  const Rates machine = {.cpu_stall = [](int call) { return call == 0 ? 0.1 : 0; }};
  EXPECT_LE(Simulate(split, machine, 2).last_fetched, 5);
}

TEST(Split, SideThatWasGivenUpIsTriedAgain) {
  for (const Rates& slow :
       {Rates{.fetch_seconds = 40 * kFetchSeconds}, Rates{.cpu_seconds = 40 * kFetchSeconds}}) {
    Split split(kSplitImageBytes);
    Simulate(split, {}, 200);
    const Totals while_slow = Simulate(split, slow, 5000);
    EXPECT_LE(while_slow.split, 1.1 * while_slow.better_half());
    EXPECT_EQ(Simulate(split, {}, 3000).last_fetched, 4);
  }
}

}  // namespace
}  // namespace expertd::service
