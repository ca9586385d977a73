// A unary call whose inline tensors are copied once each way, and never into a message.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_BULK_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_BULK_H_

#include <string>

#include "client/cpp/transport/connection.h"
#include "client/cpp/wire/wire.h"

namespace expertd {
inline namespace api {

// The request describes them all, but has no data.
struct BulkTensors {
  TensorFields inputs;
  TensorFields outputs;
};

// Writes the outputs, and gives `response` only its report.
absl::Status CallInBulk(Connection& connection, const std::string& method,
                        const Connection::Message& request, const BulkTensors& tensors,
                        Connection::Message& response, absl::Duration timeout, Writes writes);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_BULK_H_
