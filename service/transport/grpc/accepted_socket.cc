#include "service/transport/grpc/accepted_socket.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <csignal>

#include "common/local_sockets.h"
#include "service/base/descriptors.h"

namespace expertd::service {
namespace {

// SO_PEERPIDFD, which older headers lack.
constexpr int kPeerPidfd = 77;

}  // namespace

AcceptedSocket::AcceptedSocket(int fd) : fd_(fd) {
  if (struct stat file = {}; fstat(fd, &file) == 0) inode_ = file.st_ino;
}

void AcceptedSocket::WatchProcess() {
  pid_ = PeerOf(fd_).value_or(ucred{}).pid;
  // The first way needs Linux 6.5, and reaches into other pid namespaces. The second needs 5.3.
  int pidfd = -1;
  socklen_t length = sizeof pidfd;
  if (getsockopt(fd_, SOL_SOCKET, kPeerPidfd, &pidfd, &length) != 0)
    pidfd = pid_ > 0 ? static_cast<int>(syscall(SYS_pidfd_open, pid_, 0)) : -1;
  pidfd_ = FileDescriptor(pidfd);
  if (pidfd_.valid() && !CheckOutsideReserve(pidfd).ok()) pidfd_ = FileDescriptor();
}

bool AcceptedSocket::ProcessHasEnded() const {
  if (pollfd ended = {pidfd_.get(), POLLIN}; pidfd_.valid())
    return poll(&ended, 1, 0) > 0 && (ended.revents & POLLIN) != 0;
  // Without a pidfd, the end is noticed only once the parent has reaped the process.
  return pid_ > 0 && kill(pid_, 0) != 0 && errno == ESRCH;
}

bool AcceptedSocket::IsAt(int fd) const {
  struct stat file = {};
  return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) && file.st_ino == inode_;
}

void AcceptedSocket::ShutDown() const {
  // Use a copy of the descriptor, which gRPC cannot close between the check and the use.
  const FileDescriptor copy(fcntl(fd_, F_DUPFD_CLOEXEC, 0));
  if (IsAt(copy.get())) shutdown(copy.get(), SHUT_RDWR);
}

}  // namespace expertd::service
