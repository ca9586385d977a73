#include "service/base/descriptors.h"

#include <sys/resource.h>

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace expertd::service {

void RaiseDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

uint64_t DescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

uint64_t DescriptorReserve() { return std::clamp<uint64_t>(DescriptorLimit() / 8, 16, 1024); }

absl::Status CheckOutsideReserve(int fd) {
  const uint64_t limit = DescriptorLimit(), reserve = DescriptorReserve();
  if (fd + reserve < limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the daemon has used its ", limit,
                                                   " descriptors, but for a reserve of ", reserve,
                                                   " (ulimit -n)"));
}

}  // namespace expertd::service
