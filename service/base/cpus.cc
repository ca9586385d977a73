#include "service/base/cpus.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <map>
#include <string>
#include <thread>

#include "service/base/cgroups.h"

namespace expertd::service {
namespace {

// A task that a core this many times slower has begun holds up the others for longer than it saves.
constexpr int kMostSlowdown = 3;

// A thread over the quota would have all of them throttled, so a part of a CPU counts for nothing.
int64_t WholeCpusOfQuota(const Cgroup& cgroup) {
  int64_t quota = 0, period = 0;
  if (cgroup.v1) {
    std::ifstream(cgroup.folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup.folder / "cpu.cfs_period_us") >> period;
  } else {
    std::ifstream(cgroup.folder / "cpu.max") >> quota >> period;
  }
  return quota > 0 && period > 0 ? quota / period : INT64_MAX;
}

int64_t CountFastCores(const cpu_set_t& allowed, const std::filesystem::path& root) {
  std::map<std::string, int> capacities;  // By a core's list of CPUs. 0 where Linux states none.
  int most = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::string core = std::to_string(cpu);
    const std::filesystem::path folder = root / ("sys/devices/system/cpu/cpu" + core);
    std::ifstream(folder / "topology/thread_siblings_list") >> core;
    std::ifstream(folder / "cpu_capacity") >> capacities[core];
    most = std::max(most, capacities[core]);
  }
  return std::ranges::count_if(
      capacities, [most](const auto& core) { return core.second * kMostSlowdown >= most; });
}

}  // namespace

int DefaultThreads(int spinners, const cpu_set_t& allowed, const std::filesystem::path& root) {
  int64_t cpus = CPU_COUNT(&allowed);
  for (const Cgroup& cgroup : EnclosingCgroups("cpu", root))
    cpus = std::min(cpus, WholeCpusOfQuota(cgroup));
  return std::max<int64_t>(std::min(CountFastCores(allowed, root), cpus - spinners), 1);
}

int DefaultThreads(int spinners) {
  cpu_set_t allowed = {};
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {  // There are more CPUs than it holds.
    for (unsigned cpu = 0; cpu < std::thread::hardware_concurrency(); ++cpu) CPU_SET(cpu, &allowed);
  }
  return DefaultThreads(spinners, allowed, "/");
}

}  // namespace expertd::service
