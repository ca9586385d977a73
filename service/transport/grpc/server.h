// The gRPC door: expertd.v1.Expertd, health and reflection.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_SERVER_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_SERVER_H_

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/handlers/daemon.h"
#include "service/transport/grpc/endpoint.h"
#include "service/transport/grpc/health.h"
#include "service/transport/grpc/tls.h"

namespace expertd::service {

struct ServerOptions {
  Tls tls;  // For every TCP endpoint.
  // How often a TCP connection is pinged. It is dropped if it does not answer in twice that.
  std::chrono::seconds keepalive;
  bool compression = true;  // Whether requests may be compressed.
  // A client whose certificate has one of these as its common name, or among its subject's
  // alternative names, may load and unload models.
  std::vector<std::string> model_admins;
};

class Server {
 public:
  // All but `options` outlive the result, which must be stopped before it is destroyed.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Daemon& daemon, Health& health,
                                                       std::vector<Endpoint>& endpoints,
                                                       const ServerOptions& options);
  virtual ~Server() = default;

  // One for each endpoint, with the ports that were bound.
  virtual const std::vector<std::string>& addresses() const = 0;

  // Reports NOT_SERVING, refuses new calls, gives those in flight `patience` to finish, and ends
  // every lease. Work that is on a device cannot be cancelled, so this may take longer.
  virtual void Stop(std::chrono::nanoseconds patience) = 0;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_SERVER_H_
