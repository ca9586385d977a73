#include "service/handlers/submission.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace expertd::service {

absl::Status Submission::Add(const v1::OpRequest& request, v1::OpResponse& response) {
  switch (request.op_case()) {
    case v1::OpRequest::kTopkSoftmax:
      return Add(request.topk_softmax(), *response.mutable_topk_softmax());
    case v1::OpRequest::kRoute:
      return Add(request.route(), *response.mutable_route());
    case v1::OpRequest::kMoeAlignBlockSize:
      return Add(request.moe_align_block_size(), *response.mutable_moe_align_block_size());
    case v1::OpRequest::kMoePermute:
      return Add(request.moe_permute(), *response.mutable_moe_permute());
    case v1::OpRequest::kMoeUnpermute:
      return Add(request.moe_unpermute(), *response.mutable_moe_unpermute());
    case v1::OpRequest::kMoeSum:
      return Add(request.moe_sum(), *response.mutable_moe_sum());
    case v1::OpRequest::kFusedMoe:
      return Add(request.fused_moe(), *response.mutable_fused_moe());
    case v1::OpRequest::kMoeLayer:
      return Add(request.moe_layer(), *response.mutable_moe_layer());
    case v1::OpRequest::kPerTokenGroupQuant:
      return Add(request.per_token_group_quant(), *response.mutable_per_token_group_quant());
    case v1::OpRequest::kIndexerKQuantAndCache:
      return Add(request.indexer_k_quant_and_cache(),
                 *response.mutable_indexer_k_quant_and_cache());
    case v1::OpRequest::kGatherIndexerKQuantCache:
      return Add(request.gather_indexer_k_quant_cache(),
                 *response.mutable_gather_indexer_k_quant_cache());
    case v1::OpRequest::kFp8MqaLogits:
      return Add(request.fp8_mqa_logits(), *response.mutable_fp8_mqa_logits());
    case v1::OpRequest::kFp8PagedMqaLogits:
      return Add(request.fp8_paged_mqa_logits(), *response.mutable_fp8_paged_mqa_logits());
    case v1::OpRequest::kTopKPerRowPrefill:
      return Add(request.top_k_per_row_prefill(), *response.mutable_top_k_per_row_prefill());
    case v1::OpRequest::kTopKPerRowDecode:
      return Add(request.top_k_per_row_decode(), *response.mutable_top_k_per_row_decode());
    case v1::OpRequest::kIndexerSelect:
      return Add(request.indexer_select(), *response.mutable_indexer_select());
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
  if (queue_ != nullptr) return queue_->Submit(shared_from_this());
  const auto slow = [](const auto& call) { return call->tensors().SlowToPrepare(call->device()); };
  if (std::ranges::none_of(calls_, slow)) return PrepareAndSubmit();
  daemon_.housekeeping.PostFor(lease_.connection(),
                               [self = shared_from_this()] { self->PrepareAndSubmit(); });
}

void Submission::PrepareAndSubmit() {
  int64_t expert_ops = 0, tokens = 0;
  uint64_t scores = 0;
  cost_ = {.client = lease_.number(), .mergeable = true};
  for (const auto& call : calls_) {
    if (const absl::Status prepared = call->Prepare(); !prepared.ok()) return Finish(prepared);
    const JobCost own = call->cost();
    tokens += own.tokens;
    if (daemon_.max_call_scores != 0) scores += call->scores();
    cost_.tokens = std::max(cost_.tokens, own.tokens);
    cost_.mergeable &= own.mergeable;
    cost_.slowest += own.slowest;
    cost_.tiny = own.tiny && calls_.size() == 1;
    if (own.experts.handle == nullptr) continue;
    cost_.experts = ++expert_ops == 1 ? own.experts : ExpertsUse();
  }
  if (const absl::Status fits = daemon_.CheckTokens(tokens); !fits.ok()) return Finish(fits);
  if (const absl::Status fits = daemon_.CheckScores(scores); !fits.ok()) return Finish(fits);
  queue_ = &daemon_.QueueOf(calls_.front()->device(), calls_.front()->streamed());
  queue_->Submit(shared_from_this());
}

absl::Status Submission::CheckWanted() const {
  if (!lease_.ended() && caller_->Begin()) return absl::OkStatus();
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
