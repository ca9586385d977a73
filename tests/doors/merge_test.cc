// Calls of several clients in one batch.

#include <algorithm>
#include <bit>
#include <cmath>
#include <future>
#include <random>

#include "tests/service/harness.h"
#include "tests/support/checkpoint.h"

namespace expertd::test {
namespace {

using testing::HasSubstr;

constexpr int64_t kHidden = MoeShape().hidden;
constexpr int64_t kTopK = MoeShape().top_k;

// A client with inputs of its own, and what the daemon gives for them unmerged.
class Member {
 public:
  Member(const TestDaemon& daemon, int64_t tokens, Door door, bool skip_shared = false)
      : client(daemon.Connect()), tokens_(tokens), door_(door), skip_shared_(skip_shared) {
    std::mt19937 random(tokens);
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < tokens * kHidden; ++i) {
      x_.push_back(std::bit_cast<uint32_t>(normal(random)) >> 16);
    }
    for (const int64_t layer : {1, 2, 3}) {
      Must(Call(layer, {.merge = false}));
      alone_.push_back({out_, ids_});
    }
  }

  // Fails unless the result has the bits of the unmerged one.
  absl::StatusOr<int64_t> BatchCalls(int64_t layer, const CallOptions& options = {}) {
    const Client::Result report = Call(layer, options);
    if (!report.ok()) return report.status();
    const auto& [out, ids] = alone_[layer - 1];
    EXPECT_TRUE(out_ == out);
    EXPECT_EQ(ids_, ids);
    kernels = report->kernels;
    return report->batch_calls;
  }

  Client::Result CallWithBadId() {
    std::vector<int32_t> ids = ids_;
    ids.back() = 300;
    const std::vector<float> weights(ids.size(), 1);
    return client.FusedMoe(
        {.experts = LayerRef{.layer = 1},
         .x = Tensor::Host(x_.data(), DType::kBf16, {tokens_, kHidden}),
         .topk_weights = Tensor::Host(weights.data(), DType::kF32, {tokens_, kTopK}),
         .topk_ids = Tensor::Host(ids.data(), DType::kI32, {tokens_, kTopK}),
         .out = Tensor::Host(out_.data(), DType::kF32, {tokens_, kHidden})});
  }

  Client client;
  std::vector<std::string> kernels;  // Of the last BatchCalls.

 private:
  Client::Result Call(int64_t layer, CallOptions options) {
    out_.assign(tokens_ * kHidden, NAN);
    ids_.assign(tokens_ * kTopK, -1);
    options.report = true;
    options.door = door_;
    return client.MoeLayer({.layer = {.layer = layer},
                            .x = Tensor::Host(x_.data(), DType::kBf16, {tokens_, kHidden}),
                            .out = Tensor::Host(out_.data(), DType::kF32, {tokens_, kHidden}),
                            .topk_ids = Tensor::Host(ids_.data(), DType::kI32, {tokens_, kTopK}),
                            .skip_shared_experts = skip_shared_},
                           options);
  }

  const int64_t tokens_;
  const Door door_;
  const bool skip_shared_;
  std::vector<uint16_t> x_;
  std::vector<float> out_;
  std::vector<int32_t> ids_;
  std::vector<std::pair<std::vector<float>, std::vector<int32_t>>> alone_;
};

class Merging : public testing::Test {
 protected:
  void Start(const std::string& devices, std::vector<std::string> flags = {}) {
    const TempDir model;
    WriteCheckpoint(model.path(), DeepseekV3({.layers = 3}));
    daemon.emplace(
        LaunchOptions{.devices = devices, .model = model.path(), .flags = std::move(flags)});
    members.emplace_back(*daemon, 1, Door::kRing);
    members.emplace_back(*daemon, 5, Door::kStream, true);
    members.emplace_back(*daemon, 17, Door::kUnary);
    members.emplace_back(*daemon, 3, Door::kRing);
  }

  // Fills the GPU, so that calls queue up until Release.
  void Hold() {
    daemon->modules.Set("hold_wait");
    for (int i = 0; i < 2; ++i) {
      const int launches = daemon->modules.Count("launch");
      held.push_back(std::async([this] { return daemon->GoodCall(); }));
      ASSERT_TRUE(daemon->modules.Await("launch", launches + 1));
    }
  }

  void AwaitQueued(int calls) const {
    EXPECT_TRUE(Eventually([&] { return daemon->CallsInFlight() == calls + std::ssize(held); }));
    absl::SleepFor(absl::Milliseconds(300));  // From being admitted to being queued.
  }

  void Release(int queued) {
    AwaitQueued(queued);
    daemon->modules.Clear("hold_wait");
    for (auto& call : held) EXPECT_OK(call.get());
  }

  auto Begin(int member, int64_t layer = 1, const CallOptions& options = {}) {
    return std::async([=, this] { return members[member].BatchCalls(layer, options); });
  }

