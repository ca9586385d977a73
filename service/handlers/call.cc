#include "service/handlers/call.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/ops/indexer.h"
#include "kernels/ops/weight_format.h"
#include "service/base/status.h"
#include "service/engine/cost.h"

namespace expertd::service {
namespace {

// An op without weights whose tensors are no larger is over in microseconds.
constexpr uint64_t kTinyBytes = 32 << 10;

}  // namespace

void Call::UseShare(const ModelLayer& share) {
  UseWeights(share.device());
  if (share.cached == nullptr) return;
  policy_ = &share.cached->stages;
  cpu_policy_ = &share.cached->cpu_only;
}

void Call::UseSpreadLayer(const ModelLayer& layer) {
  UseWeights(layer.device());
  policy_ = &layer.spread->stages;
  if (layer.spread->cpu_only) cpu_policy_ = &*layer.spread->cpu_only;
  spread_ = true;
  for (const ModelLayer* const share : layer.shares()) cached_share_ |= share->routed.cached;
}

absl::StatusOr<const ResidentExperts*> Call::UseExperts(uint64_t handle) {
  EXPERTD_ASSIGN_OR_RETURN(experts_, lease_.Find<ResidentExperts>("weights handle", handle));
  experts_handle_ = handle;
  UseWeights(experts_->weights.device());
  return experts_.get();
}

absl::StatusOr<const Model*> Call::UseModel(absl::string_view name, absl::string_view fingerprint) {
  EXPERTD_ASSIGN_OR_RETURN(model_, daemon_.models.Find(name, fingerprint, lease_.number()));
  used_model_ = model_;
  return &model_->model;
}

absl::Status Call::Bind(const v1::CallOptions& options) {
  mergeable_ = !options.no_merge();
  EXPERTD_RETURN_IF_ERROR(tensors_.Bind(lease_));
  EXPERTD_RETURN_IF_ERROR(ChooseDevice(options.device()));
  return tensors_.CheckCacheIsOn(*device_);
}

absl::Status Call::ChooseDevice(const std::string& name) {
  device_ = weights_device_;
  if (cpu_policy_ != nullptr && name == "cpu") {
    policy_ = cpu_policy_;
    return absl::OkStatus();
  }
  if (name.empty() && device_ == nullptr) device_ = tensors_.FirstDevice();
  if (name.empty() && device_ != nullptr) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(Device* const named, daemon_.FindDevice(name));
  if (device_ != nullptr && device_ != named) {
    return absl::InvalidArgumentError(
        absl::StrCat("device is ", name, ", but the weights are on ", device_->name()));
  }
  device_ = named;
  return absl::OkStatus();
}

JobCost Call::cost() const {
  JobCost cost = {.client = lease_.number(),
                  .mergeable = mergeable_,
                  .tiny = weights_device_ == nullptr && staged_.empty() && !tensors_.has_cache() &&
                          tensors_.bytes() <= kTinyBytes,
                  .slowest = {TimeToMove(tensors_.bytes(), !staged_.empty(), *device_)}};
  BumpAllocator counter(nullptr);
  for (const ops::Step& step : compose_(counter)) {
    cost.tokens = std::max(cost.tokens, step.tokens());
    cost.slowest += TimeOf(step, *device_);
    const auto* const moe = step.experts();
    if (moe == nullptr || step.empty()) continue;
    // A layer's routed experts come after its shared ones.
    cost.experts = {.handle = moe->args.experts, .bytes = ops::ExpertsBytes(moe->spec)};
    cost.waits = moe->cached() || cached_share_;
    if (cost.waits || spread_) continue;
    const absl::StatusOr<KernelChoice> alone = device_->ChooseKernel(step);
    if (alone.ok()) cost.experts.merge_class = alone->kernel->merge_class;
  }
  if (cost.experts.handle != nullptr && cost.experts.merge_class == 0) cost.mergeable = false;
  return cost;
}

void Call::AppendStages(BumpAllocator& temporaries, Stages& stages) const {
  for (const ops::Step& step : compose_(temporaries)) policy_->Append(step, temporaries, stages);
}

uint64_t Call::scores() const {
  uint64_t scores = 0;
  BumpAllocator counter(nullptr);
  for (const ops::Step& step : compose_(counter)) scores += step.tokens() * KeysPerQuery(step);
  return scores;
}

absl::Status Call::Prepare() {
  EXPERTD_ASSIGN_OR_RETURN(staged_, tensors_.Prepare(*device_));
  return absl::OkStatus();
}

void Call::LetGo() {
  tensors_.LetGo();
  experts_.reset();
  model_.reset();
}

absl::Status Call::Hold() {
  if (used_model_) {
    model_ = used_model_->lock();
    if (model_ == nullptr || model_->withdrawn) return absl::NotFoundError("the model is unloaded");
  }
  if (experts_handle_ != 0) EXPERTD_RETURN_IF_ERROR(UseExperts(experts_handle_).status());
  return tensors_.Hold(lease_);
}

}  // namespace expertd::service
