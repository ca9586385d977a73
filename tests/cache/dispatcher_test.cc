// What a cache grants to its callers, which these tests play step by step. The CPU module stands in
// for the GPU, and each expert's image begins with its number.

#include "service/cache/dispatcher.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include "kernels/abi/base/image.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace expertd::service {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Picks = std::vector<int32_t>;

class Dispatching : public testing::Test {
 protected:
  static constexpr int32_t kLayers = 3, kExperts = 32, kMostTokens = 256;
  static constexpr int64_t kFetchAll = 1, kFetchNone = INT64_MAX;

  // Each of its tokens has one pick.
  struct Caller {
    std::shared_ptr<Mailbox> mailbox;
    uint64_t call = 0;
    int32_t layer = 0;
    int32_t rounds = 0;

    ExpertdMailboxHead& head() const { return mailbox->head(); }
    bool Granted(int32_t round) const { return LoadMark(head().granted) > Mark(call, round); }
    bool Summed() const { return LoadMark(head().summed) > Mark(call, 0); }
    void Pass(int32_t count) const { StoreMark(head().passed, call, count); }
  };

  void Start(int64_t slots, std::optional<int64_t> stream_tokens, bool batch_invariant = false) {
    shape = {.experts = kExperts, .hidden = 64, .top_k = 1, .tokens = kMostTokens, .slots = slots};
    const ExpertdExpertsSpec spec = {
        .experts = kExperts, .hidden = 64, .intermediate = 32, .dtype = EXPERTD_BF16, .gated = 1};
    image_bytes = ImageBytes(spec);
    for (int32_t layer = 0; layer < kLayers; ++layer) {
      Buffer images = cpu->Allocate(kExperts * image_bytes).value();
      std::memset(images.data(), 0, images.bytes());
      for (int32_t expert = 0; expert < kExperts; ++expert)
        images.data()[expert * image_bytes] = static_cast<char>(layer * kExperts + expert);
      Experts experts = cpu->PlaceExperts(spec, images.data()).value();
      layers.push_back({layer, std::move(images), std::move(experts)});
    }
    memory = cpu->Allocate(slots * image_bytes).value();
    dispatcher.emplace(Dispatcher::Parts{shape, layers, memory.data(), cpu->CreateStream().value(),
                                         *worker, stream_tokens, batch_invariant});
  }

  Caller Join() {
    Caller caller = {Mailbox::Create(shape).value()};
    dispatcher->Add(caller.mailbox);
    return caller;
  }

  void PollUntil(const std::function<bool()>& condition) {
    const Clock::time_point limit = Clock::now() + std::chrono::minutes(1);
    while (dispatcher->Poll().value(), !condition()) {
      if (Clock::now() > limit) throw std::runtime_error("the cache has stalled");
      std::this_thread::yield();
    }
  }
  void Settle() {
    PollUntil([&] { return !dispatcher->busy() && !dispatcher->Poll().value(); });
  }

  static void Ask(Caller& caller, int32_t layer, const Picks& picks, int32_t rounds = 2) {
    std::ranges::copy(picks, caller.mailbox->parts().ids);
    caller.layer = layer;
    caller.rounds = rounds;
    caller.head().request = {layer, static_cast<int32_t>(picks.size()), 1, rounds};
    StoreMark(caller.head().asked, ++caller.call, 0);
  }

  // The experts of a round, once it is granted. Each must be in its slot.
  Picks Read(const Caller& caller, int32_t round) {
    PollUntil([&] { return caller.Granted(round); });
    Picks experts;
    for (int32_t expert = 0; expert < kExperts; ++expert) {
      const int32_t slot = caller.mailbox->parts().slots[round * kExperts + expert];
      if (slot == kNoSlot) continue;
      EXPECT_EQ(memory.data()[slot * image_bytes], caller.layer * kExperts + expert);
      experts.push_back(expert);
    }
    return experts;
  }

  struct Outcome {
    Picks hits, fetched;
    bool has_sums;
  };

  Outcome Finish(const Caller& caller) {
    Outcome outcome = {Read(caller, 0)};
    for (int32_t round = 1; round < caller.rounds; ++round) {
      caller.Pass(round);
      std::ranges::copy(Read(caller, round), std::back_inserter(outcome.fetched));
    }
    std::ranges::sort(outcome.fetched);
    caller.Pass(caller.rounds);
    PollUntil([&] { return caller.Summed(); });
    outcome.has_sums = LoadMark(caller.head().summed) == Mark(caller.call, 2);
    return outcome;
  }

