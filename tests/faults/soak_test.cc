// Many clients at once: some are hostile, some are paused, and all are killed at random, the good
// ones just after they have forked. EXPERTD_LARGE_CASES makes it ten times as long.

#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <fstream>
#include <iterator>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/service/harness.h"
#include "tests/support/checkpoint.h"

namespace expertd::test {
namespace {

constexpr int kClients = 32;
constexpr int kPausedClients = 4;  // The first slots, so one of them is a rogue.
constexpr int kKeepaliveSeconds = 3;
// A ping is due within one period, and may then go unanswered for two.
constexpr absl::Duration kPastKeepalive = absl::Seconds(3 * kKeepaliveSeconds + 1);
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

// How much is merged depends on the machine's load, so the soak waits for both counts.
struct Progress {
  explicit Progress(const TestDaemon& daemon)
      : calls(Sum(daemon, "expertd_batch_calls_count")),
        companions(Sum(daemon, "expertd_batch_calls_sum") -
                   Sum(daemon, "expertd_batch_calls_count")) {}

  double calls;
  double companions;  // Summed over the calls: the others in each one's batch.
};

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

// The clients' processes, and the children that they have forked. All end with it.
class Crowd {
 public:
  Crowd(const TestDaemon& daemon, uint32_t seed) : daemon_(daemon), random_(seed) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);  // So that it can wait for the children too.
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    for (int slot = 0; slot < kClients; ++slot) Start(slot);
  }

  ~Crowd() {
    std::ranges::for_each(clients_, Kill);
    // The test's own client has the one lease that may be left.
    EXPECT_TRUE(Eventually([&] { return daemon_.Used("leases") == 1; }));
    for (const pid_t child : Children()) {
      kill(child, SIGTERM);
      EXPECT_EQ(WaitFor(child), 0) << "a forked child's region has changed";
    }
    prctl(PR_SET_CHILD_SUBREAPER, 0);
  }

  void SignalPausedOnes(int signal) const {
    for (int slot = 0; slot < kPausedClients; ++slot) kill(clients_[slot], signal);
  }

  void ReplaceOne() {
    const int slot = kPausedClients + random_() % (kClients - kPausedClients);
    if (!IsRogue(slot)) {
      const size_t children = Children().size();
      kill(clients_[slot], SIGUSR1);
      EXPECT_TRUE(Eventually([&] { return Children().size() > children; }));
    }
    Kill(clients_[slot]);
    Start(slot);
  }

 private:
  static bool IsRogue(int slot) { return slot % 4 == 0; }

  // A client that has exited by itself has met an error or a wrong result.
  static void Kill(pid_t pid) {
    kill(pid, SIGKILL);
    const int status = WaitFor(pid);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << status;
  }

  void Start(int slot) {
    clients_[slot] = Spawn({SiblingExecutable("soak_client"), daemon_.process.address(),
                            absl::StrCat(random_() % 1000), IsRogue(slot) ? "rogue" : "good",
                            folder_.path() / "children"});
  }

  std::vector<pid_t> Children() const {
    std::ifstream report(folder_.path() / "children");
    return {std::istream_iterator<pid_t>(report), {}};
  }

  const TestDaemon& daemon_;
  const TempDir folder_;
  std::mt19937 random_;
  std::array<pid_t, kClients> clients_{};
};

struct SoakOptions {
  int64_t calls;
  int kills;
  absl::Duration pause;  // At least. It begins after the first kill, and ends before the last two.
};

// Returns the footprint once the clients have gone, or a minute later.
Footprint Soak(const TestDaemon& daemon, const SoakOptions& options) {
  const Footprint before(daemon);
  {
    Crowd crowd(daemon, options.kills);
    EXPECT_TRUE(Eventually([&] { return daemon.Used("regions") == kClients; }));
    absl::Time resume;
    for (int killed = 1; killed <= options.kills && !testing::Test::HasFailure(); ++killed) {
      const Progress from(daemon);
      const double step = 1.0 * options.calls / options.kills;
      EXPECT_TRUE(Eventually([&] {
        absl::SleepFor(absl::Milliseconds(20));
        const Progress now(daemon);
        return now.calls >= from.calls + step && now.companions >= from.companions + step;
      }));
      crowd.ReplaceOne();
      if (killed == 1) {
        crowd.SignalPausedOnes(SIGSTOP);
        resume = absl::Now() + options.pause;
      } else if (killed == options.kills - 2) {
        absl::SleepFor(resume - absl::Now());
        crowd.SignalPausedOnes(SIGCONT);
      }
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
  const TestDaemon daemon({.devices = "cpu",
                           .model = model.path(),
                           .flags = {absl::StrCat("--keepalive_seconds=", kKeepaliveSeconds)}});
  // The allocator keeps what a first crowd of clients took.
  const Footprint warm = Soak(daemon, {.calls = 20'000, .kills = 4});
  const Footprint last =
      Soak(daemon, {.calls = 100'000 * scale, .kills = 20 * scale, .pause = kPastKeepalive});
  std::cout << Sum(daemon, "expertd_batch_calls_count") << " calls ran, and "
            << Sum(daemon, "expertd_errors_total") << " failed. The heap went from "
            << warm.heap_kib << " to " << last.heap_kib << " KiB.\n";
  EXPECT_GT(Sum(daemon, "expertd_errors_total"), 0);
  if (kSanitized) return;  // They hold freed memory back.
  EXPECT_LT(last.heap_kib, warm.heap_kib + (16 << 10));
}

}  // namespace
}  // namespace expertd::test
