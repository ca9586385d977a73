// For LD_PRELOAD: a kernel that gives less than this machine's does.
//
//   EXPERTD_TEST_THREADS_FILE  A file with the most threads that the process may have, like a
//                              cgroup's pids.max. It is read whenever one is started.
//   EXPERTD_TEST_NO_PIDFD      If set, there are no pidfds, as before Linux 5.3.

#include <dlfcn.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace {

constexpr int kPeerPidfd = 77;  // SO_PEERPIDFD

template <typename Function>
Function* Real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

bool AtThreadLimit() {
  const char* const path = std::getenv("EXPERTD_TEST_THREADS_FILE");
  int most = 0;
  if (path == nullptr || !(std::ifstream(path) >> most)) return false;
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}) >= most;
}

bool HasPidfds() { return std::getenv("EXPERTD_TEST_NO_PIDFD") == nullptr; }

int FailWith(int error) {
  errno = error;
  return -1;
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*body)(void*),
                   void* argument) noexcept {
  if (AtThreadLimit()) return EAGAIN;
  return Real<decltype(pthread_create)>("pthread_create")(thread, attributes, body, argument);
}

int getsockopt(int fd, int level, int name, void* value, socklen_t* length) noexcept {
  if (level == SOL_SOCKET && name == kPeerPidfd && !HasPidfds()) return FailWith(ENOPROTOOPT);
  return Real<decltype(getsockopt)>("getsockopt")(fd, level, name, value, length);
}

}  // extern "C"

// Under another name, as the C library's is declared with variable arguments.
int64_t Syscall(int64_t number, int64_t a, int64_t b, int64_t c, int64_t d, int64_t e,
                int64_t f) asm("syscall");
int64_t Syscall(int64_t number, int64_t a, int64_t b, int64_t c, int64_t d, int64_t e, int64_t f) {
  if (number == SYS_pidfd_open && !HasPidfds()) return FailWith(ENOSYS);
  return Real<decltype(Syscall)>("syscall")(number, a, b, c, d, e, f);
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility pop
