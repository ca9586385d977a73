// What a ring needs of the connection that it belongs to.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_RING_SOURCE_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_RING_SOURCE_H_

#include <atomic>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "expertd/client.h"

namespace google::protobuf {
class Message;
}

namespace expertd {
inline namespace api {

// The connection owns it, and outlives its rings.
struct RingSource {
  using Message = google::protobuf::Message;

  const ClientOptions& options;
  const std::string& socket_path;  // Empty unless the address is "unix:PATH".
  const std::atomic<bool>& closed;
  // Calls CreateRing.
  std::function<absl::Status(const Message& request, Message* response, absl::Duration timeout)>
      create;
};

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_RING_SOURCE_H_
