#include "kernels/cpu/runtime/host.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <thread>
#include <vector>

#include "kernels/abi/base/support.h"

namespace expertd::cpu {
namespace {

// The rest of the file's first line that starts with `prefix`, or nothing.
std::string LineAfter(const std::string& path, std::string_view prefix) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(prefix)) return line.substr(prefix.size());
  }
  return "";
}

// The number on that line, or 0 if there is none.
int64_t NumberAfter(const std::string& path, std::string_view prefix = "") {
  return std::strtoll(LineAfter(path, prefix).c_str(), nullptr, 10);
}

// The process's cgroup and its ancestors, since a limit on any of them applies.
std::vector<std::string> CgroupFolders() {
  std::vector<std::string> folders;
  const std::string path = LineAfter("/proc/self/cgroup", "0::") + "/";
  for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
    folders.push_back("/sys/fs/cgroup" + path.substr(0, end + 1));
  }
  return folders;
}

}  // namespace

cpu_set_t AllowedCpus() {
  cpu_set_t allowed = {};
  sched_getaffinity(0, sizeof allowed, &allowed);
  return allowed;
}

int UsableCpus() {
  const cpu_set_t allowed = AllowedCpus();
  int64_t cpus = CPU_COUNT(&allowed);
  if (cpus == 0) cpus = std::max<int>(1, std::thread::hardware_concurrency());
  const auto apply_quota = [&cpus](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cpus = std::min(cpus, CeilDiv(quota, period));
  };
  for (const std::string& folder : CgroupFolders()) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(folder + "cpu.max") >> quota >> period;
    apply_quota(quota, period);
  }
  // The quota of cgroup v1, as a container sees it.
  apply_quota(NumberAfter("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"),
              NumberAfter("/sys/fs/cgroup/cpu/cpu.cfs_period_us"));
  return cpus;
}

HostMemory ReadHostMemory() {
  return {static_cast<uint64_t>(NumberAfter("/proc/meminfo", "MemTotal:")) * 1024,
          static_cast<uint64_t>(NumberAfter("/proc/meminfo", "MemAvailable:")) * 1024};
}

std::string CpuModel() {
  const std::string model = LineAfter("/proc/cpuinfo", "model name\t: ");
  return model.empty() ? "CPU" : model;
}

}  // namespace expertd::cpu
