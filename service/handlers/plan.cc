#include "service/handlers/plan.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "service/handlers/precheck.h"

namespace expertd::service {
namespace {

constexpr int64_t kMaxPlanOps = 64;
constexpr int64_t kMaxPlanBytes = 64 << 10;
static_assert(kMaxPlanBytes <= kMaxRequestFields);

// Puts `tokens` in place of each tensor's first dimension of -1.
void SetTokens(google::protobuf::Message& message, int64_t tokens) {
  if (auto* const tensor = google::protobuf::DynamicCastToGenerated<v1::Tensor>(&message)) {
    if (!tensor->shape().empty() && tensor->shape(0) == -1) tensor->set_shape(0, tokens);
    return;
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr || field->is_repeated()) continue;
    SetTokens(*reflection.MutableMessage(&message, field), tokens);
  }
}

absl::Status AddToPlan(Plan::Op& op, Submission& submission) {
  EXPERTD_RETURN_IF_ERROR(submission.Add(op.request, op.response));
  EXPERTD_RETURN_IF_ERROR(submission.CheckReusable());
  return submission.has_response() ? absl::InvalidArgumentError("a plan's ops give no report")
                                   : absl::OkStatus();
}

}  // namespace

absl::Status Plan::Expand(int64_t tokens, std::deque<Op>& ops, Submission& submission) const {
  ops::Checker check;
  check.Range("tokens", tokens, 0, request_.max_tokens());
  EXPERTD_RETURN_IF_ERROR(check.status());
  submission.MakePlan();
  for (const v1::OpRequest& request : request_.ops()) {
    Op& op = ops.emplace_back(Op{request});
    SetTokens(op.request, tokens);
    if (const absl::Status added = AddToPlan(op, submission); !added.ok()) {
      return {added.code(), absl::StrCat("op ", ops.size() - 1, " of the plan: ", added.message())};
    }
  }
  return absl::OkStatus();
}

absl::Status Handle(const v1::CreatePlanRequest& request, v1::CreatePlanResponse& response,
                    Daemon& daemon, Lease& lease) {
  EXPERTD_ASSIGN_OR_RETURN(Allowance allowance, lease.ReservePlan());
  ops::Checker check;
  check.Range("the number of ops", request.ops_size(), 1, kMaxPlanOps);
  check.Range("max_tokens", request.max_tokens(), 1, ops::kMaxTokens);
  check.Range("the plan's size in bytes", request.ByteSizeLong(), 0, kMaxPlanBytes);
  EXPERTD_RETURN_IF_ERROR(check.status());
  auto plan = std::make_unique<Plan>(request);
  std::deque<Plan::Op> ops;
  Submission trial(daemon, lease);
  EXPERTD_RETURN_IF_ERROR(plan->Expand(request.max_tokens(), ops, trial));
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t handle, lease.Add(std::move(plan), std::move(allowance)));
  response.set_plan(handle);
  return absl::OkStatus();
}

absl::Status Handle(const v1::ReleasePlanRequest& request, v1::ReleasePlanResponse&, Daemon&,
                    Lease& lease) {
  return lease.Release<Plan>("plan", request.plan());
}

}  // namespace expertd::service
