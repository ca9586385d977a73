// A gRPC channel with a socket of its own.

#ifndef EXPERTD_CLIENT_CPP_TRANSPORT_GRPC_CHANNEL_H_
#define EXPERTD_CLIENT_CPP_TRANSPORT_GRPC_CHANNEL_H_

#include <grpcpp/channel.h>

#include <memory>

#include "absl/status/statusor.h"
#include "expertd/client.h"

namespace expertd {
inline namespace api {

// Reads the TLS files anew, so that a client which reconnects has the current ones.
absl::StatusOr<std::shared_ptr<grpc::Channel>> MakeChannel(const ClientOptions& options);

}  // namespace api
}  // namespace expertd

#endif  // EXPERTD_CLIENT_CPP_TRANSPORT_GRPC_CHANNEL_H_
