// A gRPC call with one request and one reply.

#ifndef EXPERTD_SERVICE_TRANSPORT_GRPC_UNARY_RPC_H_
#define EXPERTD_SERVICE_TRANSPORT_GRPC_UNARY_RPC_H_

#include <chrono>
#include <concepts>
#include <memory>
#include <utility>

#include "common/bulk.h"
#include "service/handlers/inline_memory.h"
#include "service/handlers/submission.h"
#include "service/transport/grpc/inflate.h"
#include "service/transport/grpc/methods.h"
#include "service/transport/grpc/rpc.h"
#include "service/transport/grpc/withdrawable.h"

namespace expertd::service {

// Only ordinary calls count towards the limits of calls, and only releases are served even late.
enum class Purpose { kOrdinary, kWatching, kReleasing };

struct Treatment {
  Workers* workers = nullptr;  // For all but ops, which never block.
  Purpose purpose = Purpose::kOrdinary;
};

// Connections that wait for metrics. They take turns, one call each.
inline constexpr size_t kMaxWatchers = 64;

// The request and the response that free what a call has made.
inline auto ReleaseOf(const v1::CreateRegionResponse& made) {
  std::pair<v1::ReleaseRegionRequest, v1::ReleaseRegionResponse> release;
  release.first.set_region(made.region());
  return release;
}

inline auto ReleaseOf(const v1::LoadExpertsResponse& made) {
  std::pair<v1::ReleaseExpertsRequest, v1::ReleaseExpertsResponse> release;
  release.first.set_handle(made.handle());
  return release;
}

inline auto ReleaseOf(const v1::CreatePlanResponse& made) {
  std::pair<v1::ReleasePlanRequest, v1::ReleasePlanResponse> release;
  release.first.set_plan(made.plan());
  return release;
}

template <typename Request, typename Response>
class UnaryRpc final : Rpc, Caller {
 public:
  UnaryRpc(Door& door, Treatment treatment) : Rpc(door), treatment_(treatment) {
    static const int method = MethodIndex(*Request::descriptor());
    context_.AsyncNotifyWhenDone(&done_);
    grpc::ServerCompletionQueue* const queue = door_.queue.get();
    door_.service.RequestAsyncUnary(method, &context_, &received_, &writer_, queue, queue,
                                    &arrived_);
  }

 private:
  static constexpr bool kChangesModels =
      std::same_as<Request, v1::LoadModelRequest> || std::same_as<Request, v1::UnloadModelRequest>;
  static constexpr bool kMapsWeights = std::same_as<Request, v1::MapLayerRequest> ||
                                       std::same_as<Request, v1::OpenCacheRequest> ||
                                       std::same_as<Request, v1::ReportMappedRequest>;

  void OnArrived(bool ok) {
    if (!ok) return delete this;
    ++door_.daemon.in_flight;
    Serve();
    // Only now, so that this call does not wait for it. Each polling thread has one such place.
    new UnaryRpc(door_, treatment_);
    Settle();
  }

  void Serve() {
    if (const absl::Status refused = Admit(); !refused.ok()) return Reply(refused);
    if constexpr (requires { request_.options(); }) {
      const auto submission = std::make_shared<Submission>(door_.daemon, *lease_);
      absl::Status checked = submission->Add(request_, response_);
      if (checked.ok()) checked = AdmitReply(submission->reply_bytes());
      if (checked.ok()) return submission->Start(*this);
      submission->LetGo();
      Reply(checked);
    } else {
      if constexpr (std::same_as<Request, v1::ReadRegionRequest>) {
        // The handler refuses one that no reply could hold.
        const absl::Status admitted =
            AdmitReply(request_.bytes() > kMaxReplyData ? 0 : request_.bytes());
        if (!admitted.ok()) return Reply(admitted);
      }
      const auto handle = [this] { Reply(RunHandler()); };
      if (treatment_.purpose == Purpose::kReleasing) return treatment_.workers->Post(handle);
      treatment_.workers->PostFor(lease_->connection(), handle);
    }
  }

