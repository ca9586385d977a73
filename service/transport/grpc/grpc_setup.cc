#include "service/transport/grpc/grpc_setup.h"

#include <grpc/support/cpu.h>

#include <algorithm>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "grpcpp/grpcpp.h"
#include "service/base/status.h"
#include "service/base/threads.h"
#include "service/transport/grpc/reflection.h"

namespace expertd::service {
namespace {

// Those that gRPC 1.51 starts for a first server: its event engine's, those that run callbacks, two
// executors and three for timers. It does not notice if one fails to start, and later hangs.
int GrpcThreads() {
  const int cores = static_cast<int>(gpr_cpu_num_cores());
  return std::clamp(cores, 2, 32) + std::clamp(cores / 2, 2, 16) + 2 + 3;
}

}  // namespace

absl::Status StartGrpc() {
  if (grpc_is_initialized() != 0) return absl::OkStatus();
  EXPERTD_RETURN_IF_ERROR(CheckThreadsCanStart("gRPC", GrpcThreads() + kReflectionThreads));
  // Debian's Abseil otherwise updates a global graph on each of gRPC's locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Never undone: after a large write, gRPC's shutdown would hold the exit up for 10 s.
  grpc_init();
  return absl::OkStatus();
}

std::function<void(int fd)> AddTcpAcceptor(grpc::ServerBuilder& builder,
                                           std::shared_ptr<grpc::ServerCredentials> credentials) {
  using Acceptor = grpc::experimental::ExternalConnectionAcceptor;
  const std::shared_ptr<Acceptor> acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      std::move(credentials));
  return [acceptor](int fd) {
    Acceptor::NewConnectionParameters connection;
    connection.fd = fd;
    acceptor->HandleNewConnection(&connection);
  };
}

}  // namespace expertd::service
