#include "service/transport/grpc/grpc_setup.h"

#include <grpc/support/cpu.h>

#include <algorithm>
#include <latch>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "grpcpp/alarm.h"
#include "grpcpp/grpcpp.h"
#include "service/base/status.h"
#include "service/base/threads.h"
#include "service/transport/grpc/reflection.h"

namespace expertd::service {
namespace {

int Cores() { return static_cast<int>(gpr_cpu_num_cores()); }

// The most that gRPC 1.51's default executor has.
int ExecutorThreads() { return 2 * Cores(); }

// Those that gRPC 1.51 has for a first server: its event engine's, those that run callbacks, the
// two executors' and three for timers. It does not notice if one fails to start, and later hangs.
int GrpcThreads() {
  return std::clamp(Cores(), 2, 32) + std::clamp(Cores() / 2, 2, 16) + ExecutorThreads() + 1 + 3;
}

// The default executor adds threads under load. It hands work to a new one even if that could not
// start, and a connection whose work this is then hangs. So it is made to add them all now.
//
// An alarm's callback runs there, and a thread is added for each that queues behind two others.
void GrowExecutor() {
  const auto all_queued = std::make_shared<std::latch>(1);
  for (int i = 0; i < 3 * ExecutorThreads(); ++i) {
    grpc::Alarm().Set(gpr_inf_past(GPR_CLOCK_MONOTONIC),
                      [all_queued](bool) { all_queued->wait(); });
  }
  all_queued->count_down();
}

}  // namespace

absl::Status StartGrpc() {
  if (grpc_is_initialized() != 0) return absl::OkStatus();
  EXPERTD_RETURN_IF_ERROR(CheckThreadsCanStart("gRPC", GrpcThreads() + kReflectionThreads));
  // Debian's Abseil otherwise updates a global graph on each of gRPC's locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Never undone: after a large write, gRPC's shutdown would hold the exit up for 10 s.
  grpc_init();
  GrowExecutor();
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
