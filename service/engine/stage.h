// The unit that the engine runs. A call is a small graph of these.

#ifndef EXPERTD_SERVICE_ENGINE_STAGE_H_
#define EXPERTD_SERVICE_ENGINE_STAGE_H_

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "absl/types/span.h"
#include "kernels/abi/base/support.h"
#include "kernels/ops/step.h"

namespace expertd::service {

// A tensor in host memory that the device works on a copy of.
struct StagedTensor {
  // What the copy holds before the job runs. Left alone, that is an earlier job's data.
  enum class Start { kContents, kZeros, kAnything };

  ExpertdTensor host;
  ExpertdTensor* view;  // In the op's arguments. The engine points it at the copy.
  bool output;
  Start start;
};

// Copies of an op's staged tensors, to the device and back.
struct CopyIn {
  absl::Span<const StagedTensor> tensors;
};
struct CopyOut {
  absl::Span<const StagedTensor> tensors;
};

// A copy of weights from pinned host memory to the device.
struct Fetch {
  void* to;
  const void* from;
  uint64_t bytes;
};

// A call's fetches run in order on one stream, and its other stages in order on another. `after`
// gives the edges between the two.
struct Stage {
  std::variant<ops::Step, CopyIn, CopyOut, Fetch> work;
  // The index, among the call's stages, of an earlier one that must have finished.
  std::optional<size_t> after;
  // Of a FusedMoe: the experts whose tokens its ids are counted as. Null if another stage has the
  // same ids.
  const ExpertdExperts* counts_for = nullptr;
  // What a report lists in place of the kernel's name, if not null. An empty name is left out.
  const char* reported_as = nullptr;

  ops::Step* step() { return std::get_if<ops::Step>(&work); }
  const ops::Step* step() const { return std::get_if<ops::Step>(&work); }
  // Null unless it is a FusedMoe.
  const ops::FusedMoeCall* experts() const {
    return step() == nullptr ? nullptr : std::get_if<ops::FusedMoeCall>(&step()->arguments());
  }
};

using Stages = std::vector<Stage>;

// One checked op of a job.
class Part {
 public:
  virtual ~Part() = default;

  virtual absl::Span<const StagedTensor> staged() const = 0;
  // From the arguments as they are now. May be asked again, with other temporaries.
  virtual void AppendStages(BumpAllocator& temporaries, Stages& stages) const = 0;
};

// Turns an op's steps into stages, according to where the weights are.
class StagePolicy {
 public:
  virtual void Append(const ops::Step& step, BumpAllocator& temporaries, Stages& stages) const = 0;

 protected:
  ~StagePolicy() = default;
};

// For weights that are on the device, and ops without any: each step is a stage.
class ResidentPolicy final : public StagePolicy {
 public:
  void Append(const ops::Step& step, BumpAllocator& /*temporaries*/,
              Stages& stages) const override {
    Stage& stage = stages.emplace_back(Stage{step});
    if (const ops::FusedMoeCall* const call = stage.experts())
      stage.counts_for = call->args.experts;
  }
};

inline constexpr ResidentPolicy kResident;

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_ENGINE_STAGE_H_
