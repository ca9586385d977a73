// A sharded call beside its slowest shard's own, and inline tensors beside a raw gRPC echo, all
// over TCP on loopback. docs/performance.md gives the method.
//
// usage: bench_shards [SHARDS[xCORES]...] [--rounds=N] [--mib=N,...] [--tokens=N,...]

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <future>
#include <random>
#include <span>
#include <stdexcept>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "expertd/client.h"
#include "expertd/daemon.h"
#include "kernels/abi/base/half.h"
#include "tests/bench/native/echo.h"
#include "tests/support/checkpoint.h"
#include "tests/support/files.h"

ABSL_FLAG(uint16_t, rounds, 41, "Each figure is the median of so many");
ABSL_FLAG(std::vector<std::string>, mib, std::vector<std::string>({"1", "4", "16", "64"}),
          "Sizes of the inline tensors");
ABSL_FLAG(std::vector<std::string>, tokens, std::vector<std::string>({"1", "16", "256", "2048"}),
          "Sizes of the sharded calls");

namespace expertd::test {
namespace {

constexpr MoeShape kShape = kQwen3Shape30B;

template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

int64_t Number(const std::string& word, int64_t least) {
  int64_t number = 0;
  if (absl::SimpleAtoi(word, &number) && number >= least) return number;
  throw std::runtime_error(absl::StrFormat("%s is not a number from %d up", word, least));
}

int Rounds() { return std::max<int>(1, absl::GetFlag(FLAGS_rounds)); }

double Seconds(const std::function<void()>& work) {
  const absl::Time began = absl::Now();
  work();
  return absl::ToDoubleSeconds(absl::Now() - began);
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// N shards with C cores each. Without C, they share all the cores out.
struct Layout {
  explicit Layout(const std::string& word) {
    sched_getaffinity(0, sizeof all, &all);
    const std::pair<std::string, std::string> parts = absl::StrSplit(word, absl::MaxSplits('x', 1));
    shards = Number(parts.first, 1);
    cores = parts.second.empty() ? CPU_COUNT(&all) / shards : Number(parts.second, 1);
    if (cores == 0 || cores > CPU_COUNT(&all) / shards) {
      throw std::runtime_error(absl::StrFormat("%s needs over %d cores", word, CPU_COUNT(&all)));
    }
  }

  // Binds this thread, and so what it starts, to the cores from `begin` up to `end`.
  void Bind(int64_t begin, int64_t end) const {
    cpu_set_t own;
    CPU_ZERO(&own);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &all)) continue;
      if (seen >= begin && seen < end) CPU_SET(cpu, &own);
      ++seen;
    }
    sched_setaffinity(0, sizeof own, &own);
  }

  Daemon Launch(const std::string& model, int64_t index) const {
    LaunchOptions options = {
        .devices = "cpu",
        .model = model,
        .listen = {"127.0.0.1:0"},
        .flags = {absl::StrFormat("--shard=%d/%d", index, shards), "--log_level=warning"}};
    // A daemon that spun would take the core from a client that has none of its own.
    if (shards * cores == CPU_COUNT(&all)) options.flags.emplace_back("--spin_us=0");
    Bind(index * cores, (index + 1) * cores);
    Daemon daemon = OrThrow(Daemon::Launch(options));
    Bind(0, CPU_SETSIZE);
    return daemon;
  }

  cpu_set_t all;
  int64_t shards;
  int64_t cores;
};

