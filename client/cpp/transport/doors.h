// Choosing a door for a call, and sending it through.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_DOORS_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_DOORS_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "client/cpp/transport/bulk.h"
#include "client/cpp/transport/connection.h"
#include "expertd/v1/execute.pb.h"

namespace expertd {
inline namespace api {

struct Sending {
  Door door = Door::kAuto;
  Timeout timeout;
  int64_t inline_output_bytes = 0;
  const BulkTensors* bulk = nullptr;  // For the unary door, optional.
};

// Returns the door that was taken, or the call's failure. A null connection is a closed one.
absl::StatusOr<Door> Send(Connection* connection, const v1::ExecuteRequest& request,
                          v1::ExecuteResponse& response, const Sending& sending);

// The op that is set, and the part of a response that answers it.
const Connection::Message& RequestOf(const v1::OpRequest& op);
Connection::Message& ResponseTo(const v1::OpRequest& op, v1::ExecuteResponse& response);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_DOORS_H_
