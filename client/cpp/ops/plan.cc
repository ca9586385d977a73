#include "expertd/plan.h"

#include <algorithm>

#include "client/cpp/base/macros.h"
#include "client/cpp/cuda/stream_channel.h"
#include "client/cpp/transport/doors.h"

namespace expertd {
inline namespace api {

absl::StatusOr<Plan> Client::CreatePlan(const Recording& recording, int64_t max_tokens,
                                        Timeout timeout) const {
  EXPERTD_CLIENT_TRY(CheckSingle("a plan"));
  v1::CreatePlanRequest request;
  for (const std::string& op : recording.ops_) request.add_ops()->ParseFromString(op);
  request.set_max_tokens(max_tokens);
  v1::CreatePlanResponse response;
  EXPERTD_CLIENT_TRY(CallDaemon(connection_.get(), "CreatePlan", request, &response, timeout));
  Plan plan;
  plan.connection_ = connection_;
  plan.handle_ = response.plan();
  plan.max_tokens_ = max_tokens;
  plan.outputs_ = recording.outputs_;
  return plan;
}

Plan& Plan::operator=(Plan&& other) noexcept {
  if (this != &other) {
    Release().IgnoreError();
    connection_ = std::move(other.connection_);
    handle_ = other.handle_;
    max_tokens_ = other.max_tokens_;
    outputs_ = std::move(other.outputs_);
  }
  return *this;
}

Plan::~Plan() { Release().IgnoreError(); }

absl::Status Plan::Launch(int64_t tokens, Timeout timeout, Door door) const {
  if (!connection_) return absl::FailedPreconditionError("the plan has been released");
  EXPERTD_CLIENT_TRY(connection_->stream_channels().CheckEarlierCalls());
  v1::ExecuteRequest request;
  request.mutable_launch()->set_plan(handle_);
  request.mutable_launch()->set_tokens(tokens);
  v1::ExecuteResponse response;
  return Send(connection_.get(), request, response, {door, timeout}).status();
}

absl::Status Plan::Enqueue(int64_t tokens, CudaStream stream, Timeout timeout) const {
  if (!connection_) return absl::FailedPreconditionError("the plan has been released");
  EXPERTD_CLIENT_TRY(connection_->stream_channels().CheckEarlierCalls());
  v1::ExecuteRequest request;
  request.mutable_launch()->set_plan(handle_);
  request.mutable_launch()->set_tokens(tokens);
  std::vector<std::pair<const char*, Tensor>> sized = outputs_;
  std::vector<TensorField> outputs;
  outputs.reserve(sized.size());
  for (auto& [name, tensor] : sized) {
    if (!tensor.shape.empty() && tensor.shape[0] == kTokens)
      tensor.shape[0] = std::clamp<int64_t>(tokens, 0, max_tokens_);
    outputs.push_back({name, tensor});
  }
  return connection_->stream_channels().Enqueue({request, stream, timeout, outputs});
}

absl::Status Plan::Release() {
  const std::shared_ptr<Connection> connection = std::move(connection_);
  if (!connection) return absl::OkStatus();
  connection->stream_channels().Drain();
  v1::ReleasePlanRequest request;
  request.set_plan(handle_);
  v1::ReleasePlanResponse response;
  return CallDaemon(connection.get(), "ReleasePlan", request, &response, kReleaseTimeout);
}

}  // namespace api
}  // namespace expertd
