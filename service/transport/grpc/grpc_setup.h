// What all of the daemon's gRPC servers have in common.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_GRPC_SETUP_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_GRPC_SETUP_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "grpcpp/server_builder.h"

namespace expertd::service {

// Before any other use of gRPC, on the main thread. Later calls do nothing.
absl::Status StartGrpc();

// Returns a function that gives the server a TCP connection, once it has been started.
std::function<void(int fd)> AddTcpAcceptor(grpc::ServerBuilder& builder,
                                           std::shared_ptr<grpc::ServerCredentials> credentials);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_GRPC_SETUP_H_
