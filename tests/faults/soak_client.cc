// usage: soak_client ADDRESS SEED good|rogue REPORT
// Calls until it is killed. A good one exits with status 1 at a wrong result or an error. A rogue
// one rewrites its tensors and its ring while its calls run, and has short timeouts.
//
// At SIGUSR1 it forks, and the child adds its process id to the file REPORT. At SIGTERM the child
// exits, with status 1 if a region that it inherited has lost its contents.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <random>
#include <span>
#include <thread>

#include "absl/strings/numbers.h"
#include "expertd/client.h"

namespace expertd::test {
namespace {

constexpr int64_t kRows = 3, kHidden = 64, kTopK = 2, kExperts = 8, kLayers = 3;

struct Shared {
  int32_t ids[kRows * kTopK];
  float weights[kRows * kTopK];
  uint16_t x[kRows * kHidden];
  float out[kRows * kHidden];
};

constexpr size_t kEntryOffset = 192 + (64 << 10);

// Maps the client's ring over `alias` too, since the client unmaps a ring that has ended.
void AliasRing(char* alias) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    char* const base = reinterpret_cast<char*>(std::stoull(line, nullptr, 16));
    if (line.find("expertd-ring") == std::string::npos || base == alias) continue;
    mremap(base, 0, 2 * kEntryOffset, MREMAP_MAYMOVE | MREMAP_FIXED, alias);
    return;
  }
}

[[noreturn]] __attribute__((no_sanitize("thread"))) void Scribble(Shared& shared, uint32_t seed) {
  char* const ring = static_cast<char*>(
      mmap(nullptr, 2 * kEntryOffset, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  const std::span<char> targets[] = {{ring, 136},
                                     {ring + kEntryOffset, 192},
                                     {reinterpret_cast<char*>(&shared), sizeof shared},
                                     {reinterpret_cast<char*>(shared.ids), sizeof shared.ids}};
  std::mt19937 random(seed);
  for (int64_t turn = 0;; ++turn) {
    if (turn % 200 == 0) AliasRing(ring);
    const std::span<char> target = targets[random() % std::size(targets)];
    target[random() % target.size()] = static_cast<char>(random() % 2 ? random() : 0);
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

volatile std::sig_atomic_t fork_wanted = 0;

// The parent releases the region at once.
absl::Status ForkWatcher(const Client& client, const char* report) {
  const absl::StatusOr<Region> region = client.CreateRegion({.bytes = 1 << 16});
  if (!region.ok()) return region.status();
  const std::span bytes(static_cast<char*>(region->data()), region->bytes());
  std::ranges::fill(bytes, 'x');
  if (fork() != 0) return absl::OkStatus();
  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGTERM);
  sigprocmask(SIG_BLOCK, &stop, nullptr);
  std::ofstream(report, std::ios::app) << getpid() << '\n';
  const timespec patience = {.tv_sec = 3600};
  while (sigtimedwait(&stop, nullptr, &patience) < 0 && errno == EINTR) continue;
  _exit(std::ranges::count(bytes, 'x') == std::ssize(bytes) ? 0 : 1);
}

absl::Status Run(const std::string& address, uint32_t seed, bool rogue, const char* report) {
  const absl::StatusOr<Client> client = Client::Connect({address});
  if (!client.ok()) return client.status();
  const absl::StatusOr<Region> region = client->CreateRegion({.bytes = sizeof(Shared)});
  if (!region.ok()) return region.status();
  Shared& shared = *static_cast<Shared*>(region->data());
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  for (uint16_t& value : shared.x) value = std::bit_cast<uint32_t>(normal(random)) >> 16;
  if (rogue) std::thread(Scribble, std::ref(shared), seed).detach();

  FusedMoeArgs args = {
      .x = region->View(DType::kBf16, {kRows, kHidden}, offsetof(Shared, x)),
      .topk_weights = region->View(DType::kF32, {kRows, kTopK}, offsetof(Shared, weights)),
      .topk_ids = region->View(DType::kI32, {kRows, kTopK}, offsetof(Shared, ids)),
      .out = region->View(DType::kF32, {kRows, kHidden}, offsetof(Shared, out))};
  std::vector<float> alone[kLayers];
  for (int64_t call = 0;; ++call) {
    if (fork_wanted != 0) {
      fork_wanted = 0;
      if (absl::Status forked = ForkWatcher(*client, report); !forked.ok()) return forked;
    }
    // The first pass is unmerged, and later ones must give multiples of its results.
    const bool first = call < kLayers;
    const float scale = first ? 1 : 1 + random() % 8;
    for (int i = 0; i < kRows * kTopK; ++i) {
      shared.ids[i] = (seed + 3 * i) % kExperts;
      shared.weights[i] = scale;
    }
    args.experts = LayerRef{.layer = call % kLayers};
    CallOptions options = {.merge = !first};
    if (random() % 100 == 0) options.door = random() % 2 ? Door::kUnary : Door::kStream;
    if (rogue) options.timeout = absl::Microseconds(1 + random() % 20'000);
    const Client::Result result = client->FusedMoe(args, options);
    if (rogue) continue;
    if (!result.ok()) return result.status();
    std::vector<float>& expected = alone[call % kLayers];
    if (first) expected.assign(std::begin(shared.out), std::end(shared.out));
    double error = 0, norm = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      error += std::pow(shared.out[i] / scale - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
    if (!(std::sqrt(error / norm) < 1e-2)) return absl::DataLossError("a result is wrong");
  }
}

}  // namespace
}  // namespace expertd::test

int main(int argc, char** argv) {
  uint32_t seed = 0;
  if (argc != 5 || !absl::SimpleAtoi(argv[2], &seed)) return 2;
  // The test starts it with the signal blocked, so that an early one waits for the handler.
  std::signal(SIGUSR1, [](int) { expertd::test::fork_wanted = 1; });
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  const absl::Status status =
      expertd::test::Run(argv[1], seed, std::string_view(argv[3]) == "rogue", argv[4]);
  std::fprintf(stderr, "%s client %s: %s\n", argv[3], argv[2], status.ToString().c_str());
  return 1;
}
