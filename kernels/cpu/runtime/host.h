// What the machine offers this process.

#ifndef EXPERTD_KERNELS_CPU_RUNTIME_HOST_H_
#define EXPERTD_KERNELS_CPU_RUNTIME_HOST_H_

#include <sched.h>

#include <cstdint>
#include <string>

namespace expertd::cpu {

struct HostMemory {
  uint64_t total_bytes;
  uint64_t free_bytes;  // Counts the page cache, which the kernel can reclaim.
};

// The affinity mask, or no CPU if it cannot be read.
cpu_set_t AllowedCpus();

// How many CPUs the affinity mask allows.
int UsableCpus();

HostMemory ReadHostMemory();
std::string CpuModel();

}  // namespace expertd::cpu

#endif  // EXPERTD_KERNELS_CPU_RUNTIME_HOST_H_
