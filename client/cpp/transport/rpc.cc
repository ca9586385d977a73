#include "client/cpp/transport/rpc.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>
#include <atomic>
#include <random>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/base/macros.h"
#include "client/cpp/wire/protocol.h"
#include "expertd/v1/execute.pb.h"

namespace expertd {
inline namespace api {
namespace {

using ProtoCodec = grpc::SerializationTraits<google::protobuf::Message>;

// After a connection has broken: a daemon that does not answer by then counts as gone.
constexpr absl::Duration kGoneAfter = absl::Seconds(5);
// The most threads that wait for gRPC to finish cancelling a call.
constexpr int kMostBackgroundCancels = 64;

absl::Time InOneSlice() { return absl::Now() + absl::FromChrono(kWaitSlice); }

// Other processes may use the same lease, so the count starts anywhere.
std::string NewCallName() {
  static std::atomic<uint64_t> last = uint64_t{std::random_device()()} << 32;
  return absl::StrCat(++last);
}

// Protobuf refuses only a message of 2 GiB, which no request reaches.
grpc::ByteBuffer SerialiseRequest(const google::protobuf::Message& request) {
  grpc::ByteBuffer bytes;
  bool owned = false;
  ProtoCodec::Serialize(request, &bytes, &owned);
  return bytes;
}

}  // namespace

// All that gRPC touches while the call is unfinished, so that it can outlive its caller.
struct Rpc::Operations {
  // The tag for one more operation.
  void* Add() {
    ++unfinished;
    return this;
  }

  bool FinishedBy(absl::Time time) {
    // To gRPC, a time before 1970 is never.
    const auto deadline = absl::ToChronoTime(std::max(time, absl::UnixEpoch()));
    for (; unfinished > 0; --unfinished) {
      void* tag = nullptr;
      bool succeeded = false;
      if (queue.AsyncNext(&tag, &succeeded, deadline) != grpc::CompletionQueue::GOT_EVENT)
        return false;
      ok &= succeeded;
    }
    return true;
  }

  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;  // Null for a unary call.
  grpc::ByteBuffer reply;
  grpc::Status status;
  int unfinished = 0;
  bool ok = true;  // No operation has failed.
};

Rpc::Rpc(const Peer& peer, bool named) : peer_(peer), operations_(std::make_shared<Operations>()) {
  if (peer_.lease.empty()) return;
  operations_->context.AddMetadata("expertd-lease", peer_.lease);
  if (!named) return;
  name_ = NewCallName();
  operations_->context.AddMetadata("expertd-call", name_);
}

Rpc::~Rpc() {
  if (operations_->unfinished == 0) return;
  Cancel();
  if (operations_->FinishedBy(InOneSlice())) return;
  // gRPC finishes no cancel while a write is blocked on the socket, which a daemon that has stopped
  // reading leaves full. So another thread waits for that, if one can be had.
  static std::atomic<int> waiting = 0;
  const auto wait = [operations = operations_] {
    operations->FinishedBy(absl::InfiniteFuture());
    --waiting;
  };
  if (++waiting > kMostBackgroundCancels) {
    wait();
    return;
  }
  try {
    std::thread(wait).detach();
  } catch (const std::system_error&) {
    wait();
  }
}

void Rpc::Cancel() { operations_->context.TryCancel(); }

bool Rpc::finished() { return operations_->FinishedBy(absl::InfinitePast()); }

absl::Status Rpc::Await(const WaitLimit& limit) {
  while (!operations_->FinishedBy(limit.SliceEnd())) {
    const absl::Status ended = limit.Check();
    if (absl::IsDeadlineExceeded(ended))
      return NoAnswer(ended.code(), peer_.address, ended.message());
    EXPERTD_CLIENT_TRY(ended);
  }
  // If the client was closed meanwhile, the call's lease has ended under it.
  return limit.closed ? ClosedError() : absl::OkStatus();
}

Rpc::Progress Rpc::AskToWithdraw(absl::Time deadline) const {
  v1::WithdrawRequest request;
  request.set_call(name_);
  v1::WithdrawResponse response;
  const std::atomic<bool> never_closed = false;
  const absl::Status asked =
      UnaryCall(peer_).Run(PathOf("Withdraw"), request, &response, {deadline, never_closed});
  if (!asked.ok() || !response.found()) return Progress::kUnknown;
  return response.running() ? Progress::kRunning : Progress::kStopped;
}

void Rpc::Withdraw() {
  if (name_.empty()) return;
  // In place of the caller's scope: only the call's own end cuts these waits short.
  const InterruptScope until_finished([this] { return finished(); });
  // A call that the daemon does not know is still on its way there, or its answer on the way back.
  while (!finished() && AskToWithdraw(absl::InfiniteFuture()) != Progress::kStopped) {
    operations_->FinishedBy(InOneSlice());
  }
}

void Rpc::AwaitStop() {
  const grpc::StatusCode code = operations_->status.error_code();
  if (name_.empty() ||
      (code != grpc::UNAVAILABLE && code != grpc::CANCELLED && code != grpc::RESOURCE_EXHAUSTED)) {
    return;
  }
  const InterruptScope uninterrupted([] { return false; });
  while (AskToWithdraw(absl::Now() + kGoneAfter) == Progress::kRunning)
    std::this_thread::sleep_for(kWaitSlice);
}

absl::Status Rpc::status() const {
  const std::string message = operations_->status.error_message();
  const auto code = static_cast<absl::StatusCode>(operations_->status.error_code());
  // This client did not cancel the call, as it would then read no status.
  if (code == absl::StatusCode::kCancelled) {
    return NoAnswer(absl::StatusCode::kUnavailable, peer_.address,
                    "the daemon has cancelled the call");
  }
  if (code != absl::StatusCode::kUnavailable && code != absl::StatusCode::kDeadlineExceeded) {
    return {code, message};
  }
  return NoAnswer(code, peer_.address, message);
}

absl::Status Rpc::ParseReply(const std::string& method, Message* response) {
  if (ProtoCodec::Deserialize(&operations_->reply, response).ok()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("the reply to ", method, " cannot be parsed"));
}

void UnaryCall::Start(const std::string& method, const grpc::ByteBuffer& request) {
  Operations& own = *operations_;
  // The call's memory belongs to the context.
  const auto call =
      grpc::GenericStub(peer_.channel).PrepareUnaryCall(&own.context, method, request, &own.queue);
  call->StartCall();
  call->Finish(&own.reply, &own.status, own.Add());
}

absl::Status UnaryCall::Run(const std::string& method, const grpc::ByteBuffer& request,
                            const WaitLimit& limit) {
  EXPERTD_CLIENT_TRY(CheckInterrupt());
  // gRPC's own deadline would end the call while the daemon may be writing.
  if (!in_place_) operations_->context.set_deadline(absl::ToChronoTime(limit.deadline));
  Start(method, request);
  const absl::Status waited = Await(limit);
  if (!waited.ok()) Withdraw();
  if (finished()) AwaitStop();
  return waited.ok() ? status() : waited;
}

absl::Status UnaryCall::Run(const std::string& method, const Message& request, Message* response,
                            const WaitLimit& limit) {
  EXPERTD_CLIENT_TRY(Run(method, SerialiseRequest(request), limit));
  return ParseReply(method, response);
}

absl::Status UnaryCall::Run(const std::string& method, const grpc::ByteBuffer& request,
                            grpc::ByteBuffer* response, const WaitLimit& limit) {
  EXPERTD_CLIENT_TRY(Run(method, request, limit));
  if (!operations_->reply.Valid())
    return absl::InternalError(absl::StrCat("the reply to ", method, " is missing"));
  response->Swap(&operations_->reply);
  return absl::OkStatus();
}

absl::Status UnaryCall::Deliver(const std::string& method, const Message& request,
                                const WaitLimit& limit) {
  Start(method, SerialiseRequest(request));
  EXPERTD_CLIENT_TRY(Await(limit));
  return status();
}

Stream::~Stream() {
  if (!open_ || operations_->unfinished > 0) return;
  Cancel();
  AskForStatus();
}

void Stream::AskForStatus() {
  open_ = false;
  operations_->stream->Finish(&operations_->status, operations_->Add());
}

absl::Status Stream::Exchange(const Message& request, Message* response, const WaitLimit& limit,
                              Options options) {
  EXPERTD_CLIENT_TRY(CheckInterrupt());
  Operations& own = *operations_;
  if (!std::exchange(open_, true)) {
    own.stream = grpc::GenericStub(peer_.channel).PrepareCall(&own.context, method_, &own.queue);
    own.stream->StartCall(own.Add());
    EXPERTD_CLIENT_TRY(Await(limit));
  }
  absl::Status waited;
  if (own.ok) {
    grpc::WriteOptions writing;
    if (options.last) writing.set_last_message();
    own.stream->Write(SerialiseRequest(request), writing, own.Add());
    own.stream->Read(&own.reply, own.Add());
    waited = Await(limit);
    if (!waited.ok() && options.in_place) Withdraw();
  }
  if (own.ok || !finished()) return waited.ok() ? ParseReply(method_, response) : waited;

  // The stream has ended.
  AskForStatus();
  own.FinishedBy(absl::InfiniteFuture());
  // A daemon that stops cancels its streams.
  if (own.status.ok() || own.status.error_code() == grpc::CANCELLED)
    own.status = {grpc::UNAVAILABLE, "the stream has ended"};
  if (options.in_place) AwaitStop();
  return waited.ok() ? status() : waited;
}

}  // namespace api
}  // namespace expertd
