// How many threads should multiply on this machine's CPUs.

#ifndef EXPERTD_SERVICE_BASE_CPUS_H_
#define EXPERTD_SERVICE_BASE_CPUS_H_

#include <sched.h>

#include <filesystem>

namespace expertd::service {

// One thread for each core that has a CPU in `allowed`, as SMT siblings share a core's vector units
// and caches. Cores that are far slower than the fastest do not count. The threads, and `spinners`
// more that poll meanwhile, all get a CPU of their own within the cgroups' quota. It is at least 1.
// /proc and /sys are looked for under `root`.
int DefaultThreads(int spinners, const cpu_set_t& allowed, const std::filesystem::path& root);

// The same for this process.
int DefaultThreads(int spinners);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_CPUS_H_
