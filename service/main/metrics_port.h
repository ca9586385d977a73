// The HTTP port at which Prometheus reads /metrics. It takes its connections as the health port
// does, so it listens on IPv6 too, and idle clients cannot use up the daemon's descriptors.

#ifndef EXPERTD_SERVICE_MAIN_METRICS_PORT_H_
#define EXPERTD_SERVICE_MAIN_METRICS_PORT_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "service/observe/metrics.h"
#include "service/transport/grpc/listener.h"

struct MHD_Daemon;

namespace expertd::service {

class MetricsPort {
 public:
  // Serves at HOST:PORT for as long as the result lives. `metrics` outlives it.
  static absl::StatusOr<std::unique_ptr<MetricsPort>> Start(const std::string& address,
                                                            Metrics& metrics);

  // The port that was bound.
  int port() const { return endpoints_.front().port(); }

 private:
  MetricsPort();
  absl::Status Listen(const std::string& address, Metrics& metrics);

  std::vector<Endpoint> endpoints_;
  std::unique_ptr<MHD_Daemon, void (*)(MHD_Daemon*)> server_;
  std::unique_ptr<Listener> listener_;  // It stops first, as it hands connections to the server.
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_MAIN_METRICS_PORT_H_
