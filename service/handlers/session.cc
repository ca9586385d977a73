#include "service/handlers/session.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <deque>
#include <utility>

#include "service/handlers/inline_memory.h"
#include "service/handlers/plan.h"
#include "service/handlers/precheck.h"

namespace expertd::service {
namespace {

constexpr size_t kMaxRememberedBytes = 2048;  // Of one request.
constexpr size_t kMaxRememberedOps = 512;
constexpr size_t kRememberedOpBytes = 5 << 10;  // About what each takes.
// So few take less than an open stream does. More count in the lease's bytes.
constexpr size_t kUncountedOps = 16;

absl::Status ParseExecuteRequest(absl::string_view bytes, v1::ExecuteRequest& request) {
  const int length = static_cast<int>(bytes.size());
  bool sound = true;
  if (length > kMaxRequestFields) {
    google::protobuf::io::ArrayInputStream stream(bytes.data(), length);
    EXPERTD_ASSIGN_OR_RETURN(sound,
                             PrecheckRequest(stream, length, *v1::ExecuteRequest::descriptor()));
  }
  if (sound && request.ParseFromArray(bytes.data(), length)) return absl::OkStatus();
  return absl::InvalidArgumentError("the request is not an ExecuteRequest");
}

}  // namespace

struct Session::Exchange {
  v1::ExecuteRequest request;
  v1::ExecuteResponse response;
  std::unique_ptr<std::deque<Plan::Op>> plan_ops;
  std::shared_ptr<Submission> submission;
  Charge remembered_bytes;
};

Session::Session(Daemon& daemon, std::shared_ptr<Lease> lease)
    : daemon_(daemon), lease_(std::move(lease)) {}

Session::~Session() = default;

void Session::Execute(absl::string_view request) {
  if (const absl::Status refused = Admit(request); !refused.ok()) return Reply(refused);
  current_->submission->Start(*this);
}

absl::Status Session::Admit(absl::string_view request) {
  EXPERTD_RETURN_IF_ERROR(daemon_.CheckServing());
  EXPERTD_RETURN_IF_ERROR(lease_->CheckOpen());
  EXPERTD_ASSIGN_OR_RETURN(in_flight_, lease_->Take(Resource::kCalls));
  EXPERTD_RETURN_IF_ERROR(daemon_.CheckMessageSize(request.size()));
  const bool small = request.size() <= kMaxRememberedBytes;
  if (const auto known = small ? remembered_.find(request) : remembered_.end();
      known != remembered_.end()) {
    current_ = known->second;
    if (current_->request.has_launch()) {
      EXPERTD_RETURN_IF_ERROR(
          lease_->Find<Plan>("plan", current_->request.launch().plan()).status());
    }
    if (current_->submission->Hold().ok()) return absl::OkStatus();
    // What it was checked against has gone. Checked anew, it may find its model loaded again.
    Forget(known);
  }
  EXPERTD_ASSIGN_OR_RETURN(request_charge_,
                           AdmitInline(daemon_, *lease_, "the request", request.size()));
  current_ = std::make_shared<Exchange>();
  const absl::Status checked = Check(request, *current_);
  absl::StatusOr<Charge> reply =
      checked.ok() ? AdmitInline(daemon_, *lease_, "the reply", current_->submission->reply_bytes())
                   : checked;
  if (!reply.ok()) {
    current_->submission->LetGo();
    return reply.status();
  }
  reply_charge_ = *std::move(reply);
  if (small && current_->submission->CheckReusable().ok()) Remember(request);
  return absl::OkStatus();
}

absl::Status Session::Check(absl::string_view request, Exchange& exchange) const {
  exchange.submission = std::make_shared<Submission>(daemon_, *lease_);
  EXPERTD_RETURN_IF_ERROR(ParseExecuteRequest(request, exchange.request));
  if (!exchange.request.has_launch()) {
    return exchange.submission->Add(exchange.request.op(), *exchange.response.mutable_op());
  }
  exchange.submission->CountAs("Plan");
  const v1::PlanLaunch& launch = exchange.request.launch();
  EXPERTD_ASSIGN_OR_RETURN(const auto plan, lease_->Find<Plan>("plan", launch.plan()));
  exchange.plan_ops = std::make_unique<std::deque<Plan::Op>>();
  return plan->Expand(launch.tokens(), *exchange.plan_ops, *exchange.submission);
}

void Session::Remember(absl::string_view request) {
  const size_t ops = current_->plan_ops ? current_->plan_ops->size() : 1;
  // Any one goes: with a fixed order, a cycle that is slightly too long would never hit.
  while (remembered_ops_ + ops > kMaxRememberedOps) Forget(remembered_.begin());
  if (remembered_ops_ + ops > kUncountedOps) {
    absl::StatusOr<Charge> bytes = lease_->Take(Resource::kBytes, ops * kRememberedOpBytes);
    if (!bytes.ok()) return;  // A repeat is then parsed anew.
    current_->remembered_bytes = *std::move(bytes);
  }
  remembered_.emplace(request, current_);
  remembered_ops_ += ops;
}

void Session::Forget(Remembered::iterator entry) {
  remembered_ops_ -= entry->second->plan_ops ? entry->second->plan_ops->size() : 1;
  remembered_.erase(entry);
}

void Session::Reply(const absl::Status& status) {
  in_flight_.reset();  // First, or the client's next call could find the limit still reached.
  request_charge_.reset();
  KeepUntilSent(std::move(reply_charge_));
  const std::shared_ptr<Exchange> done = std::move(current_);
  Metrics::Op* const op = done == nullptr ? nullptr : done->submission->op();
  daemon_.metrics.CountCall(op == nullptr ? daemon_.metrics.Of("Execute") : *op, status.code());
  if (status.ok()) {
    return Answer(done->submission->has_response() ? done->response
                                                   : v1::ExecuteResponse::default_instance());
  }
  v1::ExecuteResponse failure;
  failure.set_code(static_cast<int>(status.code()));
  failure.set_message(std::string(status.message()));
  Answer(failure);
}

}  // namespace expertd::service
