// This uses gRPC's completion queue and not its callback API. In gRPC 1.51 the callback API's
// threads sleep 100 ms after each idle second, and a call that arrives then waits for them.

#include "service/rpc/server.h"

#include <algorithm>
#include <functional>
#include <list>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "grpcpp/grpcpp.h"
#include "service/device/host_memory.h"
#include "service/device/status.h"
#include "service/rpc/poller.h"
#include "service/rpc/reflection.h"
#include "service/rpc/stream_rpcs.h"
#include "service/rpc/unary_rpc.h"

namespace expertd::service {
namespace {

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
  Accept(door, &Service::RequestTopkSoftmax);
  Accept(door, &Service::RequestRoute);
  Accept(door, &Service::RequestMoeAlignBlockSize);
  Accept(door, &Service::RequestMoePermute);
  Accept(door, &Service::RequestMoeUnpermute);
  Accept(door, &Service::RequestMoeSum);
  Accept(door, &Service::RequestFusedMoe);
  Accept(door, &Service::RequestMoeLayer);
  Accept(door, &Service::RequestPerTokenGroupQuant);
  Accept(door, &Service::RequestIndexerKQuantAndCache);
  Accept(door, &Service::RequestGatherIndexerKQuantCache);
  Accept(door, &Service::RequestFp8MqaLogits);
  Accept(door, &Service::RequestFp8PagedMqaLogits);
  Accept(door, &Service::RequestTopKPerRowPrefill);
  Accept(door, &Service::RequestTopKPerRowDecode);
  Accept(door, &Service::RequestIndexerSelect);
  Accept(door, &Service::RequestListDevices, {&daemon.housekeeping});
  Accept(door, &Service::RequestListModels, {&daemon.housekeeping});
  Accept(door, &Service::RequestCreateRegion, {&daemon.housekeeping});
  Accept(door, &Service::RequestWriteRegion, {&daemon.housekeeping});
  Accept(door, &Service::RequestReadRegion, {&daemon.housekeeping});
  Accept(door, &Service::RequestCopyRegion, {&daemon.housekeeping});
  Accept(door, &Service::RequestCreatePlan, {&daemon.housekeeping});
  Accept(door, &Service::RequestCreateRing, {&daemon.housekeeping});
  Accept(door, &Service::RequestLoadExperts, {&daemon.loading});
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

std::shared_ptr<grpc::ServerCredentials> Credentials(const Endpoint& endpoint, const Tls& tls) {
  if (!tls.enabled() || endpoint.ticket_listener() >= 0) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls.client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                            : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls.client_ca;
  options.pem_key_cert_pairs = {{tls.key, tls.certificate}};
  return grpc::SslServerCredentials(options);
}

void Configure(grpc::ServerBuilder& builder, std::chrono::milliseconds keepalive) {
  builder.SetMaxReceiveMessageSize(ops::kMaxMessageBytes);
  builder.SetMaxSendMessageSize(ops::kMaxMessageBytes);
  // A request can be admitted only once it has arrived. Until then, this bounds it. It is a last
  // resort before the kernel kills the daemon: gRPC cancels any client's streams, leases too.
  builder.SetResourceQuota(
      grpc::ResourceQuota().Resize(std::max(AvailableHostBytes() / 4 * 3, kLeastQuota)));
  // Else a second daemon could bind the same port, and get some of a lease's calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Ends the lease of a client whose machine has gone. An idle client answers only every 5 s.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive.count());
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 2 * keepalive.count());
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 4'000);
}

class GrpcServer final : public Server {
 public:
  GrpcServer(Daemon& daemon, Health& health) : door_{daemon}, health_(health) {}

  absl::Status Listen(const std::vector<Endpoint>& endpoints, const ServerOptions& options) {
    // Never undone: after a large write, gRPC's shutdown would hold the exit up for 10 s.
    grpc_init();
    reflection_ = NewReflectionRelay();
    grpc::ServerBuilder builder;
    Configure(builder, options.keepalive);
    // gRPC inflates a request whole, and only then checks its size.
    for (const auto algorithm : {GRPC_COMPRESS_DEFLATE, GRPC_COMPRESS_GZIP})
      builder.SetCompressionAlgorithmSupportStatus(algorithm, options.compression);
    LeaveOutReflection(builder);
    builder.RegisterService(reflection_.get());
    builder.RegisterService(&door_.service);
    door_.queue = builder.AddCompletionQueue();
    std::vector<int> ports(endpoints.size());
    std::vector<std::string> targets;
    for (size_t i = 0; i < endpoints.size(); ++i) {
      targets.push_back(endpoints[i].Target());
      builder.AddListeningPort(targets[i], Credentials(endpoints[i], options.tls), &ports[i]);
    }
    {
      const GroupSocketMode mode;
      server_ = builder.BuildAndStart();
    }
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("cannot listen on ", absl::StrJoin(targets, ","),
                                                 ": an address is in use or not this machine's"));
    }
    health_.Advance(Health::State::kReady);
    health_.Add(*server_);
    absl::Status status;
    for (size_t i = 0; i < endpoints.size(); ++i) {
      status.Update(endpoints[i].GiveToGroup());
      addresses_.push_back(endpoints[i].Address(ports[i]));
      const int listener = endpoints[i].ticket_listener();
      if (listener >= 0) ticket_servers_.emplace_back(listener, door_.daemon.tickets);
    }
    for (int i = 0; i < kPollingThreads; ++i) {
      AcceptOneOfEach(door_);
      pollers_.emplace_back([this] { poller_.Run(*door_.queue, PollingSpin(door_.daemon)); });
    }
    if (!status.ok()) Stop({});
    return status;
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }

  void Stop(std::chrono::nanoseconds patience) override {
    using std::chrono_literals::operator""ms;
    Daemon& daemon = door_.daemon;
    daemon.stopping = true;
    Region::LeavePagesToClients();
    health_.Advance(Health::State::kStopping);
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (daemon.in_flight > 0 && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(1ms);
    }
    health_.Remove(*server_);
    // Leases never end by themselves, so gRPC is given just the time to flush the last replies.
    server_->Shutdown(std::chrono::system_clock::now() + 100ms);
    // Nothing may be started on a queue that has been shut down.
    while (door_.alive > 0 || daemon.in_flight > 0) std::this_thread::sleep_for(1ms);
    door_.queue->Shutdown();
    pollers_.clear();
  }

 private:
  Door door_;
  Health& health_;
  std::shared_ptr<grpc::Service> reflection_;
  std::unique_ptr<grpc::Server> server_;
  Poller poller_;
  std::vector<std::jthread> pollers_;
  std::list<TicketServer> ticket_servers_;
  std::vector<std::string> addresses_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Daemon& daemon, Health& health,
                                                      const std::vector<Endpoint>& endpoints,
                                                      const ServerOptions& options) {
  auto server = std::make_unique<GrpcServer>(daemon, health);
  EXPERTD_RETURN_IF_ERROR(server->Listen(endpoints, options));
  return server;
}

}  // namespace expertd::service
