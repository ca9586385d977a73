#include "service/handlers/submission.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace expertd::service {

absl::Status Submission::Add(const v1::OpRequest& request, v1::OpResponse& response) {
  switch (request.op_case()) {
#define EXPERTD_CASE(Name, name, Response) \
  case v1::OpRequest::k##Name:             \
    return Add(request.name(), *response.mutable_##name());
    EXPERTD_OP_RPCS(EXPERTD_CASE)
#undef EXPERTD_CASE
    case v1::OpRequest::OP_NOT_SET:
      break;
  }
  return absl::InvalidArgumentError("the request has no op that this daemon knows");
}

absl::Status Submission::Bind(Call& call, const v1::CallOptions& options) {
  EXPERTD_RETURN_IF_ERROR(call.Bind(options));
  parts_.push_back(&call);
  has_response_ |= options.report() || call.tensors().has_inline_output();
  reply_bytes_ += call.tensors().reply_bytes();
  const Device& first = calls_.front()->device();
  if (&call.device() == &first) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("it runs on ", call.device().name(), ", but the first op on ", first.name()));
}

absl::Status Submission::CheckReusable() const {
  return calls_.back()->tensors().CheckReusable(calls_.back()->device());
}

absl::Status Submission::Hold() {
  for (const auto& call : calls_) {
    if (absl::Status held = call->Hold(); !held.ok()) {
      LetGo();
      return held;
    }
  }
  return absl::OkStatus();
}

void Submission::LetGo() {
  for (const auto& call : calls_) call->LetGo();
}

void Submission::Start(Caller& caller) {
  caller_ = &caller;
  if (queue_ != nullptr) return Submit();
  const auto slow = [](const auto& call) { return call->tensors().SlowToPrepare(call->device()); };
  if (std::ranges::none_of(calls_, slow)) return PrepareAndSubmit();
  daemon_.housekeeping.PostFor(lease_.connection(),
                               [self = shared_from_this()] { self->PrepareAndSubmit(); });
}

void Submission::PrepareAndSubmit() {
  int64_t expert_ops = 0, tokens = 0;
  uint64_t scores = 0;
  cost_ = {.client = lease_.number(), .connection = lease_.connection(), .mergeable = true};
  for (const auto& call : calls_) {
    if (const absl::Status prepared = call->Prepare(); !prepared.ok()) return Finish(prepared);
    const JobCost own = call->cost();
    tokens += own.tokens;
    if (daemon_.max_call_scores != 0) scores += call->scores();
    cost_.tokens = std::max(cost_.tokens, own.tokens);
    cost_.mergeable &= own.mergeable;
    cost_.waits |= own.waits;
    cost_.slowest += own.slowest;
    cost_.tiny = own.tiny && calls_.size() == 1;
    if (own.experts.handle == nullptr) continue;
    cost_.experts = ++expert_ops == 1 ? own.experts : ExpertsUse();
  }
  if (const absl::Status fits = daemon_.CheckTokens(tokens); !fits.ok()) return Finish(fits);
  if (const absl::Status fits = daemon_.CheckScores(scores); !fits.ok()) return Finish(fits);
  queue_ = &daemon_.QueueOf(calls_.front()->device());
  Submit();
}

void Submission::Submit() {
  caller_->NoteDevice(queue_->device());
  queue_->Submit(shared_from_this());
}

absl::Status Submission::CheckWanted() const {
  if (!daemon_.out_of_patience && !lease_.ended() && caller_->Begin()) return absl::OkStatus();
  EXPERTD_RETURN_IF_ERROR(daemon_.CheckServing());
  if (lease_.ended()) return NoSuchLease();
  return absl::DeadlineExceededError("the caller gave up");
}

void Submission::Complete(const Outcome& outcome) {
  if (outcome.batch_jobs > 0)
    daemon_.metrics.CountRun(*op_, queue_->device().name(), cost_, outcome);
  if (report_ != nullptr) {
    report_->set_device(queue_->device().name());
    report_->clear_kernels();
    for (const char* const kernel : outcome.kernels) report_->add_kernels(kernel);
    report_->set_batch_calls(outcome.batch_jobs);
    report_->set_queued_ns(std::chrono::nanoseconds(outcome.queued).count());
    report_->set_device_ns(std::chrono::nanoseconds(outcome.on_device).count());
  }
  // A plan's ops have nothing to write back.
  Tensors& tensors = calls_.front()->tensors();
  if (!tensors.SlowToWriteBack()) return Finish(outcome.status);
  daemon_.housekeeping.PostFor(lease_.connection(),
                               [self = shared_from_this(), &tensors, status = outcome.status] {
                                 self->Finish(status.ok() ? tensors.WriteBack() : status);
                               });
}

void Submission::Finish(const absl::Status& status) {
  LetGo();  // Before the reply, so that a release which follows it frees the memory at once.
  std::exchange(caller_, nullptr)->Reply(status);
}

}  // namespace expertd::service
