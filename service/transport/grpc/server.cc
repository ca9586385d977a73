// This uses gRPC's completion queue and not its callback API. In gRPC 1.51 the callback API's
// threads sleep 100 ms after each idle second, and a call that arrives then waits for them.

#include "service/transport/grpc/server.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <functional>
#include <list>
#include <map>
#include <thread>

#include "absl/strings/str_cat.h"
#include "grpcpp/grpcpp.h"
#include "grpcpp/server_posix.h"
#include "service/base/host_memory.h"
#include "service/base/status.h"
#include "service/base/threads.h"
#include "service/transport/grpc/grpc_setup.h"
#include "service/transport/grpc/inflate.h"
#include "service/transport/grpc/listener.h"
#include "service/transport/grpc/poller.h"
#include "service/transport/grpc/reflection.h"
#include "service/transport/grpc/stream_rpcs.h"
#include "service/transport/grpc/unary_rpc.h"
#include "service/transport/grpc/withdrawable.h"

namespace expertd::service {
namespace {

using std::chrono_literals::operator""ms;

// More than one, so that parsing a large request holds up no other.
constexpr int kPollingThreads = 2;
constexpr uint64_t kLeastQuota = 64 << 20;

// The generated method gives the messages' types.
template <typename Base, typename Request, typename Response, typename... Rest>
void Accept(Door& door,
            void (Base::*)(grpc::ServerContext*, Request*,
                           grpc::ServerAsyncResponseWriter<Response>*, Rest...),
            Treatment treatment = {}) {
  new UnaryRpc<Request, Response>(door, treatment);
}

// Each call that arrives puts another in its place.
void AcceptOneOfEach(Door& door) {
  Daemon& daemon = door.daemon;
  AcceptLease(door);
  AcceptExecute(door);
#define EXPERTD_ACCEPT(Name, name, Response) Accept(door, &Service::Request##Name);
  EXPERTD_OP_RPCS(EXPERTD_ACCEPT)
#undef EXPERTD_ACCEPT
  Accept(door, &Service::RequestListDevices, {&daemon.housekeeping});
  Accept(door, &Service::RequestListModels, {&daemon.housekeeping});
  Accept(door, &Service::RequestCreateRegion, {&daemon.housekeeping});
  Accept(door, &Service::RequestWriteRegion, {&daemon.housekeeping});
  Accept(door, &Service::RequestReadRegion, {&daemon.housekeeping});
  Accept(door, &Service::RequestCopyRegion, {&daemon.housekeeping});
  Accept(door, &Service::RequestCreatePlan, {&daemon.housekeeping});
  Accept(door, &Service::RequestCreateRing, {&daemon.housekeeping});
  Accept(door, &Service::RequestMapLayer, {&daemon.housekeeping});
  Accept(door, &Service::RequestOpenCache, {&daemon.housekeeping});
  Accept(door, &Service::RequestReportMapped, {&daemon.housekeeping});
  Accept(door, &Service::RequestLoadExperts, {&daemon.loading});
  Accept(door, &Service::RequestLoadModel, {&daemon.managing});
  Accept(door, &Service::RequestUnloadModel, {&daemon.managing});
  // An operator must be able to see a daemon that is at its limits.
  Accept(door, &Service::RequestGetMetrics, {&daemon.watching, Purpose::kWatching});
  Accept(door, &Service::RequestCloseLease, {&daemon.housekeeping, Purpose::kReleasing});
  Accept(door, &Service::RequestReleasePlan, {&daemon.housekeeping, Purpose::kReleasing});
  Accept(door, &Service::RequestReleaseRegion, {&daemon.housekeeping, Purpose::kReleasing});
  Accept(door, &Service::RequestReleaseExperts, {&daemon.housekeeping, Purpose::kReleasing});
}

// A daemon without a GPU needs its cores for the work.
std::chrono::microseconds PollingSpin(const Daemon& daemon) {
  return std::ranges::all_of(daemon.devices, &Device::is_host) ? daemon.spin.zero() : daemon.spin;
}

std::shared_ptr<grpc::ServerCredentials> Credentials(const Tls& tls) {
  if (!tls.enabled()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls.client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                            : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls.client_ca;
  options.pem_key_cert_pairs = {{tls.key, tls.certificate}};
  return grpc::SslServerCredentials(options);
}

// Bounds the streams that no lease's limits see, such as health watches and requests that are half
// sent. gRPC's clients wait at this limit, so it lies above those that answer with an error.
int MostStreams(const Limits& connection) {
  if (connection.calls == 0 || connection.leases == 0) return INT_MAX;
  return std::min<uint64_t>(2 * connection.calls + connection.leases + 1024, INT_MAX);
}

// Ends the lease of a client whose machine has gone. An idle stock client may answer only every 5
// s.
void PingClients(grpc::ServerBuilder& builder, std::chrono::milliseconds keepalive) {
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive.count());
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 2 * keepalive.count());
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

enum class Transport { kUnix, kTcp };

// A gRPC server and the threads that poll it. Each transport has its own, as gRPC's keepalive is
// set for a whole server: a local process that is paused answers no pings, yet must keep its lease.
class TransportServer {
 public:
  TransportServer(Daemon& daemon, Transport transport) : door_{daemon}, transport_(transport) {}

