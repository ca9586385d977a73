#include "service/transport/grpc/stream_rpcs.h"

#include <optional>
#include <utility>

#include "service/handlers/precheck.h"
#include "service/handlers/session.h"
#include "service/transport/grpc/inflate.h"
#include "service/transport/grpc/methods.h"
#include "service/transport/grpc/withdrawable.h"

namespace expertd::service {
namespace {

absl::StatusOr<ModelNames> InheritedNames(const v1::OpenLeaseRequest& request) {
  constexpr size_t kFingerprintBytes = 64, kMostBytes = 32 << 10;
  ModelNames names;
  size_t bytes = 0;
  for (const auto& [name, fingerprint] : request.model_names()) {
    bytes += name.size() + kFingerprintBytes;
    if (fingerprint.size() != kFingerprintBytes || bytes > kMostBytes) {
      return absl::InvalidArgumentError("model_names must be a LeaseEvent's, and at most 32 KiB");
    }
    names.emplace(name, fingerprint);
  }
  return names;
}

// Holds a lease open until the stream ends.
class LeaseRpc final : Rpc {
 public:
  explicit LeaseRpc(Door& door) : Rpc(door) {
    static const int method = MethodIndex(*v1::OpenLeaseRequest::descriptor());
    context_.AsyncNotifyWhenDone(&settled_);
    grpc::ServerCompletionQueue* const queue = door_.queue.get();
    door_.service.RequestAsyncServerStreaming(method, &context_, &received_, &writer_, queue, queue,
                                              &arrived_);
  }

 private:
  void OnArrived(bool ok) {
    if (!ok) return delete this;  // A call that never began is never reported done.
    AcceptLease(door_);
    Daemon& daemon = door_.daemon;
    const absl::StatusOr<std::string> lease = Attach();
    received_.Clear();
    daemon.metrics.CountCall(daemon.metrics.Of("OpenLease"), lease.status().code());
    if (!lease.ok()) return writer_.Finish(ToGrpc(lease.status()), &settled_);
    event_.set_lease(*lease);
    event_.set_stream_ordered_rings(true);
    writer_.Write(event_, &settled_);
  }

  absl::StatusOr<std::string> Attach() {
    EXPERTD_RETURN_IF_ERROR(door_.daemon.CheckServing());
    v1::OpenLeaseRequest request;
    EXPERTD_RETURN_IF_ERROR(Inflate(received_, kMaxRequestFields));
    EXPERTD_RETURN_IF_ERROR(ParseRequest(received_, request, 0));
    EXPERTD_ASSIGN_OR_RETURN(ModelNames inherited, InheritedNames(request));
    absl::StatusOr<std::string> id = door_.daemon.leases.Attach(
        request.resume(), std::chrono::seconds(request.grace_seconds()), context_.peer());
    if (id.ok()) TellOfModels(*id, std::move(inherited));
    return id;
  }

  void TellOfModels(const std::string& id, ModelNames inherited) {
    const absl::StatusOr<std::shared_ptr<Lease>> lease = door_.daemon.leases.Find(id);
    if (!lease.ok()) return;  // It has been closed already.
    ModelSet& models = door_.daemon.models;
    const uint64_t number = (*lease)->number();
    const ModelNames names = models.BindNames(number, *lease, std::move(inherited));
    event_.mutable_model_names()->insert(names.begin(), names.end());
    event_.set_loads_models(door_.daemon.loads_models);
    if (const absl::StatusOr<ModelHold> unnamed = models.Find("", "", number); unnamed.ok())
      event_.set_model_fingerprint((*unnamed)->model.fingerprint);
    for (const ModelHold& each : models.List()) event_.set_sharded(each->model.shard.count > 1);
  }

  grpc::ServerContext context_;
  grpc::ByteBuffer received_;
  v1::LeaseEvent event_;
  grpc::ServerAsyncWriter<v1::LeaseEvent> writer_{&context_};
  std::atomic<int> unsettled_ = 2;  // The write and the end of the stream, in either order.
  Event arrived_ = [this](bool ok) { OnArrived(ok); };
  Event settled_ = [this](bool) {
    if (--unsettled_ > 0) return;
    door_.daemon.leases.Detach(event_.lease());
    delete this;
  };
};

// Reads, runs and writes in turn. Requests that are sent ahead wait in gRPC's window.
class ExecuteRpc final : Rpc {
 public:
  explicit ExecuteRpc(Door& door) : Rpc(door) {
    context_.AsyncNotifyWhenDone(&done_);
    grpc::ServerCompletionQueue* const queue = door_.queue.get();
    door_.service.RequestExecute(&context_, &stream_, queue, queue, &arrived_);
  }

 private:
  class StreamSession final : public Session {
   public:
    StreamSession(ExecuteRpc& rpc, std::shared_ptr<Lease> lease)
        : Session(rpc.door_.daemon, std::move(lease)), rpc_(rpc) {}

