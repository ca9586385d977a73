// What a forked child must not share with its parent.

#ifndef EXPERTD_CLIENT_CPP_BASE_FORK_H_
#define EXPERTD_CLIENT_CPP_BASE_FORK_H_

#include <cstdint>

#include "absl/status/status.h"

namespace expertd {
inline namespace api {

// Remembers which process made an object, without a system call for each check.
class ProcessMark {
 public:
  ProcessMark();

  // Whether this process is a forked descendant of the one that made the mark.
  bool forked() const;

 private:
  uint64_t forks_;
};

// Owns a descriptor that forked children close at once, so that its peer sees the end of
// file when this process ends, whatever children are left.
class UnsharedFd {
 public:
  explicit UnsharedFd(int fd);
  UnsharedFd(const UnsharedFd&) = delete;
  UnsharedFd& operator=(const UnsharedFd&) = delete;
  ~UnsharedFd();

  int get() const { return fd_; }

 private:
  ProcessMark owner_;
  int fd_;
};

// The same for a socket that gRPC owns, and may close at any time.
void CloseInForkedChildren(int socket);

// What a forked child gets from a call on its parent's client.
absl::Status ForkedError();

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_BASE_FORK_H_
