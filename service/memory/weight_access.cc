#include "service/memory/weight_access.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/local_sockets.h"

namespace expertd::service {
namespace {

bool HasSupplementaryGroup(int socket, gid_t group) {
  std::vector<gid_t> groups(NGROUPS_MAX);
  socklen_t length = groups.size() * sizeof(gid_t);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &length) != 0) return false;
  groups.resize(length / sizeof(gid_t));
  return std::ranges::count(groups, group) > 0;
}

}  // namespace

absl::Status WeightAccess::Check(int socket) const {
  if (scope == Scope::kOff)
    return absl::FailedPreconditionError("the daemon has --map_weights=off");
  const std::optional<ucred> peer = PeerOf(socket);
  if (!peer) return absl::FailedPreconditionError("weights are mapped only over a Unix socket");
  if (peer->uid == geteuid()) return absl::OkStatus();
  if (scope == Scope::kUser) {
    return absl::PermissionDeniedError(absl::StrCat("the daemon hands its weights to user ",
                                                    geteuid(), " alone, and this is user ",
                                                    peer->uid, " (--map_weights)"));
  }
  if (peer->gid == group || HasSupplementaryGroup(socket, group)) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat("the daemon hands its weights to group ", group,
                                                  ", which user ", peer->uid, " is not in"));
}

}  // namespace expertd::service