    using Session::Execute;

   private:
    bool Begin() override {
      return !rpc_.ended_ && std::chrono::system_clock::now() <= rpc_.context_.deadline() &&
             rpc_.withdrawable_.Begin();
    }

    void Answer(const v1::ExecuteResponse& response) override {
      rpc_.withdrawable_.End();
      const grpc::Slice bytes(response.ByteSizeLong());
      response.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(bytes.begin()));
      rpc_.stream_.Write(grpc::ByteBuffer(&bytes, 1), &rpc_.written_);
    }

    void KeepUntilSent(Charge reply) override { rpc_.reply_charge_ = std::move(reply); }

    ExecuteRpc& rpc_;
  };

  void OnArrived(bool ok) {
    if (!ok) return delete this;
    new ExecuteRpc(door_);
    const absl::StatusOr<std::shared_ptr<Lease>> lease = FindLease(context_);
    if (!lease.ok()) return stream_.Finish(ToGrpc(lease.status()), &settled_);
    absl::StatusOr<Charge> charge = (*lease)->Take(Resource::kStreams);
    if (!charge.ok()) return stream_.Finish(ToGrpc(charge.status()), &settled_);
    charge_ = *std::move(charge);
    withdrawable_.Register(context_);
    session_.emplace(*this, *lease);
    stream_.Read(&request_, &read_);
  }

  void OnRead(bool ok) {
    if (!ok) return stream_.Finish(grpc::Status::OK, &settled_);
    if (const absl::Status bad = Inflate(request_, door_.daemon.max_request_bytes); !bad.ok())
      return stream_.Finish(ToGrpc(bad), &settled_);
    ++door_.daemon.in_flight;
    grpc::Slice bytes;
    request_.DumpToSingleSlice(&bytes);
    request_.Clear();
    session_->Execute({reinterpret_cast<const char*>(bytes.begin()), bytes.size()});
  }

  void OnWritten(bool ok) {
    reply_charge_.reset();
    --door_.daemon.in_flight;
    ok ? stream_.Read(&request_, &read_) : stream_.Finish(grpc::Status::CANCELLED, &settled_);
  }

  void Settle() {
    if (--unsettled_ == 0) delete this;
  }

  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context_};
  Withdrawable withdrawable_;
  grpc::ByteBuffer request_;
  Charge charge_;
  Charge reply_charge_;
  std::optional<StreamSession> session_;
  std::atomic<bool> ended_ = false;
  std::atomic<int> unsettled_ = 2;  // Finish and the end of the stream, in either order.
  Event arrived_ = [this](bool ok) { OnArrived(ok); };
  Event read_ = [this](bool ok) { OnRead(ok); };
  Event written_ = [this](bool ok) { OnWritten(ok); };
  Event settled_ = [this](bool) { Settle(); };
  Event done_ = [this](bool) {
    ended_ = true;
    Settle();
  };
};

// It waits for no thread and counts towards no limit, and a daemon that is stopping answers it too.
class WithdrawRpc final : Rpc {
 public:
  explicit WithdrawRpc(Door& door) : Rpc(door) {
    static const int method = MethodIndex(*v1::WithdrawRequest::descriptor());
    grpc::ServerCompletionQueue* const queue = door_.queue.get();
    door_.service.RequestAsyncUnary(method, &context_, &received_, &writer_, queue, queue,
                                    &arrived_);
  }

 private:
  void OnArrived(bool ok) {
    if (!ok) return delete this;
    new WithdrawRpc(door_);
    v1::WithdrawRequest request;
    const absl::Status parsed = Parse(request);
    door_.daemon.metrics.CountCall(door_.daemon.metrics.Of("Withdraw"), parsed.code());
    if (!parsed.ok()) return writer_.FinishWithError(ToGrpc(parsed), &replied_);
    writer_.Finish(Withdrawable::Withdraw(context_, request.call()), grpc::Status::OK, &replied_);
  }

  absl::Status Parse(v1::WithdrawRequest& request) {
    EXPERTD_RETURN_IF_ERROR(Inflate(received_, kMaxRequestFields));
    EXPERTD_RETURN_IF_ERROR(door_.daemon.CheckMessageSize(received_.Length()));
    return ParseRequest(received_, request, 0);
  }

  grpc::ServerContext context_;
  grpc::ByteBuffer received_;
  grpc::ServerAsyncResponseWriter<v1::WithdrawResponse> writer_{&context_};
  Event arrived_ = [this](bool ok) { OnArrived(ok); };
  Event replied_ = [this](bool) { delete this; };
};

}  // namespace

void AcceptLease(Door& door) { new LeaseRpc(door); }

void AcceptExecute(Door& door) {
  new ExecuteRpc(door);
  new WithdrawRpc(door);
}

}  // namespace expertd::service
