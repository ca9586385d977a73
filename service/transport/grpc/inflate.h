// Compressed requests. gRPC would inflate one whole, to as much as a thousand times its size,
// before any limit applied. So it is told to leave them as they came, and each handler calls
// Inflate.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_INFLATE_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_INFLATE_H_

#include <cstdint>

#include "absl/status/status.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/support/byte_buffer.h"

namespace expertd::service {

void LeaveRequestsCompressed(grpc::ServerBuilder& builder);

// Replaces a compressed request with its contents, and leaves any other alone. It stops with
// RESOURCE_EXHAUSTED as soon as they pass `most_bytes`. After a failure, `request` is empty.
absl::Status Inflate(grpc::ByteBuffer& request, uint64_t most_bytes);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_INFLATE_H_