  Outcome Call(Caller& caller, int32_t layer, const Picks& picks, int32_t rounds = 2) {
    Ask(caller, layer, picks, rounds);
    const Outcome outcome = Finish(caller);
    Settle();
    return outcome;
  }

  static Picks Range(int32_t first, int32_t end) {
    Picks picks(end - first);
    std::iota(picks.begin(), picks.end(), first);
    return picks;
  }

  // A bulk call's picks, among the first so many experts.
  static Picks Prefill(int32_t experts) {
    Picks picks(kMostTokens);
    for (int32_t token = 0; token < kMostTokens; ++token) picks[token] = token % experts;
    return picks;
  }

  // A call can fetch as many absent experts at once as there are slots without a pin.
  void ExpectNoPins() {
    Settle();
    Caller probe = Join();
    const Outcome outcome = Call(probe, kLayers - 1, Range(0, shape.slots));
    EXPECT_EQ(outcome.hits.size() + outcome.fetched.size(), shape.slots);
  }

  uint64_t Copies() const { return dispatcher->Counts().copies; }

  const std::unique_ptr<Device> cpu =
      Device::Open(test::ModuleDir(), "cpu", {.threads = 1}).value();
  layer::CacheShape shape = {};
  uint64_t image_bytes = 0;
  std::vector<HostLayer> layers;
  Buffer memory;
  const std::unique_ptr<CpuWorker> worker = CpuWorker::Start(*cpu, {}).value();
  std::optional<Dispatcher> dispatcher;
};

TEST_F(Dispatching, MissesAreFetchedOnceAndTheirSlotsReused) {
  Start(4, kFetchAll);
  Caller caller = Join();
  EXPECT_THAT(Call(caller, 0, {3, 9, -1, 3}), testing::FieldsAre(IsEmpty(), Picks{3, 9}, false));
  EXPECT_THAT(Call(caller, 0, {9, 5}), testing::FieldsAre(Picks{9}, Picks{5}, false));
  EXPECT_EQ(Call(caller, 1, {3, 9, 5, 7}).fetched, (Picks{3, 5, 7, 9}));
  EXPECT_EQ(Call(caller, 0, {9}).fetched, Picks{9});
  const CacheCounts counts = dispatcher->Counts();
  EXPECT_EQ(counts.copies, 8);
  EXPECT_EQ(counts.layers[0].hits, 1);
  EXPECT_EQ(counts.layers[0].fetched, 4);
}

TEST_F(Dispatching, CacheFillsBehindCallsThatWaitForNoFetch) {
  Start(8, kFetchNone);
  Caller caller = Join();
  EXPECT_THAT(Call(caller, 0, Range(0, 8)), testing::FieldsAre(IsEmpty(), IsEmpty(), true));
  // How many each call fetches depends on the rates.
  EXPECT_THAT(Call(caller, 0, Range(0, 8)).hits, testing::Not(IsEmpty()));
}

TEST_F(Dispatching, CallForTheCpuGetsNoSlotAndFetchesNothing) {
  Start(4, kFetchAll);
  Caller caller = Join();
  Call(caller, 0, {1});
  Ask(caller, 0, {1, 2});
  caller.head().request.cpu_only = 1;
  EXPECT_THAT(Finish(caller), testing::FieldsAre(IsEmpty(), IsEmpty(), true));
  EXPECT_EQ(Copies(), 1);
  ExpectNoPins();
}

TEST_F(Dispatching, PrefillFetchesWhatIsPickedAndAbsentAndKeepsTheHotExperts) {
  Start(24, kFetchAll);
  Caller caller = Join();
  const auto decode = [&] {
    size_t hits = 0;
    for (int32_t layer = 0; layer < kLayers; ++layer)
      hits += Call(caller, layer, Range(0, 5)).hits.size();
    return hits;
  };
  for (int step = 0; step < 4; ++step) decode();

  // The last layer has no next one to fetch for.
  uint64_t before = Copies();
  const Outcome last = Call(caller, kLayers - 1, Prefill(29), EXPERTD_MAX_ROUNDS);
  EXPECT_THAT(last, testing::FieldsAre(Range(0, 5), Range(5, 29), false));
  EXPECT_EQ(Copies() - before, 24);

  before = Copies();
  EXPECT_EQ(Call(caller, 0, Prefill(29), EXPERTD_MAX_ROUNDS).fetched, Range(5, 29));
  EXPECT_EQ(Copies() - before, 24 + 3);
  EXPECT_EQ(Call(caller, 1, Prefill(29), EXPERTD_MAX_ROUNDS).hits.size(), 5 + 3);
  EXPECT_EQ(decode(), kLayers * 5);
}

