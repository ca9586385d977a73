// Who is handed the daemon's weights.

#include "service/memory/weight_access.h"

#include <grp.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/local_sockets.h"
#include "service/base/file_descriptor.h"
#include "tests/service/harness.h"

namespace expertd::test {
namespace {

using service::FileDescriptor;
using service::WeightAccess;

// A socket whose peer was a process of that user and those groups, the first of them its own.
FileDescriptor SocketFrom(uid_t user, const std::vector<gid_t>& groups) {
  int way[2];
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, way), 0);
  const FileDescriptor from_child(way[0]), to_parent(way[1]);
  const pid_t child = fork();
  if (child == 0) {
    int own[2] = {-1, -1};
    if (setgroups(groups.size() - 1, groups.data() + 1) == 0 && setgid(groups[0]) == 0 &&
        setuid(user) == 0) {
      socketpair(AF_UNIX, SOCK_STREAM, 0, own);
    }
    SendWithDescriptor(to_parent.get(), "x", own[0]);
    _exit(0);
  }
  char bytes[2];
  int fd = -1;
  ReceiveWithDescriptor(from_child.get(), bytes, fd);
  WaitFor(child);
  EXPECT_GE(fd, 0);
  return FileDescriptor(fd);
}

TEST(WeightAccess, GoesByThePeersCredentials) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can act as another user";
  constexpr gid_t kGroup = 4321;
  const FileDescriptor own = SocketFrom(0, {0}), stranger = SocketFrom(1234, {1, 2}),
                       member = SocketFrom(1234, {kGroup}), guest = SocketFrom(1234, {1, kGroup});
  const auto codes = [&](WeightAccess::Scope scope) {
    std::vector<Code> found;
    for (const int fd : {own.get(), member.get(), guest.get(), stranger.get(), /*TCP*/ -1})
      found.push_back(WeightAccess{scope, kGroup}.Check(fd).code());
    return found;
  };
  constexpr Code kOk = Code::kOk, kDenied = Code::kPermissionDenied,
                 kNever = Code::kFailedPrecondition;
  using testing::ElementsAre;
  EXPECT_THAT(codes(WeightAccess::Scope::kUser),
              ElementsAre(kOk, kDenied, kDenied, kDenied, kNever));
  EXPECT_THAT(codes(WeightAccess::Scope::kGroup), ElementsAre(kOk, kOk, kOk, kDenied, kNever));
  EXPECT_THAT(codes(WeightAccess::Scope::kOff), testing::Each(kNever));
}

TEST(WeightAccess, IsCheckedForEachCall) {
  const TestDaemon daemon({.devices = "cpu", .flags = {"--map_weights=off"}});
  EXPECT_THAT(daemon.Rpc("ReportMapped", ""),
              StatusIs(Code::kFailedPrecondition, testing::HasSubstr("--map_weights=off")));
  const TestDaemon willing;
  EXPECT_OK(willing.Rpc("ReportMapped", "layers { fingerprint: 'unknown' expert_tokens: 'abc' }"));
  EXPECT_THAT(
      Daemon::Launch({.devices = "cpu", .flags = {"--map_weights=all"}}).status().ToString(),
      testing::HasSubstr("--map_weights is \"all\", but must be user, group or off"));
}

}  // namespace
}  // namespace expertd::test
