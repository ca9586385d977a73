// The scheduler's policy, on a simulated GPU and a simulated clock.

#include "service/scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <random>

#include "gmock/gmock.h"

namespace expertd::service {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using Duration = Clock::duration;

constexpr Clock::time_point kStart(1h);
constexpr Clock::time_point kNever = Clock::time_point::max();

Duration Micros(double count) { return Duration(static_cast<int64_t>(count * 1000)); }

// Fitted to an H100's times for Qwen3-30B's layer, with a router's launches for each call.
Duration BatchTime(int64_t calls, int64_t tokens) {
  const double touched = 128 * (1 - std::pow(15.0 / 16, tokens));
  return Micros(11 + 6 * calls + 2.95 * touched + 0.107 * tokens);
}

struct Habit {
  int64_t tokens = 16;
  Duration gap = 5us;  // Varies by a fifth.
  // How fast it thinks while the device runs experts. An engine's attention shares the GPU.
  double pace_beside_experts = 1;
  Duration between_passes = 0us;
  int prefills_in = 0;  // If not 0, one pass in so many, at random, has 2048 tokens.
  int first_layer = 0;
  int layers = 24;
  bool merge = true;
  bool wanders = false;   // Picks each layer at random.
  Duration begins = 0us;  // Or up to 50 ms later.
  Duration lasts = 1h;
  Duration grows_after = 1h;  // From then on its calls have `growth` times the tokens.
  double growth = 16;
  Duration pause = 0us;  // It is idle for so long just before that.
};

struct Frontend final : Job {
  explicit Frontend(size_t seed) : prefills(seed) {}

  const JobCost& cost() const override { return next; }
  absl::Span<const Part* const> parts() const override { return {}; }
  absl::Status CheckWanted() const override { return absl::OkStatus(); }
  void Complete(const Outcome&) override {}