TEST_F(Dispatching, DecodesFetchesOvertakeAPrefills) {
  Start(8, kFetchAll);
  Split split(image_bytes);
  Fetcher fetcher(cpu->CreateStream().value(), memory.data(), image_bytes, split);
  Picks landed;
  const auto advance = [&] {
    ASSERT_OK(fetcher.Advance([&](int32_t slot) { landed.push_back(slot); }));
  };
  for (int32_t slot = 0; slot < 7; ++slot) {
    fetcher.Add({slot, layers[0].images.data()}, /*bulk=*/true);
    if (slot % 2 == 1) fetcher.EndGroup(/*bulk=*/true);
  }
  advance();  // It starts the first group.
  EXPECT_LE(fetcher.Backlog(/*bulk=*/false), 2 * split.FetchSeconds());
  fetcher.Add({7, layers[1].images.data()}, /*bulk=*/false);
  fetcher.Hasten(5);  // The decode has picked one of the prefill's experts too.
  while (!fetcher.idle()) advance();
  EXPECT_THAT(landed, ElementsAre(0, 1, 7, 5, 2, 3, 4, 6));
}

TEST_F(Dispatching, StoppedCallerKeepsItsSlotsAndTheCpuTakesOthersMisses) {
  Start(4, kFetchAll);
  Caller stopped = Join(), other = Join();
  Call(stopped, 0, {0, 1});
  Ask(stopped, 0, {0, 1, 2});
  EXPECT_THAT(Read(stopped, 1), ElementsAre(2));
  for (int32_t expert = 0; expert < kExperts; ++expert)
    EXPECT_THAT(Call(other, 1, {expert}), testing::FieldsAre(IsEmpty(), Picks{expert}, false));

  Caller second = Join();
  Ask(second, 2, {9});
  EXPECT_THAT(Read(second, 1), ElementsAre(9));
  EXPECT_THAT(Call(other, 0, {1, 5, 6}), testing::FieldsAre(Picks{1}, IsEmpty(), true));
  EXPECT_EQ(dispatcher->Counts().layers[0].on_cpu, 2);

  EXPECT_THAT(Finish(stopped), testing::FieldsAre(Picks{0, 1}, Picks{2}, false));
  Finish(second);
  ExpectNoPins();
}

TEST_F(Dispatching, CallerThatGoesAtAnyPointLeavesNoPin) {
  Start(8, kFetchAll);
  for (const bool closes : {true, false}) {
    for (int32_t rounds = 0; rounds < EXPERTD_MAX_ROUNDS; ++rounds) {
      Caller caller = Join();
      Ask(caller, 0, Prefill(kExperts), EXPERTD_MAX_ROUNDS);
      for (int32_t round = 0; round <= rounds; ++round) {
        caller.Pass(round);
        Read(caller, round);
      }
      if (closes) caller.head().closed = EXPERTD_TIMED_OUT;
      if (!closes) Call(caller, 1, {0});  // It has given up the call, and makes another.
      ExpectNoPins();
    }
  }
}

TEST_F(Dispatching, RequestThatMakesNoSenseClosesItsMailboxAlone) {
  Start(4, kFetchAll);
  const ExpertdCacheRequest requests[] = {{kLayers, 1, 1, 2}, {-1, 1, 1, 2},
                                          {0, 0, 1, 2},       {0, kMostTokens + 1, 1, 2},
                                          {0, 1, -1, 2},      {0, kMostTokens, 2, 2},
                                          {0, 1, 1, 1},       {0, 1, 1, EXPERTD_MAX_ROUNDS + 1},
                                          {0, 1, 2, 2, 1},    {0, INT32_MAX, INT32_MAX, 2}};
  for (const ExpertdCacheRequest& request : requests) {
    Caller caller = Join();
    Ask(caller, 0, {1});
    Read(caller, 1);
    Ask(caller, 0, {1});
    caller.head().request = request;
    Settle();
    EXPECT_TRUE(caller.mailbox->closed());
    EXPECT_EQ(dispatcher->mailboxes(), 0);
  }
  ExpectNoPins();
}