  absl::Status RunHandler() {
    if (treatment_.purpose != Purpose::kReleasing && !Begin()) {
      return absl::DeadlineExceededError("the caller gave up while the call was queued");
    }
    if constexpr (kChangesModels) {
      return Handle(request_, response_, door_.daemon, [this] { return Abandoned(); });
    } else if constexpr (kMapsWeights) {
      return Handle(request_, response_, door_.daemon, *lease_, {UnixSocketOf(context_)});
    } else {
      EXPERTD_RETURN_IF_ERROR(Handle(request_, response_, door_.daemon, *lease_));
    }
    if constexpr (requires { ReleaseOf(response_); }) {
      // Nobody would learn the handle, so what it names would last as long as the lease.
      if (Abandoned()) {
        auto [release, released] = ReleaseOf(response_);
        EXPERTD_RETURN_IF_ERROR(Handle(release, released, door_.daemon, *lease_));
        return absl::DeadlineExceededError("the caller gave up while the call ran");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Admit() {
    EXPERTD_RETURN_IF_ERROR(door_.daemon.CheckServing());
    EXPERTD_ASSIGN_OR_RETURN(lease_, FindLease(context_));
    if constexpr (kChangesModels) EXPERTD_RETURN_IF_ERROR(CheckMayChangeModels(context_));
    withdrawable_.Register(context_);
    if (treatment_.purpose == Purpose::kWatching && treatment_.workers->waiting() >= kMaxWatchers) {
      return absl::ResourceExhaustedError("too many calls for metrics are waiting");
    }
    if (treatment_.purpose == Purpose::kOrdinary) {
      EXPERTD_ASSIGN_OR_RETURN(in_flight_, lease_->Take(Resource::kCalls));
    }
    EXPERTD_RETURN_IF_ERROR(Inflate(received_, door_.daemon.max_request_bytes));
    const uint64_t bytes = received_.Length();
    EXPERTD_RETURN_IF_ERROR(door_.daemon.CheckMessageSize(bytes));
    EXPERTD_ASSIGN_OR_RETURN(request_charge_,
                             AdmitInline(door_.daemon, *lease_, "the request", bytes));
    large_ = bytes >= v1::kBulkBytes;
    return ParseRequest(received_, request_, lease_->number());
  }

  absl::Status AdmitReply(uint64_t bytes) {
    EXPERTD_ASSIGN_OR_RETURN(reply_charge_, AdmitInline(door_.daemon, *lease_, "the reply", bytes));
    return absl::OkStatus();
  }

  bool Abandoned() const {
    return ended_ || std::chrono::system_clock::now() > context_.deadline();
  }

  bool Begin() override { return !Abandoned() && withdrawable_.Begin(); }

  void Settle() {
    if (--unsettled_ == 0) delete this;
  }

  void Reply(const absl::Status& status) override {
    withdrawable_.End();
    in_flight_.reset();  // First, or the client's next call could find the limit still reached.
    request_charge_.reset();
    received_.Clear();
    if (large_) RecycleRequest(request_, lease_->number());
    Metrics& metrics = door_.daemon.metrics;
    metrics.CountCall(metrics.Of(Request::descriptor()->name()), status.code());
    if (status.ok()) {
      return writer_.Finish(SerialiseReply(response_, lease_->number()), grpc::Status::OK,
                            &replied_);
    }
    reply_charge_.reset();
    writer_.FinishWithError(ToGrpc(status), &replied_);
  }

  const Treatment treatment_;
  grpc::ServerContext context_;
  Withdrawable withdrawable_;
  grpc::ByteBuffer received_;
  bool large_ = false;
  Request request_;
  Response response_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer_{&context_};
  std::shared_ptr<Lease> lease_;
  Charge in_flight_;
  Charge request_charge_;
  Charge reply_charge_;  // Until the client has taken the reply.
  std::atomic<bool> ended_ = false;
  std::atomic<int> unsettled_ = 3;  // Its arrival, its reply and its end, in any order.
  Event arrived_ = [this](bool ok) { OnArrived(ok); };
  Event replied_ = [this](bool) {
    reply_charge_.reset();
    --door_.daemon.in_flight;
    Settle();
  };
  Event done_ = [this](bool) {
    ended_ = true;
    Settle();
  };
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_TRANSPORT_GRPC_UNARY_RPC_H_
