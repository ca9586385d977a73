#include "client/cpp/transport/connection.h"

#include <grpc/grpc.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/cpp/base/fork.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/transport/grpc_channel.h"
#include "client/cpp/transport/in_place.h"
#include "client/cpp/transport/ping_answerer.h"
#include "client/cpp/transport/rpc.h"
#include "expertd/v1/memory.pb.h"
#include "expertd/v1/weights.pb.h"

namespace expertd {
inline namespace api {
namespace {

// A forked child has none of gRPC's threads, and shares its parent's epoll set: any use
// of gRPC there could take the parent's events.
bool GrpcIsInherited() {
  static const ProcessMark first_use;
  return first_use.forked();
}

std::string SocketPath(absl::string_view address) {
  if (!absl::ConsumePrefix(&address, "unix:")) return "";
  absl::ConsumePrefix(&address, "//");
  std::error_code ignored;
  return std::filesystem::absolute(std::string(address), ignored);
}

// The call was not run, or its daemon has gone.
bool IsLost(const absl::Status& status) {
  return absl::IsUnavailable(status) ||
         (absl::IsNotFound(status) && status.message() == "the lease is unknown or has ended");
}

}  // namespace

// All that is made anew by a reconnection. Calls in flight keep an old one alive.
struct Connection::Link {
  explicit Link(Peer to) : peer(std::move(to)) {}

  Peer peer;
  // No thread reads it after its first event: one that waited in gRPC would become the poller, and
  // every reply would then cost a further wake-up.
  Stream lease_stream{peer, "/expertd.v1.Expertd/OpenLease"};
  // These are guarded by the connection's mutex.
  std::vector<std::unique_ptr<Stream>> spare_streams;
  std::vector<std::unique_ptr<UnaryCall>> unanswered_releases;
};

struct Connection::State {
  // Null once closed.
  std::shared_ptr<Link> Current() {
    const std::lock_guard lock(mutex);
    return link;
  }

  // Held while a link is made, and taken before `mutex`. A signal handler may call meanwhile.
  std::recursive_timed_mutex linking;
  // Of the daemon's only model, unless it may load others. Guarded by `linking`.
  std::string fingerprint;

  std::jthread ping_answerer;  // Only TCP clients are pinged.

  std::mutex mutex;  // Guards the rest.
  std::shared_ptr<Link> link;
  std::string lease;  // It outlasts the link.
  // What each name stands for. The daemon's next lease inherits them.
  google::protobuf::Map<std::string, std::string> model_names;
};

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(ClientOptions options,
                                                             MakeChannels make_channels) {
  if (GrpcIsInherited()) return ForkedError();
  // Never undone: after a large write, gRPC's shutdown would hold the last Close up for 10 s.
  static std::once_flag once;
  std::call_once(once, grpc_init);
  auto connection = std::make_shared<Connection>(std::move(options), make_channels);
  const ClientOptions& settled = connection->options_;
  EXPERTD_CLIENT_TRY(connection->Relink(0, settled.connect_timeout));
  if (connection->socket_path_.empty()) {
    absl::StatusOr<std::jthread> answerer = StartPingAnswerer();
    if (!answerer.ok()) return answerer.status();
    connection->state_->ping_answerer = *std::move(answerer);
  }
  if (settled.door == Door::kAuto || settled.door == Door::kRing) {
    connection->rings_.Prime(settled.connect_timeout);
  }
  return connection;
}

Connection::Connection(ClientOptions options, MakeChannels make_channels)
    : options_(std::move(options)),
      socket_path_(SocketPath(options_.address)),
      state_(std::make_unique<State>()),
      ring_source_{options_, socket_path_, closed_,
                   [this](const Message& request, Message* response, absl::Duration timeout) {
                     return Call(PathOf("CreateRing"), request, response, timeout);
                   }},
      stream_channels_(make_channels(*this)) {}

Connection::~Connection() {
  if (GrpcIsInherited()) std::ignore = state_.release();
}

std::string Connection::lease() const {
  if (GrpcIsInherited()) return "";
  const std::lock_guard lock(state_->mutex);
  return state_->lease;
}

WaitLimit Connection::LimitIn(absl::Duration timeout) const {
  return {absl::Now() + timeout, closed_};
}

absl::Status Connection::Relink(uint64_t links, absl::Duration timeout) {
  const WaitLimit limit = LimitIn(timeout);
  std::unique_lock linking(state_->linking, std::defer_lock);
  while (!linking.try_lock_until(absl::ToChronoTime(limit.SliceEnd()))) {
    EXPERTD_CLIENT_TRY(limit.Check());
  }
  if (links_ != links) return absl::OkStatus();
  const auto channel = MakeChannel(options_);
  if (!channel.ok()) return channel.status();
  auto link = std::make_shared<Link>(Peer{options_.address, *channel});
  if (options_.lease) {
    v1::OpenLeaseRequest request;
    request.set_resume(lease());
    request.set_grace_seconds(std::clamp<int64_t>(
        absl::ToInt64Seconds(absl::Ceil(options_.grace, absl::Seconds(1))), 0, UINT32_MAX));
    std::unique_lock names(state_->mutex);
    *request.mutable_model_names() = state_->model_names;
    names.unlock();
    v1::LeaseEvent event;
    EXPERTD_CLIENT_TRY(link->lease_stream.Exchange(request, &event, limit, {.last = true}));
    const std::string& known = state_->fingerprint;
    if (!known.empty() && known != event.model_fingerprint() && event.lease() != request.resume()) {
      return absl::FailedPreconditionError(
          absl::StrCat("expertd at ", options_.address,
                       " has restarted with another model; connect anew to use that"));
    }
    state_->fingerprint = event.loads_models() ? "" : event.model_fingerprint();
    names.lock();
    state_->model_names.insert(event.model_names().begin(), event.model_names().end());
    names.unlock();
    loads_models_ = event.loads_models();
    sharded_ = event.sharded();
    orders_streams_ = event.stream_ordered_rings() && !socket_path_.empty();
    link->peer.lease = event.lease();
  }
  rings_.DropSpares();
  const std::lock_guard lock(state_->mutex);
  if (closed_) return ClosedError();
  if (links_ != links) return absl::OkStatus();  // A signal handler's call has reconnected.
  state_->lease = link->peer.lease;
  state_->link.swap(link);
  ++links_;
  return absl::OkStatus();
}

absl::Status Connection::LearnModelName(const std::string& name, Timeout timeout) {
  if (!loads_models_ || GrpcIsInherited()) return absl::OkStatus();
  constexpr size_t kFingerprintBytes = 64;
  const bool fingerprint =
      name.size() == kFingerprintBytes && std::ranges::all_of(name, absl::ascii_isxdigit);
  std::unique_lock lock(state_->mutex);
  if (fingerprint || state_->model_names.contains(name)) return absl::OkStatus();
  lock.unlock();
  v1::ListModelsResponse listed;
  EXPERTD_CLIENT_TRY(CallDaemon(this, "ListModels", v1::ListModelsRequest(), &listed, timeout));
  lock.lock();
  state_->model_names.insert(listed.model_names().begin(), listed.model_names().end());
  return absl::OkStatus();
}

absl::Status Connection::Reconnecting(Timeout timeout,
                                      absl::FunctionRef<absl::Status(absl::Duration)> call,
                                      Repeat repeat) {
  const uint64_t links = links_;
  const absl::Duration limit = timeout.value_or(options_.timeout);
  const absl::Time deadline = absl::Now() + limit;
  absl::Status status = call(limit);
  if (!IsLost(status)) return status;
  absl::Status linked = Relink(links, std::min(deadline - absl::Now(), options_.connect_timeout));
  if (!linked.ok()) {
    return absl::IsUnavailable(linked) || absl::IsDeadlineExceeded(linked) ? status : linked;
  }
  if (!absl::IsUnavailable(status)) return call(deadline - absl::Now());
  if (repeat == Repeat::kIfNotRun) return status;
  absl::Status again = call(deadline - absl::Now());
  return absl::IsUnavailable(again) ? status : again;  // The first error says more about the cause.
}

template <typename Payload>
absl::Status Connection::CallWith(const std::string& method, const Payload& request,
                                  Payload* response, absl::Duration timeout, Writes writes) {
  if (GrpcIsInherited()) return ForkedError();
  const std::shared_ptr<Link> link = state_->Current();
  if (link == nullptr) return ClosedError();
  return UnaryCall(link->peer, writes == Writes::kInPlace)
      .Run(method, request, response, LimitIn(timeout));
}

absl::Status Connection::Call(const std::string& method, const Message& request, Message* response,
                              absl::Duration timeout, Writes writes) {
  return CallWith(method, request, response, timeout, writes);
}

absl::Status Connection::Call(const std::string& method, const grpc::ByteBuffer& request,
                              grpc::ByteBuffer* response, absl::Duration timeout, Writes writes) {
  return CallWith(method, request, response, timeout, writes);
}

absl::Status Connection::Release(const std::string& method, const Message& request,
                                 absl::Duration timeout) {
  if (GrpcIsInherited()) return ForkedError();
  const std::shared_ptr<Link> link = state_->Current();
  if (link == nullptr) return ClosedError();
  auto call = std::make_unique<UnaryCall>(link->peer);
  absl::Status status = call->Deliver(method, request, LimitIn(timeout));
  const std::lock_guard lock(state_->mutex);
  link->unanswered_releases.push_back(std::move(call));
  std::erase_if(link->unanswered_releases, [](const auto& one) { return one->finished(); });
  return status;
}

absl::Status Connection::Execute(const Message& request, Message* response, absl::Duration timeout,
                                 Writes writes) {
  if (GrpcIsInherited()) return ForkedError();
  const std::shared_ptr<Link> link = state_->Current();
  if (link == nullptr) return ClosedError();
  std::unique_ptr<Stream> stream;
  if (const std::lock_guard lock(state_->mutex); !link->spare_streams.empty()) {
    stream = std::move(link->spare_streams.back());
    link->spare_streams.pop_back();
  }
  if (stream == nullptr)
    stream = std::make_unique<Stream>(link->peer, "/expertd.v1.Expertd/Execute");
  EXPERTD_CLIENT_TRY(stream->Exchange(request, response, LimitIn(timeout),
                                      {.in_place = writes == Writes::kInPlace}));
  const std::lock_guard lock(state_->mutex);
  link->spare_streams.push_back(std::move(stream));
  return absl::OkStatus();
}

void Connection::Close() {
  if (GrpcIsInherited()) return;
  stream_channels_->Close();
  rings_.Close();
  state_->ping_answerer.request_stop();
  if (v1::CloseLeaseResponse closed; options_.grace > absl::ZeroDuration()) {
    CallDaemon(this, "CloseLease", v1::CloseLeaseRequest(), &closed, absl::Seconds(2))
        .IgnoreError();
  }
  std::shared_ptr<Link> link;
  {
    const std::lock_guard lock(state_->mutex);
    closed_ = true;
    link.swap(state_->link);
  }
  // Calls in flight keep the link alive, and one may be on this very thread, under a signal
  // handler.
  if (link != nullptr) link->lease_stream.Cancel();
}

absl::Status CallDaemon(Connection* connection, const char* method,
                        const Connection::Message& request, Connection::Message* response,
                        Timeout timeout) {
  if (connection == nullptr) return ClosedError();
  const std::string_view name = method;
  const bool frees = name.starts_with("Release");
  const bool in_place = (name == "WriteRegion" || name == "CopyRegion") && !OutputsAreStaged();
  const Writes writes = in_place ? Writes::kInPlace : Writes::kReplyOnly;
  return connection->Reconnecting(timeout, [&](absl::Duration left) {
    if (frees) return connection->Release(PathOf(method), request, left);
    return connection->Call(PathOf(method), request, response, left, writes);
  });
}

}  // namespace api
}  // namespace expertd