  // A request can be admitted only once it has arrived. Until then, this bounds it. It is a last
  // resort before the kernel kills the daemon: gRPC cancels any of this server's streams.
  void SetQuota(uint64_t bytes) { quota_.Resize(bytes); }

  // Stop must follow, even after a failure.
  absl::Status Start(Health& health, const ServerOptions& options) {
    EXPERTD_RETURN_IF_ERROR(CheckThreadsCanStart("reflection", kReflectionThreads));
    reflection_ = NewReflectionRelay();
    grpc::ServerBuilder builder;
    Configure(builder, options);
    builder.SetResourceQuota(quota_);
    health.AddTo(builder);
    LeaveOutReflection(builder);
    builder.RegisterService(reflection_.get());
    builder.RegisterService(&door_.service);
    door_.queue = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::InternalError("gRPC did not start");
    const auto poll = [this] { poller_.Run(*door_.queue, PollingSpin(door_.daemon)); };
    for (int i = 0; i < kPollingThreads; ++i) {
      EXPERTD_ASSIGN_OR_RETURN(std::jthread thread, StartThread("gRPC's calls", poll));
      pollers_.push_back(std::move(thread));
      AcceptOneOfEach(door_);
    }
    return absl::OkStatus();
  }

  // Takes over a connection.
  void Serve(int fd) {
    if (transport_ == Transport::kTcp) {
      // A ping that waits behind data is never timed, so the kernel times the data.
      const int timeout_ms = static_cast<int>(tcp_timeout_.count());
      setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout_ms, sizeof timeout_ms);
      return serve_tcp_(fd);
    }
    // This way gRPC names the peer after the descriptor. All Unix peers have the same address.
    door_.daemon.leases.ForgetPeer(absl::StrCat("fd:", fd));
    grpc::AddInsecureChannelFromFd(server_.get(), fd);
  }

  void EndCalls() {
    // Leases never end by themselves, so gRPC is given just the time to flush the last replies.
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + 100ms);
  }

  // After EndCalls on every server.
  void Stop() {
    if (door_.queue == nullptr) return;
    // Nothing may be started on a queue that has been shut down.
    while (door_.alive > 0 || door_.daemon.in_flight > 0) std::this_thread::sleep_for(1ms);
    door_.queue->Shutdown();
    if (pollers_.empty()) poller_.Run(*door_.queue, {});  // A queue must be drained.
    pollers_.clear();
  }

