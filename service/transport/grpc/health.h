// What grpc.health.v1 says, on the daemon's addresses and on a port of its own.
//
// gRPC's own service is not used, as it would parse a request of any size, and none that is
// compressed (see inflate.h).

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_HEALTH_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_HEALTH_H_

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace grpc {
class ServerBuilder;
}  // namespace grpc

namespace expertd::service {

// The service "liveness" is serving unless the daemon has failed or cannot be reached. "readiness",
// "" and the daemon's own service are serving while it takes calls. Safe to use from several
// threads.
class Health {
 public:
  // In the order that they come. A state never gives way to an earlier one.
  enum class State { kLoading, kReady, kStopping, kFailed };

  Health();
  ~Health();

  // In plaintext, with no other service. Returns the port that was bound.
  absl::StatusOr<int> Listen(const std::string& address);

  // This outlives the server. It also answers the methods that the server lacks, with
  // UNIMPLEMENTED.
  void AddTo(grpc::ServerBuilder& builder);
  void Advance(State state);
  // Whether new clients can connect to the daemon's addresses.
  void SetReachable(bool reachable);

 private:
  class Reactor;
  class GenericService;
  struct Port;

  // These two need the lock. A service that is not known is neither serving nor not.
  std::optional<bool> IsServing(const std::string& service) const;
  void Publish();

  std::mutex mutex_;  // Guards these four, and the reactors' states.
  State state_ = State::kLoading;
  bool reachable_ = true;
  std::set<Reactor*> watchers_;
  std::vector<std::unique_ptr<GenericService>> services_;
  std::unique_ptr<Port> port_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_HEALTH_H_
