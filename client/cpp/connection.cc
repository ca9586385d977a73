#include "client/cpp/connection.h"

#include <grpc/grpc.h>

#include <algorithm>
#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/cpp/channel.h"
#include "client/cpp/fork.h"
#include "client/cpp/macros.h"
#include "client/cpp/stream.h"
#include "expertd/v1/memory.pb.h"

namespace expertd {
inline namespace api {
namespace {

constexpr char kLeaseKey[] = "expertd-lease";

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

absl::Status FromGrpc(const grpc::Status& status, const std::string& address) {
  if (status.ok()) return absl::OkStatus();
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  // Not by this client, whose own cancelling is Close's to report.
  if (code == absl::StatusCode::kCancelled)
    return NoAnswer(absl::StatusCode::kUnavailable, address, "the daemon has cancelled the call");
  if (code != absl::StatusCode::kUnavailable && code != absl::StatusCode::kDeadlineExceeded) {
    return {code, status.error_message()};
  }
  return NoAnswer(code, address, status.error_message());
}

// The call was not run, or its daemon has gone.
bool IsLost(const absl::Status& status) {
  return absl::IsUnavailable(status) ||
         (absl::IsNotFound(status) && status.message() == "the lease is unknown or has ended");
}

}  // namespace

// All that is made anew by a reconnection. Calls in flight keep an old one alive.
struct Connection::Link {
  explicit Link(std::shared_ptr<grpc::Channel> to) : channel(std::move(to)), stub(channel) {}

  std::shared_ptr<grpc::Channel> channel;
  Stub stub;
  std::string lease;
  // No thread reads it after its first event: one that waited in gRPC would become the poller, and
  // every reply would then cost a further wake-up.
  Stream lease_stream{"/expertd.v1.Expertd/OpenLease"};
  std::vector<std::unique_ptr<Stream>> spare_streams;  // Guarded by the connection's mutex.
};

struct Connection::State {
  // Null once closed.
  std::shared_ptr<Link> Current() {
    const std::lock_guard lock(mutex);
    return link;
  }

  // Runs `call`, which Close cancels through `context`. If it was closed meanwhile, even a call
  // that succeeded is about to lose its regions' contents.
  absl::Status Track(grpc::ClientContext& context, const std::string& address,
                     absl::FunctionRef<grpc::Status()> call) {
    std::unique_lock lock(mutex);
    if (closed) return ClosedError();
    calls.push_back(&context);
    lock.unlock();
    const grpc::Status status = call();
    lock.lock();
    std::erase(calls, &context);
    if (!closed) return FromGrpc(status, address);
    idle.notify_all();
    return ClosedError();
  }

  std::timed_mutex linking;                // Held while a link is made. Taken before `mutex`.
  std::optional<std::string> fingerprint;  // Guarded by `linking`.

  std::mutex mutex;  // Guards the rest.
  std::condition_variable idle;
  bool closed = false;
  std::vector<grpc::ClientContext*> calls;
  std::shared_ptr<Link> link;
  std::string lease;  // It outlasts the link.
};

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(ClientOptions options) {
  if (GrpcIsInherited()) return ForkedError();
  // Never undone: after a large write, gRPC's shutdown would hold the last Close up for 10 s.
  static std::once_flag once;
  std::call_once(once, grpc_init);
  auto connection = std::make_shared<Connection>(std::move(options));
  const ClientOptions& settled = connection->options_;
  EXPERTD_CLIENT_TRY(connection->Relink(0, settled.connect_timeout));
  if (settled.door == Door::kAuto || settled.door == Door::kRing) {
    connection->rings_.Prime(settled.connect_timeout);
  }
  return connection;
}

Connection::Connection(ClientOptions options)
    : options_(std::move(options)),
      socket_path_(SocketPath(options_.address)),
      state_(std::make_unique<State>()) {}

Connection::~Connection() {
  if (GrpcIsInherited()) std::ignore = state_.release();
}

std::string Connection::lease() const {
  if (GrpcIsInherited()) return "";
  const std::lock_guard lock(state_->mutex);
  return state_->lease;
}

absl::Status Connection::Relink(uint64_t links, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + std::min(timeout, absl::Hours(24));
  const std::unique_lock linking(state_->linking, absl::ToChronoTime(deadline));
  if (!linking) return absl::DeadlineExceededError("another thread is still reconnecting");
  if (links_ != links) return absl::OkStatus();
  const auto channel = MakeChannel(options_);
  if (!channel.ok()) return channel.status();
  auto link = std::make_shared<Link>(*channel);
  if (options_.lease) {
    v1::OpenLeaseRequest request;
    request.set_resume(lease());
    request.set_grace_seconds(std::clamp<int64_t>(
        absl::ToInt64Seconds(absl::Ceil(options_.grace, absl::Seconds(1))), 0, UINT32_MAX));
    v1::LeaseEvent event;
    EXPERTD_CLIENT_TRY(state_->Track(link->lease_stream.context(), options_.address, [&] {
      return link->lease_stream.Exchange(link->stub, request, &event, deadline,
                                         grpc::WriteOptions().set_last_message());
    }));
    const std::string known = state_->fingerprint.value_or("");
    if (!known.empty() && known != event.model_fingerprint()) {
      return absl::FailedPreconditionError(
          absl::StrCat("expertd at ", options_.address,
                       " has restarted with another model; connect anew to use that"));
    }
    state_->fingerprint = event.model_fingerprint();
    sharded_ = event.sharded();
    orders_streams_ = event.stream_ordered_rings() && !socket_path_.empty();
    link->lease = event.lease();
  }
  rings_.DropSpares();
  const std::lock_guard lock(state_->mutex);
  if (state_->closed) return ClosedError();
  state_->lease = link->lease;
  state_->link.swap(link);
  ++links_;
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
  return absl::IsUnavailable(again) ? status : again;  // The first says more about the cause.
}

template <typename Payload>
absl::Status Connection::CallWith(const std::string& method, const Payload& request,
                                  Payload* response, absl::Duration timeout) {
  if (GrpcIsInherited()) return ForkedError();
  const std::shared_ptr<Link> link = state_->Current();
  if (link == nullptr) return ClosedError();
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  if (!link->lease.empty()) context.AddMetadata(kLeaseKey, link->lease);
  return state_->Track(context, options_.address, [&] {
    grpc::Status status;
    const auto call = grpc::TemplatedGenericStub<Payload, Payload>(link->channel)
                          .PrepareUnaryCall(&context, method, request, &queue);
    call->StartCall();
    call->Finish(response, &status, this);
    if (Await(queue) || !status.ok()) return status;
    return grpc::Status(grpc::INTERNAL, absl::StrCat("the reply to ", method, " cannot be parsed"));
  });
}

absl::Status Connection::Call(const std::string& method, const Message& request, Message* response,
                              absl::Duration timeout) {
  return CallWith(method, request, response, timeout);
}

absl::Status Connection::Call(const std::string& method, const grpc::ByteBuffer& request,
                              grpc::ByteBuffer* response, absl::Duration timeout) {
  return CallWith(method, request, response, timeout);
}

absl::Status Connection::Execute(const Message& request, Message* response,
                                 absl::Duration timeout) {
  if (GrpcIsInherited()) return ForkedError();
  const std::shared_ptr<Link> link = state_->Current();
  if (link == nullptr) return ClosedError();
  std::unique_ptr<Stream> stream;
  if (const std::lock_guard lock(state_->mutex); !link->spare_streams.empty()) {
    stream = std::move(link->spare_streams.back());
    link->spare_streams.pop_back();
  }
  if (stream == nullptr) {
    stream = std::make_unique<Stream>("/expertd.v1.Expertd/Execute");
    if (!link->lease.empty()) stream->context().AddMetadata(kLeaseKey, link->lease);
  }
  EXPERTD_CLIENT_TRY(state_->Track(stream->context(), options_.address, [&] {
    return stream->Exchange(link->stub, request, response, absl::Now() + timeout);
  }));
  const std::lock_guard lock(state_->mutex);
  link->spare_streams.push_back(std::move(stream));
  return absl::OkStatus();
}

void Connection::Close() {
  if (GrpcIsInherited()) return;
  lanes_.Close();
  rings_.Close();
  if (v1::CloseLeaseResponse closed; options_.grace > absl::ZeroDuration()) {
    CallDaemon(this, "CloseLease", v1::CloseLeaseRequest(), &closed, absl::Seconds(2))
        .IgnoreError();
  }
  std::unique_lock lock(state_->mutex);
  state_->closed = true;
  for (grpc::ClientContext* call : state_->calls) call->TryCancel();
  state_->idle.wait(lock, [this] { return state_->calls.empty(); });
  state_->link.reset();
}

std::string PathOf(absl::string_view method) {
  return absl::StrCat("/expertd.v1.Expertd/", method);
}

absl::Status CallDaemon(Connection* connection, const char* method,
                        const Connection::Message& request, Connection::Message* response,
                        Timeout timeout) {
  if (connection == nullptr) return ClosedError();
  return connection->Reconnecting(timeout, [&](absl::Duration left) {
    return connection->Call(PathOf(method), request, response, left);
  });
}

absl::Status ClosedError() { return absl::FailedPreconditionError("the client is closed"); }

absl::Status ForkedError() {
  return absl::FailedPreconditionError(
      "this process was forked from one that had connected to expertd, and gRPC does not survive "
      "fork(); start the process afresh (in Python, with the 'spawn' method)");
}

absl::Status NoAnswer(absl::StatusCode code, absl::string_view address, absl::string_view cause) {
  return {code, absl::StrCat("no answer from expertd at ", address, ": ", cause)};
}

}  // namespace api
}  // namespace expertd