 private:
  void Configure(grpc::ServerBuilder& builder, const ServerOptions& options) {
    builder.SetMaxReceiveMessageSize(ops::kMaxMessageBytes);
    builder.SetMaxSendMessageSize(ops::kMaxMessageBytes);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                               MostStreams(door_.daemon.leases.connection_limits()));
    LeaveRequestsCompressed(builder);
    for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP})
      builder.SetCompressionAlgorithmSupportStatus(algorithm, options.compression);
    // Clients may ping.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 4'000);
    if (transport_ == Transport::kUnix) {
      builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, INT_MAX);  // Never.
      return;
    }
    PingClients(builder, options.keepalive);
    door_.model_admins = options.model_admins;
    tcp_timeout_ = 2 * options.keepalive;
    serve_tcp_ = AddTcpAcceptor(builder, Credentials(options.tls));
  }

  Door door_;
  const Transport transport_;
  grpc::ResourceQuota quota_;
  std::chrono::milliseconds tcp_timeout_{};
  std::function<void(int fd)> serve_tcp_;
  std::shared_ptr<grpc::Service> reflection_;
  std::unique_ptr<grpc::Server> server_;
  Poller poller_;
  std::vector<std::jthread> pollers_;
};

Transport TransportOf(const Endpoint& endpoint) {
  return endpoint.local() ? Transport::kUnix : Transport::kTcp;
}

class GrpcServer final : public Server {
 public:
  GrpcServer(Daemon& daemon, Health& health) : daemon_(daemon), health_(health) {}

  // Stop must follow, even after a failure.
  absl::Status Listen(std::vector<Endpoint>& endpoints, const ServerOptions& options) {
    EXPERTD_RETURN_IF_ERROR(StartGrpc());
    for (const Endpoint& endpoint : endpoints)
      servers_.try_emplace(TransportOf(endpoint), daemon_, TransportOf(endpoint));
    daemon_.memory_limits.emplace_back([this] {
      const uint64_t share = std::max(AvailableHostBytes() / 4 * 3 / servers_.size(), kLeastQuota);
      for (auto& [transport, server] : servers_) server.SetQuota(share);
    })();
    for (auto& [transport, server] : servers_)
      EXPERTD_RETURN_IF_ERROR(server.Start(health_, options));
    for (const Endpoint& endpoint : endpoints) {
      if (!endpoint.local()) continue;
      EXPERTD_RETURN_IF_ERROR(
          ticket_servers_.emplace_back(endpoint.ticket_listener(), daemon_.tickets).Start());
    }
    const auto serve = [this](const Endpoint& endpoint, int fd) {
      health_.Advance(Health::State::kReady);  // This client may be quicker than the line below.
      servers_.at(TransportOf(endpoint)).Serve(fd);
    };
    EXPERTD_ASSIGN_OR_RETURN(
        listener_,
        Listener::Start(endpoints, {serve, std::bind_front(&Health::SetReachable, &health_)}));
    health_.Advance(Health::State::kReady);
    for (const Endpoint& endpoint : endpoints) addresses_.push_back(endpoint.Address());
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }

  void Stop(std::chrono::nanoseconds patience) override {
    daemon_.stopping = true;
    Region::LeavePagesToClients();
    health_.Advance(Health::State::kStopping);
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (daemon_.in_flight > 0 && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
    }
    daemon_.out_of_patience = true;
    // A client whose call is cancelled takes the daemon for gone, and the writes for finished.
    while (Withdrawable::WithdrawAll()) std::this_thread::sleep_for(1ms);
    listener_.reset();
    for (auto& [transport, server] : servers_) server.EndCalls();
    for (auto& [transport, server] : servers_) server.Stop();
  }

 private:
  Daemon& daemon_;
  Health& health_;
  std::map<Transport, TransportServer> servers_;
  std::list<TicketServer> ticket_servers_;
  std::unique_ptr<Listener> listener_;
  std::vector<std::string> addresses_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Daemon& daemon, Health& health,
                                                      std::vector<Endpoint>& endpoints,
                                                      const ServerOptions& options) {
  auto server = std::make_unique<GrpcServer>(daemon, health);
  absl::Status status = server->Listen(endpoints, options);
  if (status.ok()) return server;
  server->Stop({});
  return status;
}

}  // namespace expertd::service
