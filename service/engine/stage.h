// The unit that the engine runs. A call is a list of these.

#ifndef EXPERTD_SERVICE_ENGINE_STAGE_H_
#define EXPERTD_SERVICE_ENGINE_STAGE_H_

#include <cstdint>
#include <functional>
#include <variant>
#include <vector>

#include "absl/types/span.h"
#include "kernels/abi/base/support.h"
#include "kernels/ops/step.h"
#include "service/device/device.h"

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

// What a step is to be launched with.
struct KernelLaunch {
  // Another GPU that the stage uses. Its memory is scratch: the next stage may be given it too.
  struct Peer {
    Stream* stream;
    char* memory;
  };

  Stream& stream;
  const ExpertdKernel& kernel;
  void* scratch;
  // Set in a long call. Whatever waits calls it now and then, and gives up if it fails.
  const std::function<absl::Status()>& pause;
  absl::Span<const Peer> peers;        // As in Stage::peers. `stream` must end up following them.
  ExpertdStatusRecord* unread_status;  // For their kernels.
};

// A call's stages run in order, on one stream.
struct Stage {
  struct Peer {
    Device* gpu;
    uint64_t bytes;
  };

  std::variant<ops::Step, CopyIn, CopyOut> work;
  // Optional, for a step that is never merged: it stands in for the launch, and may wait.
  std::function<absl::Status(const KernelLaunch&, const ops::Step&)> launch;
  // What a report lists in place of the kernel's name, if not null.
  const char* reported_as = nullptr;
  std::vector<Peer> peers;  // The other GPUs that `launch` uses, and how much of their memory.

  ops::Step* step() { return std::get_if<ops::Step>(&work); }
  const ops::Step* step() const { return std::get_if<ops::Step>(&work); }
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
    stages.push_back({step});
  }
};

inline constexpr ResidentPolicy kResident;

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_ENGINE_STAGE_H_