  Habit habit;
  JobCost next;
  std::minstd_rand prefills;  // Its own, so that it has the same ones however it is scheduled.
  int layer = 0;
  Clock::time_point due;
  int64_t calls = 0;
  int64_t merged_calls = 0;
  Duration longest_wait{};
  Duration on_device{};
};

struct Scenario {
  MergeOptions merge;
  Duration run = 1500ms;
  int seed = 0;
  int slowness = 1;  // The device's times are multiplied by it.
};

// Drives a scheduler as a GPU's queue does, with up to two batches in flight.
class Simulation {
 public:
  Simulation(const std::vector<Habit>& habits, const Scenario& scenario)
      : scheduler_(scenario.merge), random_(scenario.seed), slowness_(scenario.slowness) {
    for (const Habit& habit : habits) {
      const size_t seed = 100 * scenario.seed + frontends_.size() + 1;
      Frontend& frontend = *frontends_.emplace_back(std::make_shared<Frontend>(seed));
      frontend.habit = habit;
      frontend.next = {
          .client = frontends_.size(), .tokens = habit.tokens, .mergeable = habit.merge};
      frontend.due = kStart + habit.begins + Micros(random_() % 50'000);
    }
    for (Clock::time_point now = kStart; now < kStart + scenario.run; now = NextEvent()) {
      Step(now);
    }
  }

  const Frontend& operator[](size_t index) const { return *frontends_[index]; }

  double calls() const {
    double sum = 0;
    for (const auto& frontend : frontends_) sum += frontend->calls;
    return sum;
  }

  // The longest that the device stood idle while a call waited.
  Duration longest_hold() const { return longest_hold_; }

 private:
  struct BatchInFlight {
    Jobs jobs;
    Clock::time_point began;
    Clock::time_point ends;
  };

  void Step(Clock::time_point now) {
    if (!in_flight_.empty() && in_flight_.front().ends <= now) Land(now);
    for (const auto& frontend : frontends_) {
      if (frontend->due > now) continue;
      frontend->due = kNever;
      const char* const place = &layers_[frontend->habit.first_layer + frontend->layer];
      frontend->next.experts = {.handle = reinterpret_cast<Place>(place)};
      scheduler_.Add({frontend, now}, now);
    }
    while (in_flight_.size() < 2) {
      const Jobs jobs = scheduler_.Next(now, in_flight_.empty());
      if (jobs.empty()) break;
      int64_t tokens = 0;
      for (const QueuedJob& queued : jobs) {
        tokens += queued.job->cost().tokens;
        EXPECT_EQ(queued.job->cost().experts.handle, jobs[0].job->cost().experts.handle);
      }
      if (in_flight_.empty()) {
        longest_hold_ = std::max(longest_hold_, now - std::max(landed_, jobs[0].arrived));
      }
      const Clock::time_point began = in_flight_.empty() ? now : in_flight_.back().ends;
      in_flight_.push_back({jobs, began, began + slowness_ * BatchTime(jobs.size(), tokens)});
      if (in_flight_.size() == 1) SlowThinking();
    }
  }

  // The oldest batch in flight has just begun.
  void SlowThinking() {
    const BatchInFlight& flight = in_flight_.front();
    for (const auto& frontend : frontends_) {
      if (frontend->due == kNever || frontend->due <= flight.began || frontend->calls == 0)
        continue;
      const double pace = frontend->habit.pace_beside_experts;
      const std::chrono::duration<double> left = frontend->due - flight.began;
      const auto overlap = std::min<decltype(left)>(left / pace, flight.ends - flight.began);
      frontend->due += std::chrono::duration_cast<Duration>(overlap * (1 - pace));
    }
  }

  void Land(Clock::time_point now) {
    const BatchInFlight& flight = in_flight_.front();
    scheduler_.Finish(flight.jobs, now - flight.began, now);
    for (const QueuedJob& queued : flight.jobs) {
      auto& frontend = static_cast<Frontend&>(*queued.job);
      const Habit& habit = frontend.habit;
      ++frontend.calls;
      frontend.merged_calls += flight.jobs.size() > 1;
      frontend.longest_wait = std::max(frontend.longest_wait, flight.began - queued.arrived);
      frontend.on_device += now - flight.began;
      frontend.layer = (habit.wanders ? random_() : frontend.layer + 1) % habit.layers;
      if (now > kStart + habit.lasts) continue;
      frontend.due = now + habit.gap * static_cast<int64_t>(90 + random_() % 21) / 100;
      if (frontend.layer != 0) continue;
      frontend.due += habit.between_passes;
      const bool prefill = habit.prefills_in > 0 && frontend.prefills() % habit.prefills_in == 0;
      const double growth = now > kStart + habit.grows_after ? habit.growth : 1;
      if (growth != 1 && frontend.next.tokens == habit.tokens) frontend.due += habit.pause;
      frontend.next.tokens = prefill ? 2048 : std::lround(growth * habit.tokens);
    }
    landed_ = now;
    in_flight_.pop_front();
    if (!in_flight_.empty()) SlowThinking();
  }

  Clock::time_point NextEvent() const {
    Clock::time_point next = in_flight_.empty() ? kNever : in_flight_.front().ends;
    for (const auto& frontend : frontends_) next = std::min(next, frontend->due);
    if (scheduler_.empty() || in_flight_.size() == 2) return next;
    return std::min(next, scheduler_.stands_until());
  }

  Scheduler scheduler_;
  std::mt19937 random_;
  const int slowness_;
  char layers_[256] = {};
  std::vector<std::shared_ptr<Frontend>> frontends_;
  std::deque<BatchInFlight> in_flight_;
  Clock::time_point landed_;
  Duration longest_hold_{};
};

// The worst, over several sets of start times, of the throughput over that with merging off.
double Gain(const std::vector<Habit>& habits, Scenario scenario = {}) {
  double worst = INFINITY;
  for (scenario.seed = 0; scenario.seed < 3; ++scenario.seed) {
    Scenario off = scenario;
    off.merge.enabled = false;
    worst = std::min(worst, Simulation(habits, scenario).calls() / Simulation(habits, off).calls());
  }
  return worst;
}

// vLLM with Qwen3-30B under MPS: it thinks for 95 us alone, and for 250 beside others' experts.
constexpr Habit kEngine = {.gap = 95us, .pace_beside_experts = 0.38, .layers = 48};

TEST(Scheduler, FrontendsThatStartAtRandomFallIntoStep) {
  EXPECT_GT(Gain(std::vector(8, Habit())), 3.5);
  EXPECT_GT(Gain(std::vector(3, Habit{.gap = 100us})), 1.4);
  EXPECT_GT(Gain(std::vector(8, Habit{.gap = 50us, .between_passes = 2ms, .layers = 48})), 3);
  EXPECT_GT(Gain(std::vector(20, Habit())), 3.5);
}

TEST(Scheduler, EnginesThatThinkSlowlyApartAreTriedInStep) {
  EXPECT_GT(Gain(std::vector(2, kEngine), {.run = 5s}), 1.1);
  EXPECT_GT(Gain(std::vector(3, kEngine), {.run = 5s}), 1.5);
}

TEST(Scheduler, PrefillsNeitherEndATrialThatWinsNorSaveOneThatLoses) {
  Habit engine = kEngine;
  engine.prefills_in = 30;
  EXPECT_GT(Gain(std::vector(3, engine), {.run = 10s}), 1.4);
  engine.tokens = 1;
  EXPECT_GT(Gain(std::vector(3, engine), {.run = 10s}), 0.98);
}

TEST(Scheduler, FrontendsThatComeLaterJoin) {
  std::vector<Habit> habits(2);
  for (int i = 1; i < 7; ++i) habits.push_back({.begins = i * 150ms});
  EXPECT_GT(Gain(habits, {.run = 5s}), 4);
}

TEST(Scheduler, FrontendsThatHaveGoneHoldNoTrialOpen) {
  std::vector habits(8, Habit{.tokens = 1, .lasts = 200ms});
  habits.resize(11, Habit{.tokens = 64, .begins = 300ms});
  const Simulation run(habits, {});
  EXPECT_GT(run[0].merged_calls, run[0].calls / 2);
  EXPECT_GT(run[8].merged_calls, run[8].calls * 3 / 4);
}

TEST(Scheduler, SlowFrontendIsLeftOut) {
  std::vector<Habit> habits(7);
  habits.push_back({.gap = 3ms});
  EXPECT_GT(Gain(habits, {.run = 3s}), 3);
  // Its passes are shorter than the others', as it has another model with one layer.
  habits.back() = {.gap = 3ms, .first_layer = 100, .layers = 1};
  EXPECT_GT(Gain(habits, {.run = 3s}), 3);
}

TEST(Scheduler, TrialsFollowTheLoad) {
  // Eight such frontends gain in step. The two that stay lose, and part at the next trial.
  std::vector habits(8, Habit{.tokens = 1, .gap = 100us, .lasts = 1s});
  habits[0].lasts = habits[1].lasts = 1h;
  const Simulation first(habits, {.run = 1s}), whole(habits, {.run = 4s});
  EXPECT_GT(first[0].merged_calls, first[0].calls * 9 / 10);
  EXPECT_LT(whole[0].merged_calls - first[0].merged_calls, (whole[0].calls - first[0].calls) / 5);

  // Two of these lose in step, until their batches grow.
  Habit growing = {.tokens = 1, .gap = 100us, .grows_after = 300ms};
  EXPECT_GT(Gain(std::vector(2, growing), {.run = 10s}), 1.1);
  const Simulation grown(std::vector(2, growing), {.run = 1500ms});
  EXPECT_GT(grown[0].merged_calls, grown[0].calls / 2);
  // Their pace from before a pause says nothing about the trial after it.
  growing.pause = 5s;
  EXPECT_GT(Gain(std::vector(2, growing), {.run = 6500ms}), 1.05);

  // These gain in step, until their batches shrink.
  const std::vector shrinking(2, Habit{.gap = 100us, .grows_after = 300ms, .growth = 1.0 / 16});
  const Simulation large(shrinking, {.run = 300ms}), both(shrinking, {.run = 1500ms});
  EXPECT_GT(large[0].merged_calls, large[0].calls * 3 / 4);
  EXPECT_LT(both[0].merged_calls - large[0].merged_calls, (both[0].calls - large[0].calls) / 10);
}

TEST(Scheduler, DeviceWhoseCallsOutlastTheLongestWaitGainsToo) {
  EXPECT_GT(Gain(std::vector(8, Habit()), {.run = 100s, .slowness = 150}), 4);
}

TEST(Scheduler, MergingNeverCostsMuch) {
  for (const int64_t tokens : {1, 16}) {
    for (const int frontends : {2, 3, 8}) {
      for (const Duration gap : {5us, 40us, 100us, 400us}) {
        const Habit habit = {.tokens = tokens, .gap = gap, .layers = 12};
        EXPECT_GT(Gain(std::vector(frontends, habit), {.run = 3s}), 0.98)
            << frontends << " of " << tokens << " tokens, " << gap.count() << " ns apart";
      }
    }
  }
  EXPECT_GT(Gain({{.gap = 5us}, {.gap = 3ms}}), 0.98);
  EXPECT_GT(Gain({{.tokens = 1}, {.tokens = 256}}), 0.98);
  EXPECT_GT(Gain(std::vector(4, Habit{.layers = 3, .wanders = true})), 0.98);
}

TEST(Scheduler, LoneFrontendNeverWaits) {
  for (const int64_t tokens : {1, 16, 4096}) {
    const Simulation run({{.tokens = tokens, .gap = 50us}}, {});
    EXPECT_GT(run[0].calls, 1000);
    EXPECT_EQ(run[0].longest_wait, 0us);
  }
}

TEST(Scheduler, FrontendsOfDifferentModelsNeverWaitForEachOther) {
  EXPECT_EQ(Simulation({{.gap = 100us}, {.gap = 100us, .first_layer = 100}}, {}).longest_hold(),
            0us);
}

TEST(Scheduler, WaitIsCapped) {
  const std::vector habits(4, Habit{.gap = 100us});
  const Duration others = 5 * BatchTime(3, 48);
  for (const Duration cap : {0us, 300us, 2000us}) {
    const Simulation run(habits, {.merge = {.max_wait = cap}});
    EXPECT_LE(run.longest_hold(), cap);
    for (size_t i = 0; i < habits.size(); ++i) EXPECT_LE(run[i].longest_wait, cap + others);
  }
}

TEST(Scheduler, FrontendThatVanishesIsAwaitedOnlyBriefly) {
  const Simulation run({{.gap = 100us}, {.gap = 100us}, {.gap = 100us, .lasts = 300ms}}, {});
  EXPECT_GT(run[2].merged_calls, run[2].calls / 2);
  EXPECT_GT(run[0].merged_calls, run[0].calls * 9 / 10);
  EXPECT_LT(run.longest_hold(), 500us);
}

TEST(Scheduler, CallThatOptsOutRunsAlone) {
  const Simulation run({{}, {}, {.merge = false}}, {});
  EXPECT_GT(run[0].merged_calls, run[0].calls * 9 / 10);
  EXPECT_GT(run[2].calls, run[0].calls / 2);
  EXPECT_EQ(run[2].merged_calls, 0);
}

TEST(Scheduler, PrefillAndDecodeShareTheDevice) {
  const Habit prefill = {.tokens = 8192};
  const Simulation run({{.tokens = 1, .gap = 20us}, prefill, prefill, prefill}, {});
  EXPECT_GT(run[0].on_device, Scenario().run / 4);
  EXPECT_LT(run[0].longest_wait, 3 * BatchTime(1, 8192));
  for (const int i : {1, 2, 3}) EXPECT_GT(run[i].on_device, Scenario().run / 8);
}

TEST(Scheduler, DecodeKeepsItsTurnThroughGapsForAsLongAsAPrefillTook) {
  for (const Duration gap : {200us, 1000us, 3000us}) {
    const Simulation run({{.tokens = 1, .gap = gap, .layers = 4}, {.tokens = 400'000}}, {});
    EXPECT_GT(run[0].calls * (gap + BatchTime(1, 1)), Scenario().run * 2 / 5) << gap.count();
    EXPECT_GT(run[1].on_device, Scenario().run * 2 / 5) << gap.count();
  }
}

}  // namespace
}  // namespace expertd::service
