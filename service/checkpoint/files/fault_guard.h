// Keeps a read of a mapped file from killing the process.
//
// Reading a page that its file no longer has, or that the disk cannot deliver, raises SIGBUS. The
// reader may be a module or a GPU's driver, so it cannot be unwound. The handler puts zeros in the
// mapping's place instead and lets the reader finish, and the owner then discards what was read.

#ifndef EXPERTD_SERVICE_CHECKPOINT_FILES_FAULT_GUARD_H_
#define EXPERTD_SERVICE_CHECKPOINT_FILES_FAULT_GUARD_H_

#include <signal.h>  // NOLINT(modernize-deprecated-headers): siginfo_t is POSIX's.

#include <atomic>
#include <string_view>

namespace expertd::service {

class FaultGuard {
 public:
  // `mapping` is a whole read-only mapping, which outlives the guard. The first guard installs the
  // process's handler, which leaves any other SIGBUS to the action that it replaced.
  explicit FaultGuard(std::string_view mapping);
  ~FaultGuard();
  FaultGuard(const FaultGuard&) = delete;
  FaultGuard& operator=(const FaultGuard&) = delete;

  // Whether a read has failed, since when the mapping holds zeros.
  bool faulted() const { return faulted_; }

 private:
  static void OnBusError(int signal, siginfo_t* info, void* context);
  static bool ZeroMappingAt(const void* address);

  const std::string_view mapping_;
  std::atomic<bool> faulted_ = false;
  FaultGuard* next_ = nullptr;  // In the list of all guards.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_CHECKPOINT_FILES_FAULT_GUARD_H_