void TimeInlineTensors(Echo& echo) {
  if (absl::GetFlag(FLAGS_mib).empty()) return;
  const Daemon daemon = Layout("1").Launch("", 0);
  const Client client = OrThrow(Client::Connect({daemon.addresses().back()}));
  absl::PrintF("%8s%14s%14s%8s\n", "MiB", "echo GB/s", "MoeSum GB/s", "share");
  for (const std::string& word : absl::GetFlag(FLAGS_mib)) {
    const int64_t mib = Number(word, 1);
    const std::string in(mib << 20, '\x3c');
    std::string out(in.size(), '\0');
    const int64_t rows = std::ssize(in) / (2 * kShape.hidden);
    const MoeSumArgs args = {.x = Tensor::Host(in.data(), DType::kBf16, {rows, 1, kShape.hidden}),
                             .out = Tensor::Host(out.data(), DType::kBf16, {rows, kShape.hidden})};
    std::vector<double> raw, ours, shares;
    for (int round = 0; round < Rounds(); ++round) {
      raw.push_back(Seconds([&] { echo.Call(in); }));
      ours.push_back(Seconds([&] { OrThrow(client.MoeSum(args)); }));
      shares.push_back(raw.back() / ours.back());
    }
    if (out != in) throw std::runtime_error("the sum is wrong");
    const double gigabytes = 2e-9 * in.size();
    absl::PrintF("%8d%14.2f%14.2f%7.0f%%\n", mib, gigabytes / Median(raw), gigabytes / Median(ours),
                 100 * Median(shares));
  }
}

// Random tokens, with room for their routing and their result.
struct Batch {
  Batch(int64_t count, std::mt19937& random) : tokens(count) {
    std::normal_distribution<float> normal;
    for (uint16_t& bits : x) bits = FloatToBf16(normal(random));
  }

  MoeLayerArgs Layer() {
    return {.x = Tensor::Host(x.data(), DType::kBf16, {tokens, kShape.hidden}),
            .out = Tensor::Host(out.data(), DType::kF32, {tokens, kShape.hidden}),
            .topk_weights = Tensor::Host(weights.data(), DType::kF32, {tokens, kShape.top_k}),
            .topk_ids = Tensor::Host(ids.data(), DType::kI32, {tokens, kShape.top_k})};
  }

  int64_t tokens;
  std::vector<uint16_t> x = std::vector<uint16_t>(tokens * kShape.hidden);
  std::vector<float> out = std::vector<float>(x.size());
  std::vector<float> weights = std::vector<float>(tokens * kShape.top_k);
  std::vector<int32_t> ids = std::vector<int32_t>(weights.size());
};

// Each shard's own call on a batch that has been routed.
class OwnCalls {
 public:
  OwnCalls(const std::vector<Client>& clients, const Batch& batch)
      : clients_(clients), shares_(clients.size()) {
    for (int64_t token = 0; token < batch.tokens; ++token) {
      const auto ids = std::span(batch.ids).subspan(token * kShape.top_k, kShape.top_k);
      for (int64_t index = 0; index < std::ssize(clients); ++index) {
        const auto held = [&](int32_t id) {
          return id >= kShape.experts * index / std::ssize(clients) &&
                 id < kShape.experts * (index + 1) / std::ssize(clients);
        };
        if (std::ranges::any_of(ids, held)) shares_[index].Add(batch, token);
      }
    }
  }

  // The slowest one's seconds. With `std::launch::async` they run at once, and else in turn.
  double Slowest(std::launch how) {
    std::vector<std::future<double>> calls(clients_.size());
    for (size_t i = 0; i < calls.size(); ++i) calls[i] = std::async(how, &OwnCalls::Time, this, i);
    double slowest = 0;
    for (std::future<double>& call : calls) slowest = std::max(slowest, call.get());
    return slowest;
  }

  void CheckSum(std::vector<float> sum) const {
    for (const Share& share : shares_) {
      for (int64_t i = 0; i < std::ssize(share.out); ++i)
        sum[share.tokens[i / kShape.hidden] * kShape.hidden + i % kShape.hidden] -= share.out[i];
    }
    if (!std::ranges::all_of(sum, [](float error) { return std::abs(error) < 1e-4; }))
      throw std::runtime_error("the sum is wrong");
  }