  std::optional<TestDaemon> daemon;
  std::vector<Member> members;
  std::vector<std::future<absl::Status>> held;
};

TEST_F(Merging, CallsThatWaitForTheSameExpertsShareTheirLaunches) {
  Start("mock:0");
  Hold();
  const int before = daemon->modules.Count("launch experts");
  std::array calls = {Begin(0), Begin(1), Begin(2), Begin(3)};
  Release(4);
  for (auto& call : calls) EXPECT_EQ(Must(call.get()), 4);
  // One for the shared experts, and one for the routed.
  EXPECT_EQ(daemon->modules.Count("launch experts") - before, 2);
}

TEST_F(Merging, CallKeepsTheArithmeticThatItHasAlone) {
  Start("mock:0");
  daemon->modules.Set("by_tokens");
  members.clear();
  for (const int64_t tokens : {1, 1, 5, 17, 20, 21})
    members.emplace_back(*daemon, tokens, Door::kUnary);
  Hold();
  std::array calls = {Begin(0), Begin(1), Begin(2), Begin(3), Begin(4), Begin(5)};
  Release(6);
  const std::pair<const char*, int> expected[] = {{"few", 1}, {"willing", 2}, {"coarse", 2}};
  for (int i = 0; i < 6; ++i) {
    const auto [kernel, batch_calls] = expected[i / 2];
    EXPECT_EQ(Must(calls[i].get()), batch_calls);
    EXPECT_EQ(members[i].kernels.back(), kernel);
  }
}

TEST_F(Merging, RouterOfAFewTokensIsOneKernelWhereTheDeviceHasIt) {
  Start("mock:0");
  for (const int index : {0, 1, 2}) {
    Member& member = members[index];
    const int joined = index != 2;  // That one has 17 tokens.
    daemon->modules.Clear("router");
    ASSERT_OK(member.BatchCalls(1));
    const int apart = member.kernels.size();
    daemon->modules.Set("router");
    ASSERT_OK(member.BatchCalls(1));
    EXPECT_EQ(std::ranges::count(member.kernels, "router"), joined);
    EXPECT_EQ(std::ssize(member.kernels), apart - joined);
  }
  EXPECT_EQ(daemon->modules.Count("launch router"), 2);
}

TEST_F(Merging, RoutersOfABatchShareOneLaunch) {
  Start("mock:0");
  daemon->modules.Set("router");
  Hold();
  const int before = daemon->modules.Count("launch experts");
  std::array calls = {Begin(0), Begin(1), Begin(2), Begin(3)};
  Release(4);
  for (auto& call : calls) EXPECT_EQ(Must(call.get()), 4);
  for (const int index : {0, 1, 2, 3}) {
    EXPECT_EQ(std::ranges::count(members[index].kernels, "router"), index != 2);
  }
  EXPECT_EQ(daemon->modules.Count("launch router"), 1);
  EXPECT_EQ(daemon->modules.Count("launch experts") - before, 2);
}

TEST_F(Merging, OtherLayersLongCallsAndThoseThatOptOutRunAlone) {
  Start("mock:0", {"--merge_max_tokens=16"});
  Hold();
  std::array calls = {Begin(0), Begin(1, 2), Begin(2), Begin(3, 1, {.merge = false})};
  Release(4);
  for (auto& call : calls) EXPECT_EQ(Must(call.get()), 1);
}

TEST_F(Merging, FlagTurnsItOff) {
  Start("mock:0", {"--nomerge"});
  Hold();
  std::array calls = {Begin(0), Begin(3)};
  Release(2);
  for (auto& call : calls) EXPECT_EQ(Must(call.get()), 1);
}

TEST_F(Merging, BadIdsATimeoutAndAnEndedLeaseFailAlone) {
  Start("mock:0");
  Member doomed(*daemon, 2, Door::kRing);
  Hold();
  auto bad = std::async([&] { return members[3].CallWithBadId(); });
  auto closed = std::async([&] { return doomed.BatchCalls(1); });
  auto late = Begin(1, 1, {.timeout = absl::Seconds(1)});
  std::array calls = {Begin(0), Begin(2)};
  AwaitQueued(5);
  EXPECT_THAT(late.get(), StatusIs(Code::kDeadlineExceeded, testing::_));
  doomed.client.Close();
  Release(5);
  EXPECT_THAT(closed.get(), StatusIs(Code::kFailedPrecondition, HasSubstr("closed")));
  EXPECT_THAT(bad.get(), StatusIs(Code::kInvalidArgument, HasSubstr("topk_ids[2,1] is 300")));
  for (auto& call : calls) EXPECT_EQ(Must(call.get()), 3);
}

TEST_F(Merging, ClientsThatWalkTheLayersGetTheirOwnResults) {
  for (const char* device : {"cpu", "mock:0"}) {
    members.clear();
    Start(device);
    std::atomic<int> merged = 0;
    const absl::Time deadline = absl::Now() + absl::Minutes(1);
    const auto walk = [&](int member) {
      for (int call = member; merged < 500 && absl::Now() < deadline; ++call) {
        merged += Must(members[member].BatchCalls(1 + call % 3)) > 1;
      }
    };
    for (auto& predictor : std::array{std::async(walk, 0), std::async(walk, 1), std::async(walk, 2),
                                      std::async(walk, 3)}) {
      predictor.wait();
    }
    EXPECT_GE(merged, 500);
  }
}

}  // namespace
}  // namespace expertd::test
