#include "service/rpc/health.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/grpcpp.h"
#include "service/rpc/reflection.h"

namespace expertd::service {

struct Health::Port {
  grpc::CallbackGenericService unimplemented;
  std::unique_ptr<grpc::Server> server;
};

Health::Health() {
  // Debian's Abseil otherwise updates a global graph on each of gRPC's locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  grpc::EnableDefaultHealthCheckService(true);
}

Health::~Health() {
  if (port_ && port_->server) port_->server->Shutdown(std::chrono::system_clock::now());
}

absl::StatusOr<int> Health::Listen(const std::string& address) {
  port_ = std::make_unique<Port>();
  int port = 0;
  grpc::ServerBuilder builder;
  LeaveOutReflection(builder);
  builder.SetMaxReceiveMessageSize(4096);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.RegisterCallbackGenericService(&port_->unimplemented);
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  port_->server = builder.BuildAndStart();
  if (port_->server == nullptr) {
    return absl::UnavailableError(absl::StrCat("cannot serve health on ", address,
                                               ": the address is in use or not this machine's"));
  }
  Add(*port_->server);
  return port;
}

void Health::Add(grpc::Server& server) {
  const std::lock_guard lock(mutex_);
  servers_.push_back(&server);
  Publish();
}

void Health::Remove(grpc::Server& server) {
  const std::lock_guard lock(mutex_);
  std::erase(servers_, &server);
}

void Health::Advance(State state) {
  const std::lock_guard lock(mutex_);
  state_ = std::max(state_, state);
  Publish();
}

void Health::Publish() {
  for (const grpc::Server* server : servers_) {
    grpc::HealthCheckServiceInterface& service = *server->GetHealthCheckService();
    for (const char* name : {"", "readiness", "expertd.v1.Expertd"}) {
      service.SetServingStatus(name, state_ == State::kReady);
    }
    service.SetServingStatus("liveness", state_ != State::kFailed);
  }
}

}  // namespace expertd::service
