#include "service/memory/lingering_pages.h"

#include <sys/inotify.h>
#include <sys/mman.h>

#include <utility>

#include "absl/strings/str_cat.h"

namespace expertd::service {

LingeringPages::LingeringPages() : inotify_(inotify_init1(IN_CLOEXEC | IN_NONBLOCK)) {
  // Test inotify on a trial memfd: a watch that never fired would keep a charge and its pages for
  // good.
  Add(FileDescriptor(memfd_create("expertd-trial", MFD_CLOEXEC)), Charge());
  if (charges_.empty()) return;
  charges_.clear();
  inotify_ = FileDescriptor();
}

void LingeringPages::Add(FileDescriptor memfd, Charge bytes) {
  const std::string path = absl::StrCat("/proc/self/fd/", memfd.get());
  if (const int watch = inotify_add_watch(inotify_.get(), path.c_str(), IN_DELETE_SELF);
      watch >= 0) {
    const std::lock_guard lock(mutex_);
    charges_[watch] = std::move(bytes);
  }
  memfd = FileDescriptor();
  Sweep();
}

void LingeringPages::Sweep() {
  const std::lock_guard lock(mutex_);
  // An event about the watched file itself has no name after it.
  for (inotify_event event = {}; read(inotify_.get(), &event, sizeof event) > 0;) {
    charges_.erase(event.wd);
    if ((event.mask & IN_Q_OVERFLOW) != 0) charges_.clear();
  }
}

}  // namespace expertd::service
