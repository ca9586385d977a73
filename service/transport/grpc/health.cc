#include "service/transport/grpc/health.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "grpc/health/v1/health.pb.h"
#include "grpcpp/ext/health_check_service_server_builder_option.h"
#include "grpcpp/generic/async_generic_service.h"
#include "grpcpp/grpcpp.h"
#include "service/base/status.h"
#include "service/transport/grpc/grpc_setup.h"
#include "service/transport/grpc/inflate.h"
#include "service/transport/grpc/listener.h"
#include "service/transport/grpc/reflection.h"
#include "service/transport/grpc/rpc.h"

namespace expertd::service {
namespace {

using HealthReply = grpc::health::v1::HealthCheckResponse;

constexpr size_t kMaxHealthRequestBytes = 4096;

absl::StatusOr<std::string> ServiceNamedIn(grpc::ByteBuffer& request) {
  EXPERTD_RETURN_IF_ERROR(Inflate(request, kMaxHealthRequestBytes));
  if (request.Length() > kMaxHealthRequestBytes) {
    return absl::ResourceExhaustedError(absl::StrCat("the request has ", request.Length(),
                                                     " bytes, but a health check may have ",
                                                     kMaxHealthRequestBytes));
  }
  grpc::Slice bytes;
  request.DumpToSingleSlice(&bytes);
  grpc::health::v1::HealthCheckRequest parsed;
  if (parsed.ParseFromArray(bytes.begin(), static_cast<int>(bytes.size()))) return parsed.service();
  return absl::InvalidArgumentError("the request is not a HealthCheckRequest");
}

}  // namespace

// One call of Check or Watch. It owns itself.
class Health::Reactor final : public grpc::ServerGenericBidiReactor {
 public:
  Reactor(Health& health, const std::string& method)
      : health_(health), watching_(method == "/grpc.health.v1.Health/Watch") {
    if (watching_ || method == "/grpc.health.v1.Health/Check") {
      StartRead(&request_);
    } else {
      End({grpc::UNIMPLEMENTED, ""});
    }
  }

  // Sends the service's status if that is news. It needs the lock.
  void Update() {
    const std::optional<bool> serving = health_.IsServing(service_);
    if (!serving && !watching_) return End({grpc::NOT_FOUND, "service name unknown"});
    const HealthReply::ServingStatus status = !serving   ? HealthReply::SERVICE_UNKNOWN
                                              : *serving ? HealthReply::SERVING
                                                         : HealthReply::NOT_SERVING;
    if (ended_ || writing_ || std::exchange(sent_, status) == status) return;
    HealthReply reply;
    reply.set_status(status);
    const grpc::Slice bytes(reply.SerializeAsString());
    reply_ = grpc::ByteBuffer(&bytes, 1);
    writing_ = true;
    ended_ = !watching_;
    watching_ ? StartWrite(&reply_) : StartWriteAndFinish(&reply_, {}, grpc::Status::OK);
  }

 private:
  void OnReadDone(bool ok) override {
    const absl::StatusOr<std::string> service =
        ok ? ServiceNamedIn(request_) : absl::InvalidArgumentError("the call has no request");
    request_.Clear();
    const std::lock_guard lock(health_.mutex_);
    if (!service.ok()) return End(ToGrpc(service.status()));
    service_ = *service;
    if (watching_) health_.watchers_.insert(this);
    Update();
  }

  void OnWriteDone(bool ok) override {
    const std::lock_guard lock(health_.mutex_);
    writing_ = false;
    ok ? Update() : End(grpc::Status::CANCELLED);
  }

  void OnCancel() override {
    const std::lock_guard lock(health_.mutex_);
    End(grpc::Status::CANCELLED);
  }

  void OnDone() override {
    {
      const std::lock_guard lock(health_.mutex_);
      health_.watchers_.erase(this);
    }
    delete this;
  }

  void End(const grpc::Status& status) {
    if (!std::exchange(ended_, true)) Finish(status);
  }

  Health& health_;
  const bool watching_;
  grpc::ByteBuffer request_;
  grpc::ByteBuffer reply_;
  std::string service_;
  HealthReply::ServingStatus sent_ = HealthReply::UNKNOWN;
  bool writing_ = false;
  bool ended_ = false;
};

class Health::GenericService final : public grpc::CallbackGenericService {
 public:
  explicit GenericService(Health& health) : health_(health) {}

 private:
  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    return new Reactor(health_, context->method());
  }

  Health& health_;
};

struct Health::Port {
  ~Port() {
    listener.reset();
    if (server) server->Shutdown(std::chrono::system_clock::now());
  }

  std::vector<Endpoint> endpoints;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<Listener> listener;
};

Health::Health() = default;

Health::~Health() = default;

absl::StatusOr<int> Health::Listen(const std::string& address) {
  const auto failed = [&](const absl::Status& cause) {
    return absl::Status(cause.code(),
                        absl::StrCat("cannot serve health on ", address, ": ", cause.message()));
  };
  EXPERTD_RETURN_IF_ERROR(StartGrpc());
  auto endpoints = Endpoint::Claim({.addresses = {address}, .beyond_loopback = true});
  if (!endpoints.ok()) return failed(endpoints.status());
  port_ = std::make_unique<Port>();
  port_->endpoints = *std::move(endpoints);
  grpc::ServerBuilder builder;
  LeaveOutReflection(builder);
  LeaveRequestsCompressed(builder);
  builder.SetMaxReceiveMessageSize(kMaxHealthRequestBytes);
  // Anyone may reach this port, and gRPC checks a request's size only once all of it has arrived.
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(32 << 20));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, 64);
  AddTo(builder);
  const auto serve = AddTcpAcceptor(builder, grpc::InsecureServerCredentials());
  port_->server = builder.BuildAndStart();
  if (port_->server == nullptr) return failed(absl::InternalError("gRPC did not start"));
  auto listener = Listener::Start(
      port_->endpoints,
      {.serve = [serve](const Endpoint&, int fd) { serve(fd); }, .uses_reserve = true});
  if (!listener.ok()) return failed(listener.status());
  port_->listener = *std::move(listener);
  return port_->endpoints.front().port();
}

void Health::AddTo(grpc::ServerBuilder& builder) {
  builder.SetOption(std::make_unique<grpc::HealthCheckServiceServerBuilderOption>(nullptr));
  const std::lock_guard lock(mutex_);
  builder.RegisterCallbackGenericService(
      services_.emplace_back(std::make_unique<GenericService>(*this)).get());
}

void Health::Advance(State state) {
  const std::lock_guard lock(mutex_);
  state_ = std::max(state_, state);
  Publish();
}

void Health::SetReachable(bool reachable) {
  const std::lock_guard lock(mutex_);
  reachable_ = reachable;
  Publish();
}

std::optional<bool> Health::IsServing(const std::string& service) const {
  if (service == "liveness") return reachable_ && state_ != State::kFailed;
  if (service.empty() || service == "readiness" || service == "expertd.v1.Expertd")
    return reachable_ && state_ == State::kReady;
  return std::nullopt;
}

void Health::Publish() {
  for (Reactor* watcher : watchers_) watcher->Update();
}

}  // namespace expertd::service
