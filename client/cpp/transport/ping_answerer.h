// Keeps an idle TCP connection, and so its lease, alive.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_PING_ANSWERER_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_PING_ANSWERER_H_

#include <thread>

#include "absl/status/statusor.h"

namespace expertd {
inline namespace api {

// gRPC reads its sockets only while some thread waits in it. Otherwise it handles one event every
// 5 s for the whole process, which is too few to answer the daemon's pings on several connections.
// The thread that this returns looks for events twice a second, until it is stopped.
absl::StatusOr<std::jthread> StartPingAnswerer();

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_PING_ANSWERER_H_
