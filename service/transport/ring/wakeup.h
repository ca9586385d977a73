// Waking the thread that polls the rings.

#ifndef EXPERTD_SERVICE_TRANSPORT_RING_WAKEUP_H_
#define EXPERTD_SERVICE_TRANSPORT_RING_WAKEUP_H_

#include <sys/eventfd.h>

#include <atomic>

#include "service/base/file_descriptor.h"

namespace expertd::service {

struct Wakeup {
  // From any thread.
  void Send() const { eventfd_write(event.get(), 1); }

  FileDescriptor event;             // An eventfd, which the thread watches while it sleeps.
  std::atomic<bool> armed = false;  // The thread sleeps, or is about to.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_RING_WAKEUP_H_
