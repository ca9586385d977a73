// Many clients at once, some hostile, all killed at random. EXPERTD_LARGE_CASES makes it ten times
// as long.

#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/service/harness.h"
#include "tests/support/checkpoint.h"

namespace expertd::test {
namespace {

constexpr int kClients = 32;
#ifdef EXPERTD_SANITIZED
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

double Sum(const TestDaemon& daemon, const std::string& metric) {
  double sum = 0;
  for (const MetricSample& sample : Must(daemon.client.GetMetrics())) {
    if (sample.name == metric) sum += sample.value;
  }
  return sum;
}

struct Footprint {
  explicit Footprint(const TestDaemon& daemon)
      : resources(Sum(daemon, "expertd_resource_used")), mappings(daemon.MappedRegions("memfd:")) {
    const std::filesystem::path process = absl::StrCat("/proc/", daemon.process.pid());
    for (const auto& entry : std::filesystem::directory_iterator(process / "fd")) {
      std::error_code closed;
      // A sanitizer keeps pipes to the symboliser that it has started.
      descriptors += !kSanitized || !entry.is_fifo(closed);
    }
    std::ifstream status(process / "status");
    for (std::string word; status >> word && word != "RssAnon:";) continue;
    status >> heap_kib;
  }

  double resources;
  int mappings;
  int64_t descriptors = 0;
  int64_t heap_kib = 0;
};

// Returns the footprint once the clients have gone, or a minute later.
Footprint Soak(const TestDaemon& daemon, int64_t calls, int kills) {
  const Footprint before(daemon);
  std::mt19937 random(kills);
  const auto start = [&](int slot) {
    return Spawn({SiblingExecutable("soak_client"), daemon.process.address(),
                  absl::StrCat(random() % 1000), slot % 4 == 0 ? "rogue" : "good"});
  };
  const auto end = [](pid_t pid) {
    kill(pid, SIGKILL);
    const int status = WaitFor(pid);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << status;
  };
  {
    std::vector<pid_t> clients(kClients);
    for (int slot = 0; slot < kClients; ++slot) clients[slot] = start(slot);
    const absl::Cleanup end_all = [&] { std::ranges::for_each(clients, end); };
    const double first = Sum(daemon, "expertd_batch_calls_count");
    for (int killed = 1; killed <= kills && !testing::Test::HasFailure(); ++killed) {
      EXPECT_TRUE(Eventually([&] {
        absl::SleepFor(absl::Milliseconds(20));
        return Sum(daemon, "expertd_batch_calls_count") - first >= 1.0 * calls * killed / kills;
      }));
      const int slot = random() % kClients;
      end(clients[slot]);
      clients[slot] = start(slot);
    }
  }
  Footprint now = before;
  Eventually([&] {
    now = Footprint(daemon);
    return now.resources == before.resources && now.mappings == before.mappings &&
           now.descriptors <= before.descriptors;
  });
  EXPECT_EQ(now.resources, before.resources);
  EXPECT_EQ(now.mappings, before.mappings);
  EXPECT_LE(now.descriptors, before.descriptors);
  return now;
}

TEST(Soak, GoodClientsGetRightResultsAndNothingLeaks) {
  const int scale = std::getenv("EXPERTD_LARGE_CASES") == nullptr ? 1 : 10;
  const TempDir model;
  WriteCheckpoint(model.path(), Qwen3Moe({.layers = 3}));
  const TestDaemon daemon({.devices = "cpu", .model = model.path()});
  // The allocator keeps what a first crowd of clients took.
  const Footprint warm = Soak(daemon, 20'000, 4);
  const Footprint last = Soak(daemon, 100'000 * scale, 20 * scale);
  std::cout << Sum(daemon, "expertd_batch_calls_count") << " calls ran, and "
            << Sum(daemon, "expertd_errors_total") << " failed. The heap went from "
            << warm.heap_kib << " to " << last.heap_kib << " KiB.\n";
  EXPECT_GT(Sum(daemon, "expertd_errors_total"), 0);
  EXPECT_GT(Sum(daemon, "expertd_batch_calls_sum"), 2 * Sum(daemon, "expertd_batch_calls_count"));
  if (kSanitized) return;  // They hold freed memory back.
  EXPECT_LT(last.heap_kib, warm.heap_kib + (16 << 10));
}

}  // namespace
}  // namespace expertd::test
