// Loading the daemon's model, and making its devices ready for it.

#ifndef EXPERTD_SERVICE_MAIN_LOADING_H_
#define EXPERTD_SERVICE_MAIN_LOADING_H_

#include "absl/status/status.h"
#include "service/handlers/daemon.h"
#include "service/main/flags.h"
#include "service/main/lifetime.h"

namespace expertd::service {

// The daemon's queues have been started. CANCELLED if a stop is requested meanwhile.
absl::Status Load(Daemon& daemon, const Flags& flags, const Lifetime& lifetime);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_LOADING_H_