// Callers advance in a random order, while one writes random words to its mailbox.
class AnyOrder : public Dispatching, public testing::WithParamInterface<std::optional<int64_t>> {};
INSTANTIATE_TEST_SUITE_P(, AnyOrder, testing::Values(std::nullopt, 1, 8));

TEST_P(AnyOrder, EachExpertIsTakenOnceAndStaysInItsSlot) {
  Start(12, GetParam());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  struct Player {
    Caller caller;
    int32_t round = -1;  // That it is waiting for or reading. None between calls.
    std::set<int32_t> left;
  };
  Player players[] = {{Join()}, {Join()}, {Join()}};
  Caller vandal = Join();
  const auto draw = [&] {
    Picks picks(random() % 8 == 0 ? kMostTokens : 1 + random() % 12);
    for (int32_t& pick : picks) pick = random() % (1 + random() % kExperts);
    return picks;
  };
  const auto step = [&](Player& player) {
    auto& [caller, round, left] = player;
    if (round < 0) {
      const Picks picks = draw();
      Ask(caller, random() % kLayers, picks, 2 + random() % (EXPERTD_MAX_ROUNDS - 1));
      left = {picks.begin(), picks.end()};
      round = 0;
    } else if (round < caller.rounds && caller.Granted(round)) {
      for (const int32_t expert : Read(caller, round)) EXPECT_EQ(left.erase(expert), 1);
      caller.Pass(++round);
    } else if (round == caller.rounds && caller.Summed()) {
      EXPECT_EQ(LoadMark(caller.head().summed), Mark(caller.call, left.empty() ? 1 : 2));
      round = -1;
    }
  };
  PollUntil([&] {
    step(players[random() % std::size(players)]);
    if (random() % 64 == 0) {
      Picks picks = draw();
      picks[0] = static_cast<int32_t>(random());
      vandal.call = random() % 4;
      Ask(vandal, random() % kLayers, picks, 2 + random() % (EXPERTD_MAX_ROUNDS - 1));
    }
    if (random() % 16 == 0) vandal.Pass(random() % 256);
    return std::ranges::all_of(players, [](const Player& each) { return each.caller.call > 100; });
  });
  vandal.mailbox->Close();
  for (Player& player : players) player.caller.mailbox->Close();
  if (GetParam()) ExpectNoPins();
}

TEST_F(Dispatching, BatchInvariantExpertsKeepTheirRoundsAsHitsAndAsMisses) {
  Start(32, kFetchAll, /*batch_invariant=*/true);
  Caller caller = Join();
  for (int call = 0; call < 2; ++call) {
    Ask(caller, 0, {31, 0, 9, 7}, /*rounds=*/5);
    for (int32_t round = 0;
         const Picks& experts : {Picks{}, Picks{0, 7}, Picks{9}, Picks{}, Picks{31}}) {
      EXPECT_EQ(Read(caller, round), experts);
      caller.Pass(++round);
    }
    Settle();
  }
  const CacheCounts::Layer counts = dispatcher->Counts().layers[0];
  EXPECT_EQ(counts.fetched, 4);
  EXPECT_EQ(counts.hits, 4);

  Ask(caller, 0, {0}, /*rounds=*/2);
  Settle();
  EXPECT_TRUE(caller.mailbox->closed());
}

TEST_F(Dispatching, BatchInvariantCallsWaitForSlotsButTheQueueNeverDoes) {
  Start(layer::LeastSlots(kExperts), kFetchAll, /*batch_invariant=*/true);
  const Picks all = Range(0, kExperts);
  Caller stopped = Join(), waiting = Join(), queue = Join();
  queue.mailbox->blocks_queue = true;
  Ask(stopped, 0, all, EXPERTD_MAX_ROUNDS);
  Ask(waiting, 1, all, EXPERTD_MAX_ROUNDS);
  Settle();
  EXPECT_TRUE(stopped.Granted(1));
  EXPECT_FALSE(waiting.Granted(1));
  const auto expect_all_fetched = [&](const Outcome& outcome) {
    EXPECT_EQ(outcome.fetched, all);
    EXPECT_FALSE(outcome.has_sums);
  };
  expect_all_fetched(Call(queue, 2, all, EXPERTD_MAX_ROUNDS));
  EXPECT_EQ(Read(stopped, 1), Range(0, 4));
  stopped.mailbox->Close();
  expect_all_fetched(Finish(waiting));
}

}  // namespace
}  // namespace expertd::service
