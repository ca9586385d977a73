// What the unary methods have in common, whatever their messages.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_METHODS_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_METHODS_H_

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include <cstdint>

#include "absl/status/status.h"

namespace expertd::service {

// In the service, of the method that takes `request`.
int MethodIndex(const google::protobuf::Descriptor& request);

// In these, `owner` is the number of the caller's lease.

// Empties `bytes`. Large tensors are copied once, into buffers that are admitted or reused.
absl::Status ParseRequest(grpc::ByteBuffer& bytes, google::protobuf::Message& request,
                          uint64_t owner);

// Takes those buffers back.
void RecycleRequest(google::protobuf::Message& request, uint64_t owner);

// It takes large tensors' data out of `response`, and does not copy them.
grpc::ByteBuffer SerialiseReply(google::protobuf::Message& response, uint64_t owner);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_METHODS_H_
