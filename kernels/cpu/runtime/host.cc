#include "kernels/cpu/runtime/host.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <thread>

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
int64_t NumberAfter(const std::string& path, std::string_view prefix) {
  return std::strtoll(LineAfter(path, prefix).c_str(), nullptr, 10);
}

}  // namespace

cpu_set_t AllowedCpus() {
  cpu_set_t allowed = {};
  sched_getaffinity(0, sizeof allowed, &allowed);
  return allowed;
}

int UsableCpus() {
  const cpu_set_t allowed = AllowedCpus();
  const int cpus = CPU_COUNT(&allowed);
  return cpus > 0 ? cpus : std::max<int>(1, std::thread::hardware_concurrency());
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
