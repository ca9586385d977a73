#include "service/checkpoint/files/fault_guard.h"

#include <sched.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstdint>
#include <mutex>

namespace expertd::service {
namespace {

// A signal handler may not take a mutex. This cannot deadlock there, since no thread reads a
// mapping while it holds the lock.
class SpinLock {
 public:
  void lock() {
    while (held_.test_and_set(std::memory_order_acquire)) sched_yield();
  }
  void unlock() { held_.clear(std::memory_order_release); }

 private:
  std::atomic_flag held_;
};

constinit SpinLock guards_lock;
constinit FaultGuard* first_guard = nullptr;
struct sigaction replaced_action;

}  // namespace

FaultGuard::FaultGuard(std::string_view mapping) : mapping_(mapping) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction action = {};
    action.sa_sigaction = OnBusError;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &replaced_action);
  });
  const std::lock_guard lock(guards_lock);
  next_ = first_guard;
  first_guard = this;
}

FaultGuard::~FaultGuard() {
  const std::lock_guard lock(guards_lock);
  FaultGuard** link = &first_guard;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

bool FaultGuard::ZeroMappingAt(const void* address) {
  const std::lock_guard lock(guards_lock);
  for (FaultGuard* guard = first_guard; guard != nullptr; guard = guard->next_) {
    char* const begin = const_cast<char*>(guard->mapping_.data());
    const size_t size = guard->mapping_.size();
    if (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin) >= size) continue;
    guard->faulted_ = true;
    return mmap(begin, size, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == begin;
  }
  return false;
}

void FaultGuard::OnBusError(int signal, siginfo_t* info, void*) {
  const int saved_errno = errno;
  if (info->si_code != BUS_ADRERR || !ZeroMappingAt(info->si_addr)) {
    sigaction(signal, &replaced_action, nullptr);
    raise(signal);  // It is delivered when this handler returns.
  }
  errno = saved_errno;
}

}  // namespace expertd::service
