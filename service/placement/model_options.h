// How models are loaded, and the flags' text for that. docs/placement.md has the syntax.

#ifndef EXPERTD_SERVICE_PLACEMENT_MODEL_OPTIONS_H_
#define EXPERTD_SERVICE_PLACEMENT_MODEL_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/abi/base/experts.h"
#include "kernels/abi/base/types.h"
#include "kernels/ops/experts.h"
#include "service/checkpoint/shard.h"

namespace expertd::service {

class Device;

struct LoadProgress {
  int64_t layers_done;
  int64_t layers;
  uint64_t bytes_done;
  uint64_t bytes;
};

// Bytes by device name. The empty name stands for every GPU that has none of its own.
using Budgets = std::map<std::string, uint64_t>;

// Layers `first` to `last`, inclusive, go on `device`.
struct Pin {
  int64_t first;
  int64_t last;
  std::string device;
};

// Layers `first` to `last`, inclusive, are split evenly among `devices`, in their order.
struct RankGroup {
  std::vector<std::string> devices;
  int64_t first = 0;
  int64_t last = INT64_MAX;
};

// The same for all of a daemon's models, which share the budgets.
struct ModelOptions {
  // For experts whose checkpoint has `declared` such activations.
  ops::Rounding RoundingFor(ExpertdQuantising declared) const {
    return {.quantising = activations.value_or(declared), .batch_invariant = batch_invariant};
  }

  // bf16, f16, or on a CPU f32. By default f16 checkpoints stay f16, and others become bf16.
  ExpertdDType dtype = EXPERTD_ABSENT;
  // FP8 or INT4, to which routed experts of more bits are rounded as they are read.
  ExpertdWeightFormat quantize = EXPERTD_WEIGHTS_PLAIN;
  // How a kernel may quantise activations. By default each checkpoint decides.
  std::optional<ExpertdQuantising> activations;
  bool batch_invariant = false;
  Shard shard;
  Budgets budgets;
  bool budgets_are_free = false;  // Whatever the devices say: the plan is for another machine.
  std::vector<Pin> pins;
  std::vector<RankGroup> ranks;  // If there are any, only their layers are loaded.
  int64_t reserve_tokens = 0;    // Each device that has layers keeps a workspace for so many.
  // Optional: with it, a GPU caches the layers that are left to host memory. It gives the CPU
  // device that all caches share, which are on so many GPUs.
  std::function<absl::StatusOr<std::shared_ptr<Device>>(int gpus)> cache_cpu;
  // Calls of so many tokens or more fetch all their misses, and others none. By default the misses
  // are split.
  std::optional<int64_t> stream_tokens;
  bool mappable = false;  // Layers on a device that can share them are made for frontends to map.
  // Optional. Called once the checkpoint has been validated, and after each layer.
  std::function<void(const LoadProgress&)> progress;
  // Optional. Asked before each expert; true ends the load with CANCELLED.
  std::function<bool()> cancelled;
};

absl::StatusOr<ExpertdDType> ParseModelDType(const std::string& text);
absl::StatusOr<ExpertdWeightFormat> ParseQuantize(const std::string& text);
absl::StatusOr<std::optional<ExpertdQuantising>> ParseActivations(const std::string& text);
absl::StatusOr<Shard> ParseShard(const std::string& text);
absl::StatusOr<Budgets> ParseBudgets(const std::vector<std::string>& items);
absl::StatusOr<std::vector<Pin>> ParsePins(const std::vector<std::string>& items);
absl::StatusOr<std::vector<RankGroup>> ParseRanks(const std::vector<std::string>& items);

}  // namespace expertd::service

#endif  // EXPERTD_SERVICE_PLACEMENT_MODEL_OPTIONS_H_
