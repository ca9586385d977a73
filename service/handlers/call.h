// One op of a request: decoded, checked, bound to its memory and given a device.

#ifndef EXPERTD_SERVICE_HANDLERS_CALL_H_
#define EXPERTD_SERVICE_HANDLERS_CALL_H_

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "expertd/v1/tensor.pb.h"
#include "service/engine/stage.h"
#include "service/handlers/daemon.h"
#include "service/handlers/tensors.h"
#include "service/scheduler/job.h"

namespace expertd::service {

// An op's Decode function, in ops/, fills one in; a Submission does the rest.
class Call final : public Part {
 public:
  using Compose = std::function<std::vector<ops::Step>(BumpAllocator& temporaries)>;

  Call(const Daemon& daemon, const Lease& lease) : daemon_(daemon), lease_(lease) {}

  const Daemon& daemon() const { return daemon_; }
  Tensors& tensors() { return tensors_; }

  // The op's argument struct. It lives as long as the call, which completes the views in it.
  template <typename Arguments, typename... Values>
  Arguments& NewArguments(const Values&... values) {
    auto arguments = std::make_shared<Arguments>(values...);
    arguments_ = arguments;
    return *arguments;
  }

  // The call runs where its weights are: the model's, or the lease's, which it then holds.
  void UseWeights(Device& device) { weights_device_ = &device; }
  // One share of a layer, or all of a layer that is spread. If those experts are cached, the call
  // may name the CPU as its device, which is to take them all.
  void UseShare(const ModelLayer& share);
  void UseSpreadLayer(const ModelLayer& layer);
  bool spread() const { return spread_; }
  absl::StatusOr<const ResidentExperts*> UseExperts(uint64_t handle);
  // As ModelSet::Find. The call then holds the model.
  absl::StatusOr<const Model*> UseModel(absl::string_view name, absl::string_view fingerprint);

  // Makes the call one step, and returns the request's first fault or the result of its check.
  template <typename Arguments>
  absl::Status SetStep(const Arguments& arguments) {
    if (!tensors_.check().ok()) return tensors_.check().status();
    SetSteps([&arguments](BumpAllocator&) { return std::vector{ops::Step(arguments)}; });
    return ops::Check(ops::Step(arguments));
  }
  // For arguments that the caller checks.
  void SetSteps(Compose compose) { compose_ = std::move(compose); }

  // After Decode: holds the tensors' regions and chooses the device.
  absl::Status Bind(const v1::CallOptions& options);
  // These are for a call that is bound.
  Device& device() const { return *device_; }
  JobCost cost() const;
  // The most pairs of a query and a key that its indexer op may score or rank.
  uint64_t scores() const;
  absl::Status Prepare();

  // Between two runs it keeps nothing of the lease's alive, and no model.
  void LetGo();
  absl::Status Hold();

  absl::Span<const StagedTensor> staged() const override { return staged_; }
  void AppendStages(BumpAllocator& temporaries, Stages& stages) const override;

 private:
  absl::Status ChooseDevice(const std::string& name);

  const Daemon& daemon_;
  const Lease& lease_;
  const StagePolicy* policy_ = &kResident;
  const StagePolicy* cpu_policy_ = nullptr;  // For a call that may name the CPU.
  bool spread_ = false;
  bool cached_share_ = false;  // Its spread layer has one.
  std::shared_ptr<void> arguments_;
  Device* weights_device_ = nullptr;
  uint64_t experts_handle_ = 0;
  std::shared_ptr<const ResidentExperts> experts_;
  ModelHold model_;
  std::optional<std::weak_ptr<const ServedModel>> used_model_;  // That its arguments point into.
  Tensors tensors_;
  Tensors::Staged staged_;
  Compose compose_;
  Device* device_ = nullptr;
  bool mergeable_ = false;
};

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_HANDLERS_CALL_H_
