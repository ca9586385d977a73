#include "service/base/cgroups.h"

#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace expertd::service {

std::vector<Cgroup> EnclosingCgroups(const std::string& controller,
                                     const std::filesystem::path& root) {
  std::vector<Cgroup> cgroups;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool v1 = !fields[1].empty();
    if (v1 && !absl::StrContains("," + fields[1] + ",", "," + controller + ",")) continue;
    // From the mount down. In a container the mount itself may be the process's group.
    std::filesystem::path folder = root / "sys/fs/cgroup" / (v1 ? controller : "");
    cgroups.push_back({folder, v1});
    for (const std::filesystem::path& part : std::filesystem::path(fields[2]).relative_path())
      cgroups.push_back({folder /= part, v1});
  }
  return cgroups;
}

}  // namespace expertd::service
