// Where the limits of the process's cgroups lie.

#ifndef EXPERTD_SERVICE_BASE_CGROUPS_H_
#define EXPERTD_SERVICE_BASE_CGROUPS_H_

#include <filesystem>
#include <string>
#include <vector>

namespace expertd::service {

struct Cgroup {
  std::filesystem::path folder;
  bool v1;
};

// The process's cgroups and all their ancestors, since a limit on any of them applies. Of cgroup v1
// these are the ones of `controller`. /proc and /sys are looked for under `root`.
std::vector<Cgroup> EnclosingCgroups(const std::string& controller,
                                     const std::filesystem::path& root);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_BASE_CGROUPS_H_
