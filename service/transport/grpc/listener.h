// The thread that accepts connections for gRPC. gRPC's own listener takes every connection while a
// descriptor is left, and ends for good, unnoticed, at the first accept that fails.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_LISTENER_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_LISTENER_H_

#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "service/transport/grpc/accepted_socket.h"
#include "service/transport/grpc/endpoint.h"

namespace expertd::service {

// It also ends the Unix connections of processes that have ended, which a forked child would
// otherwise keep open.
class Listener {
 public:
  struct Options {
    // Takes over a connected, non-blocking socket.
    std::function<void(const Endpoint&, int fd)> serve;
    // Optional: told when clients cease to be able to connect, and when they are able again.
    std::function<void(bool reachable)> on_change;
    // For the health and metrics ports, which must answer when the daemon is full. Connections may
    // use the reserve of descriptors, but only a part of it: one too many ends the oldest.
    bool uses_reserve = false;
  };

  // Makes the endpoints listen for as long as the result lives. They outlive it.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(std::vector<Endpoint>& endpoints,
                                                         Options options);
  ~Listener();

 private:
  using Clock = std::chrono::steady_clock;

  Listener(std::vector<Endpoint>& endpoints, Options options);

  void Run();
  // Fails only if it leaves a connection waiting.
  absl::Status Accept(const Endpoint& endpoint, int listener);
  bool Admit(const Endpoint& endpoint, int fd);
  void TendConnections();
  void Report(const absl::Status& accepting);

  std::vector<Endpoint>& endpoints_;
  const Options options_;
  const FileDescriptor stop_;                  // An eventfd.
  std::list<AcceptedSocket> connections_;      // The oldest first.
  Clock::time_point accepted_ = Clock::now();  // When no accept last failed.
  std::optional<Clock::time_point> warned_;
  bool reachable_ = true;
  std::jthread thread_;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_LISTENER_H_
