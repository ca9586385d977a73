#include "client/cpp/base/fork.h"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <vector>

namespace expertd {
inline namespace api {
namespace {

struct ForkState {
  std::mutex mutex;
  std::vector<int> unshared;
  std::map<int, ino_t> sockets;  // gRPC's. A number may since have been reused for another file.
  uint64_t forks = 0;            // Written only in a new child, which has one thread.
};

// 0 unless `fd` is a socket.
ino_t SocketInode(int fd) {
  struct stat file = {};
  return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

ForkState& State() {
  static ForkState* const state = [] {
    pthread_atfork([] { State().mutex.lock(); }, [] { State().mutex.unlock(); },
                   [] {
                     for (const int fd : State().unshared) close(fd);
                     State().unshared.clear();
                     for (const auto& [fd, inode] : State().sockets) {
                       if (SocketInode(fd) == inode) close(fd);
                     }
                     State().sockets.clear();
                     ++State().forks;
                     State().mutex.unlock();
                   });
    return new ForkState;
  }();
  return *state;
}

}  // namespace

ProcessMark::ProcessMark() : forks_(State().forks) {}

bool ProcessMark::forked() const { return forks_ != State().forks; }

UnsharedFd::UnsharedFd(int fd) : fd_(fd) {
  const std::lock_guard lock(State().mutex);
  State().unshared.push_back(fd);
}

UnsharedFd::~UnsharedFd() {
  if (owner_.forked()) return;
  const std::lock_guard lock(State().mutex);
  std::erase(State().unshared, fd_);
  close(fd_);
}

void CloseInForkedChildren(int socket) {
  const std::lock_guard lock(State().mutex);
  if (const ino_t inode = SocketInode(socket); inode != 0) State().sockets[socket] = inode;
}

absl::Status ForkedError() {
  return absl::FailedPreconditionError(
      "this process was forked from one that had connected to expertd, and gRPC does not survive "
      "fork(); start the process afresh (in Python, with the 'spawn' method)");
}

}  // namespace api
}  // namespace expertd
