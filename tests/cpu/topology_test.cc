// Threads on machines that the test makes up: with SMT, unequal cores and quotas.

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <numeric>
#include <string>
#include <tuple>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cpu/moe/panel_queue.h"
#include "service/base/cpus.h"
#include "tests/support/files.h"

namespace expertd::cpu {
namespace {

class Topology : public testing::Test {
 protected:
  // Siblings have consecutive numbers.
  void AddCores(int cores, int cpus_each, int capacity = 0) {
    for (int core = 0; core < cores; ++core, cpus_ += cpus_each) {
      std::string siblings = std::to_string(cpus_);
      if (cpus_each > 1) siblings += "-" + std::to_string(cpus_ + cpus_each - 1);
      for (int cpu = cpus_; cpu < cpus_ + cpus_each; ++cpu) {
        const std::string folder = "sys/devices/system/cpu/cpu" + std::to_string(cpu);
        Write(folder + "/topology/thread_siblings_list", siblings);
        if (capacity > 0) Write(folder + "/cpu_capacity", std::to_string(capacity));
      }
    }
  }

  void Write(const std::string& path, const std::string& line) const {
    std::filesystem::create_directories((root_.path() / path).parent_path());
    test::WriteFile(root_.path() / path, line + "\n");
  }

  // Of the CPU device, and of the caches' pool. The mask has every `step`th CPU of `cpus`.
  std::vector<int> Threads(Range cpus, int step = 1) const {
    cpu_set_t allowed = {};
    for (int64_t cpu = cpus.begin; cpu < cpus.end; cpu += step) CPU_SET(cpu, &allowed);
    return {service::DefaultThreads(0, allowed, root_.path()),
            service::DefaultThreads(2, allowed, root_.path())};
  }

 private:
  const test::TempDir root_;
  int cpus_ = 0;
};

TEST_F(Topology, WithoutOneEveryCpuIsACore) {
  EXPECT_EQ(Threads({0, 16}), (std::vector{16, 14}));
  EXPECT_EQ(Threads({0, 2}), (std::vector{2, 1}));
}

TEST_F(Topology, SmtSiblingsAreLeftToThoseThatSpin) {
  AddCores(8, 2);
  EXPECT_EQ(Threads({0, 16}), (std::vector{8, 8}));
  EXPECT_EQ(Threads({0, 16}, /*step=*/2), (std::vector{8, 6}));
  EXPECT_EQ(Threads({1, 5}), (std::vector{3, 2}));
}

TEST_F(Topology, EfficientCoresCountUnlessTheyAreFarSlower) {
  AddCores(6, 2, 1024);
  AddCores(8, 1, 600);
  AddCores(2, 1, 280);
  EXPECT_EQ(Threads({0, 22}), (std::vector{14, 14}));
  EXPECT_EQ(Threads({12, 22}), (std::vector{10, 8}));
}

TEST_F(Topology, TheTightestQuotaBoundsAllThreads) {
  AddCores(8, 2);
  Write("proc/self/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/docker\n0::/pod/daemon");
  Write("sys/fs/cgroup/pod/daemon/cpu.max", "max 100000");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(Threads({0, 16}), (std::vector{8, 8}));
  Write("sys/fs/cgroup/pod/cpu.max", "650000 100000");
  EXPECT_EQ(Threads({0, 16}), (std::vector{6, 4}));
  Write("sys/fs/cgroup/cpu/docker/cpu.cfs_quota_us", "25000");
  Write("sys/fs/cgroup/cpu/docker/cpu.cfs_period_us", "50000");
  EXPECT_EQ(Threads({0, 16}), (std::vector{1, 1}));
}

// The sizes of the runs in which threads claim the panels of experts that have one row each, in
// order. They do not depend on who claims them.
std::vector<int64_t> RunSizes(int threads, int experts, int64_t panels) {
  ThreadPool pool({{{}, threads}});
  alignas(256) char scratch[8192];
  BumpAllocator allocator(scratch);
  const SlotSort sort(allocator, experts, experts);
  std::iota(sort.bucket, sort.bucket + experts, 0);
  sort.Sort(experts);
  PanelQueue queue(allocator, pool, experts, experts);
  queue.Fill(sort);
  std::mutex mutex;
  std::vector<std::tuple<const Block*, int64_t, int64_t>> runs;
  queue.ForEachRun(pool,
                   {.depth = 2048, .columns = 16, .panels = panels, .shares = {{{0, panels}}}},
                   [&](const Block& block, Range run, int /*thread*/) {
                     const std::lock_guard lock(mutex);
                     runs.emplace_back(&block, run.begin, run.size());
                   });
  std::ranges::sort(runs);
  std::vector<int64_t> sizes(runs.size());
  std::ranges::transform(runs, sizes.begin(), [](const auto& run) { return std::get<2>(run); });
  return sizes;
}

// One token of Qwen3-30B on AVX2's panels, by a simulated clock.
TEST(UnequalCores, EndTogether) {
  constexpr int kExperts = 8, kPanels = 96;
  for (const double slow : {0.6, 1.0 / 3}) {
    std::vector<double> speeds(6, slow), free_at(14);
    speeds.resize(free_at.size(), 1);
    for (const int64_t size : RunSizes(speeds.size(), kExperts, kPanels)) {
      const auto next = std::ranges::min_element(free_at);
      *next += size / speeds[next - free_at.begin()];
    }
    const double ideal = kExperts * kPanels / std::reduce(speeds.begin(), speeds.end());
    EXPECT_LT(std::ranges::max(free_at), 1.05 * ideal) << slow;
  }
}

}  // namespace
}  // namespace expertd::cpu