 private:
  // The tokens that chose one of a shard's experts.
  struct Share {
    void Add(const Batch& batch, int64_t token) {
      const auto append = [token](auto& to, const auto& from, int64_t width) {
        to.insert(to.end(), from.begin() + token * width, from.begin() + (token + 1) * width);
      };
      tokens.push_back(token);
      append(x, batch.x, kShape.hidden);
      append(weights, batch.weights, kShape.top_k);
      append(ids, batch.ids, kShape.top_k);
      out.resize(x.size());
    }

    std::vector<int64_t> tokens;
    std::vector<uint16_t> x;
    std::vector<float> weights, out;
    std::vector<int32_t> ids;
  };

  double Time(int64_t index) {
    Share& share = shares_[index];
    const int64_t tokens = std::ssize(share.tokens);
    if (tokens == 0) return 0;
    const MoeLayerArgs own = {
        .layer = {.shard = Shard{index, std::ssize(clients_)}},
        .x = Tensor::Host(share.x.data(), DType::kBf16, {tokens, kShape.hidden}),
        .out = Tensor::Host(share.out.data(), DType::kF32, {tokens, kShape.hidden}),
        .given_weights = Tensor::Host(share.weights.data(), DType::kF32, {tokens, kShape.top_k}),
        .given_ids = Tensor::Host(share.ids.data(), DType::kI32, {tokens, kShape.top_k})};
    return Seconds([&] { OrThrow(clients_[index].MoeLayer(own)); });
  }

  const std::vector<Client>& clients_;
  std::vector<Share> shares_;
};

void TimeShards(const TempDir& model, const Layout& layout) {
  std::vector<Daemon> daemons;
  std::vector<std::string> addresses;
  std::vector<Client> clients;
  for (int64_t index = 0; index < layout.shards; ++index) {
    addresses.push_back(
        daemons.emplace_back(layout.Launch(model.path(), index)).addresses().back());
    clients.push_back(OrThrow(Client::Connect({.address = addresses.back(), .alone = true})));
  }
  const Client all = OrThrow(Client::Connect({absl::StrJoin(addresses, ",")}));
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const std::string& word : absl::GetFlag(FLAGS_tokens)) {
    const int64_t tokens = Number(word, 1);
    std::vector<double> sharded, alone, together, over_alone, over_together;
    for (int round = 0; round < Rounds(); ++round) {
      Batch batch(tokens, random);
      const MoeLayerArgs args = batch.Layer();
      sharded.push_back(Seconds([&] { OrThrow(all.MoeLayer(args)); }));
      OwnCalls own(clients, batch);
      alone.push_back(own.Slowest(std::launch::deferred));
      together.push_back(own.Slowest(std::launch::async));
      own.CheckSum(batch.out);
      over_alone.push_back(sharded.back() / alone.back());
      over_together.push_back(sharded.back() / together.back());
    }
    absl::PrintF("%6d%7d%8d%12.2f%10.2f%7.2f%13.2f%7.2f\n", layout.shards, layout.cores, tokens,
                 1e3 * Median(sharded), 1e3 * Median(alone), Median(over_alone),
                 1e3 * Median(together), Median(over_together));
  }
}

void Run(const std::vector<std::string>& words) {
  std::vector<Layout> layouts(words.begin(), words.end());
  if (layouts.empty()) layouts.emplace_back("2");
  Echo echo;
  TimeInlineTensors(echo);
  if (absl::GetFlag(FLAGS_tokens).empty()) return;
  const TempDir model;
  WriteCheckpoint(model.path(), Qwen3Moe(kShape));
  absl::PrintF("\nshards  cores  tokens  sharded ms  alone ms  ratio  together ms  ratio\n");
  for (const Layout& layout : layouts) TimeShards(model, layout);
}

}  // namespace
}  // namespace expertd::test

int main(int argc, char** argv) try {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  expertd::test::Run({words.begin() + 1, words.end()});
} catch (const std::exception& error) {
  absl::FPrintF(stderr, "bench_shards: %s\n", error.what());
  return 1;
}
