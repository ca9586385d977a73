// gRPC's reflection service, for small requests only.
//
// It parses a request before anything here could look at it, and gRPC limits sizes only for a whole
// server. So it runs in a server of its own, which has no port, and this service relays to it.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_REFLECTION_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_REFLECTION_H_

#include <memory>

#include "grpcpp/server_builder.h"

namespace expertd::service {

// gRPC otherwise adds its own to every server.
void LeaveOutReflection(grpc::ServerBuilder& builder);

// One for its own server and one for the server that it is registered with. gRPC aborts if either
// fails to start.
inline constexpr int kReflectionThreads = 2;

// It must outlive the server that it is registered with.
std::shared_ptr<grpc::Service> NewReflectionRelay();

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_REFLECTION_H_
