// The pages of released host regions that some process still maps.
//
// They keep their contents, and the kernel frees them with their last mapping or descriptor. Until
// then they count against the daemon's cgroup, so they stay charged to the lease that made them.

#ifndef EXPERTD_SERVICE_MEMORY_LINGERING_PAGES_H_
#define EXPERTD_SERVICE_MEMORY_LINGERING_PAGES_H_

#include <map>
#include <mutex>

#include "service/base/file_descriptor.h"
#include "service/memory/lease.h"

namespace expertd::service {

// It learns of a memfd's end from inotify. Where that does not work, a charge is given back at
// once. Safe to use from several threads.
class LingeringPages {
 public:
  LingeringPages();

  // Closes the daemon's last reference to a memfd, and keeps `bytes` until nobody else has one.
  void Add(FileDescriptor memfd, Charge bytes);
  // Gives back the charges of the memfds that have gone.
  void Sweep();

 private:
  FileDescriptor inotify_;
  std::mutex mutex_;
  std::map<int, Charge> charges_;  // By watch. Guarded by mutex_.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MEMORY_LINGERING_PAGES_H_
